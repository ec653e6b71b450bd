"""How many of a command's processes outlive each kind of ending, with runward and without."""

import contextlib
import os
import signal
import time

import pytest

from support import eventually, processes

#: Four processes that end by themselves. The number of seconds tells one set from another.
ESCAPES = """\
exec </dev/null >/dev/null 2>&1
sleep $1 &
(trap '' HUP INT TERM; exec sleep $1) &
setsid sh -c 'touch first-$0; exec sleep $0' $1 &
(setsid sh -c 'touch second-$0; exec sleep $0' $1 &)
for _ in $(seq 1000); do test -e first-$1 -a -e second-$1 && break; sleep 0.01; done
touch started-$1
"""
SECONDS = {"stop": 151, "exit": 152, "KILL": 153}
#: runward kills what is left 4 s after its TERM. A bare host is given longer than that.
GRACE_S = 5


def alive(ending):
    line = f"sleep {SECONDS[ending]}"
    return [pid for pid in processes.descendants() if processes.command_line(pid) == line]


def survivors(ending, patience_s):
    deadline = time.monotonic() + patience_s
    while (left := alive(ending)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return len(left)


@pytest.fixture
def escape(host):
    """The command that starts the set of processes for an ending."""
    (host.project / "escape.sh").write_text(ESCAPES)
    yield lambda ending: f"sh escape.sh {SECONDS[ending]}"
    for pid in (pid for ending in SECONDS for pid in alive(ending)):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("kind", ["bare", "set up"])
def test_survivors(host, escape, kind, record_property):
    if kind == "set up":
        host.runward("setup", host.name)
    patience_s = GRACE_S if kind == "bare" else 4 * GRACE_S
    counts = {}

    def wait_for_start(ending):
        eventually((host.project / f"started-{SECONDS[ending]}").exists)

    def leave_behind(ending):
        host.run(escape(ending))
        wait_for_start(ending)
        if kind == "set up":
            eventually(lambda: len(alive(ending)) == 4)

    host.start()
    host.run_and_stop(f"{escape('stop')}; sleep 60", lambda: wait_for_start("stop"))
    counts["stop"] = survivors("stop", patience_s)
    leave_behind("exit")
    host.finish()
    counts["exit"] = survivors("exit", patience_s)

    host.start()
    leave_behind("KILL")
    host.kill()
    counts["KILL"] = survivors("KILL", patience_s)

    record_property("survivors", [host.name, kind, counts])
    if kind == "bare":
        assert all(counts.values()), "if a bare host leaves nothing, the other test shows nothing"
    else:
        assert counts == {"stop": 0, "exit": 0, "KILL": 0}
