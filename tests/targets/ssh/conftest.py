import pytest

from support.sshd import Sshd
from targets.ssh.relay import Relay


@pytest.fixture
def sshd(tmp_path):
    with Sshd(tmp_path / "sshd") as server:
        yield server


@pytest.fixture
def target(sshd, home):
    return sshd.allow(home)


@pytest.fixture
def relay(sshd, home):
    """The network between here and the target `tb`."""
    with Relay(sshd.port) as network:
        sshd.allow(home, host=network.host)
        yield network
