"""Uncapped copies of output do not outlast the command that was to print them."""

import pytest

from support import eventually
from support.state import stored_paths

FLOOD = "head -c 3000000 /dev/zero"


@pytest.mark.parametrize("then", ["true", "sleep 30"], ids=["finished", "running"])
def test_a_killed_command_leaves_no_spool(cli, sup, home, then):
    # Nobody reads its output, so the command never gets to the end of a spool.
    script = f"{FLOOD}; {then} #"
    process = cli.begin("batch", "-j2", "--max-output-bytes", "1K", "-c", script, ":::", "a", "b")
    eventually(lambda: len(stored_paths(home, "*-spool")) == 2)
    (status,) = sup.list_batches()
    batch = sup.get_batch(status.id)
    if then == "true":
        assert batch.wait(30).success

    process.kill()

    assert batch.wait(30).state == "finished"
    eventually(lambda: not stored_paths(home, "*-spool"))


def test_a_slow_reader_gets_everything_and_earlier_attempts_leave_nothing(cli, sup, home):
    flags = ["--max-output-bytes", "1K", "--retries", "1"]
    process = cli.begin("batch", *flags, "-c", f"{FLOOD}; ! mkdir {{}}", ":::", "once")
    (status,) = eventually(sup.list_batches)
    assert sup.get_batch(status.id).wait(30).success

    assert process.communicate(timeout=30)[0] == bytes(3_000_000)
    eventually(lambda: not stored_paths(home, "*-spool"))
