"""A run on another host, against the cheapest way to run a command there with ssh alone."""

import subprocess

import pytest

from harness import each_timed, interleave
from support.sshd import Sshd


@pytest.fixture
def sshd(tmp_path):
    with Sshd(tmp_path / "sshd") as server:
        yield server


def test_a_warm_remote_run(sshd, home, sup, figure, rounds):
    target = sshd.allow(home)

    def ours():
        assert sup.start(["true"], target=target).wait().success

    with sshd.control_master() as shared:

        def theirs():
            subprocess.run([*shared, sshd.HOST, "true"], stdin=subprocess.DEVNULL, check=True)

        contenders = {"runward": each_timed(ours, 20), "ssh, ControlMaster": each_timed(theirs, 20)}
        samples = interleave(contenders, rounds(25))
    # Had the master not been used, every one of its commands would have logged in.
    assert sshd.logins() == 2
    title = "SSH: a warm start to final status / ssh host true over ControlMaster"
    figure.ratio(title, samples, "runward", "ssh, ControlMaster", at_most=0.5)
