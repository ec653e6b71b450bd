"""Input, commands and typed lines past the sizes at which the kernel's own limits begin."""

import sys

import pytest

COUNT_LINES = "print('ready'); print('lengths', len(input()), len(input()))"


@pytest.mark.parametrize("line", ["x" * 4032, "x" * 6000, "é\t" * 40_000], ids=len)
def test_a_long_line_typed_at_a_terminal_arrives_whole(sup, line):
    run = sup.start([sys.executable, "-X", "utf8", "-c", COUNT_LINES], stdin="pty")
    run.wait(30, until_output="ready")
    run.send(f"{line}\nab\n", wait_s=30)
    assert f"lengths {len(line)} 2".encode() in run.output()


def test_a_terminal_in_raw_mode_gets_a_long_line_with_nothing_added(sup):
    run = sup.start("stty raw -echo; echo ready; head -c 9000", shell=True, stdin="pty")
    run.wait(30, until_output="ready")
    run.send("x" * 9000, wait_s=30)
    assert run.output() == b"ready\n" + b"x" * 9000
