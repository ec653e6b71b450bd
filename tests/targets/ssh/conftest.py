import pytest

from support.sshd import Sshd


@pytest.fixture
def sshd(tmp_path):
    with Sshd(tmp_path / "sshd") as server:
        yield server


@pytest.fixture
def target(sshd, home):
    # A busy test machine must not be taken for a dead link.
    return sshd.allow(home, connect_timeout_s=60)
