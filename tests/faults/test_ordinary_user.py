import json
import os
import signal
import subprocess

import pytest

from support import processes
from support.installation import ORDINARY_ID

#: Set-user-id, it takes on its owner's identity in full, as `sudo` would.
STRANGER = """
#define _GNU_SOURCE
#include <stdio.h>
#include <unistd.h>
int main(void) {
    if (setresuid(geteuid(), geteuid(), geteuid())) return 1;
    dprintf(1, "%d\\n", getpid());
    return sleep(30);
}
"""
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")


def answer(copy, script):
    with copy.python(script, ordinary_user=True) as host:
        return json.loads(host.stdout.read())


def test_runs_terminals_limits_and_batches_need_no_privilege(copy):
    script = """
tree = sup.start("(setsid sleep 30 &); echo ready; sleep 30", shell=True)
tree.wait(20, until_output="ready")
terminal = sup.start(["cat"], stdin="pty")
terminal.send("hello\\n", eof=True, wait_s=20)
hog = "head -c 300000000 /dev/zero | tail"
print(json.dumps([
    os.getuid(),
    tree.stop().status.tree_clean,
    terminal.output().decode(),
    sup.run(hog, shell=True, max_memory_mb=32, no_network=True).outcome,
    sup.start_batch([["true"]] * 50).wait().succeeded,
]))
"""
    user, *results = answer(copy, script)
    assert user != 0
    assert results == [True, "hello\r\nhello\r\n", "limit", 50]


@needs_root
@pytest.mark.parametrize("command", ["exec ./stranger", "./stranger & wait"])
def test_another_users_process_is_reported_and_not_waited_on_for_ever(copy, mode, command):
    program = copy.scratch / "stranger"
    subprocess.run(["cc", "-xc", "-", "-o", program], input=STRANGER, text=True, check=True)
    os.chown(program, ORDINARY_ID + 1, 0)
    program.chmod(0o4755)
    script = f"""
run = sup.start({command!r}, shell=True)
pid = int(run.poll(wait_s=20, until_output="\\\\d\\\\n").stdout)
stop = run.stop(20, kill_after_s=0.1)
print(json.dumps([pid, stop.to_json(), sup.run(["true"]).success]))
"""
    pid, stop, next_run_works = answer(copy, script)
    assert processes.is_alive(pid)
    os.kill(pid, signal.SIGKILL)
    assert (stop["acknowledged"], stop["outcome"], stop["tree_clean"]) == (True, "stopped", False)
    assert "may not signal" in stop["error"]
    assert next_run_works


def test_a_state_directory_that_cannot_be_written_is_a_storage_error(copy):
    copy.home.mkdir(0o555)
    script = """
try:
    sup.start(["mkdir", "ran"])
except runward.StorageError as error:
    print(json.dumps(str(error)))
"""
    assert "RUNWARD_HOME" in answer(copy, script)
    assert sorted(copy.scratch.rglob("*")) == [copy.home]
