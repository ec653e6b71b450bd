"""Work that the release of format 1 is still running, taken over by this one."""

import os
import subprocess
import sys

import pytest

import runward
from support.trees import await_sleepers, gated, survivors

RELEASE = os.environ.get("RUNWARD_RELEASE_1")
pytestmark = pytest.mark.skipif(not RELEASE, reason="`make test-upgrade` builds that release")

OLD_HOST = """
import sys, runward
sup = runward.Supervisor()
gate = sys.argv[1]
sup.start("setsid sleep 40 & sleep 40", shell=True, name="server")
sup.start(f"echo before; {gate}; echo after; exit 7", shell=True, name="suite", idempotency_key="k")
sup.start(["timeout", "40", "cat"], stdin="pipe", name="listener")
going = sup.start_batch([{"command": gate}, ["test", "-e", sys.argv[2]]], concurrency=1)
stuck = sup.start_batch([["sleep", "40"]] * 5, concurrency=2)
print(runward.__version__, going.id, stuck.id)
"""


def as_released(code, *args):
    environment = os.environ | {"PYTHONPATH": RELEASE}
    argv = [sys.executable, "-c", code, *args]
    return subprocess.run(argv, env=environment, capture_output=True, text=True)


def test_its_runs_are_read_fed_awaited_stopped_and_retried(sup, home, tmp_path):
    gate, mended = gated(tmp_path / "go"), tmp_path / "mended"
    version, going, stuck = as_released(OLD_HOST, gate, mended).stdout.split()
    assert (version, (home / "format").read_text().strip()) == ("0.1.0", "1")

    assert sup.run(["true"]).success
    assert "format 2" in as_released("import runward; runward.Supervisor().list()").stderr
    assert {status.name for status in sup.list("unfinished")} == {"server", "suite", "listener"}

    suite, line = sup.get("suite"), f"echo before; {gate}; echo after; exit 7"
    assert suite.poll(until_output="before", wait_s=30).stdout == "before\n"
    assert sup.start(line, shell=True, name="suite", idempotency_key="k").id == suite.id
    assert sup.get("listener").send("typed\n", eof=True, wait_s=30).stdout == "typed\n"
    with pytest.raises(runward.UnsupportedError, match="older release"):
        sup.get_batch(going).add([["true"]])

    tree = await_sleepers(sup.get("server"), 2)
    assert (sup.get("server").stop().status.tree_clean, survivors(tree)) == (True, [])
    assert sup.get_batch(stuck).stop().status.stopped == 5

    (tmp_path / "go").touch()
    assert (suite.wait().exit_code, suite.output()) == (7, b"before\nafter\n")
    batch = sup.get_batch(going)
    assert batch.wait().failed == 1
    mended.touch()
    batch.retry(open=True)
    batch.add([["true"]], close=True)
    assert batch.wait().succeeded == 3
