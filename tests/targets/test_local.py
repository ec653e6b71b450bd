import pytest

from targets.behaviour import BatchBehaviour, RunBehaviour


@pytest.fixture
def target():
    return "local"


class TestRuns(RunBehaviour):
    pass


class TestBatches(BatchBehaviour):
    pass
