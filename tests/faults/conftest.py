import pytest

from support.installation import Installation


@pytest.fixture
def copy(no_leaked_process):
    with Installation() as installation:
        yield installation
