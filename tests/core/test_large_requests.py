"""Input, commands and typed lines past the sizes at which the kernel's own limits begin."""

import hashlib
import random
import subprocess
import sys

import pytest

import runward
from support import RUNWARD, python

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


BINARY = random.Random(1).randbytes(1 << 20)


def digest(data):
    return hashlib.sha256(data).hexdigest().encode()


@pytest.mark.parametrize("data", [b"", b"\xff\0", BINARY * 30, "é" * 100_000], ids=len)
def test_input_of_any_size_arrives_exactly(sup, data):
    exact = data.encode() if isinstance(data, str) else data
    assert sup.run(["sha256sum"], input=data).stdout.startswith(digest(exact))


def test_what_is_sent_later_follows_a_large_input(sup):
    run = sup.start(["cat"], input=BINARY, stdin="pipe")
    run.send("more", eof=True, wait_s=30)
    assert run.output() == BINARY + b"more"


def test_a_large_input_reaches_a_terminal(sup):
    done = sup.run([sys.executable, "-c", COUNT_LINES], input="x" * 70_000 + "\nab\n", stdin="pty")
    assert b"lengths 70000 2" in done.stdout


def test_a_key_tells_two_large_inputs_apart(sup):
    first = sup.start(["true"], input=BINARY, idempotency_key="k")
    assert sup.start(["true"], input=BINARY, idempotency_key="k").id == first.id
    with pytest.raises(runward.ConflictError):
        sup.start(["true"], input=BINARY + b"x", idempotency_key="k")


def test_a_large_input_is_not_copied_by_the_host():
    code = """
import resource
data = os.urandom(30 << 20)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
sup.run(["wc", "-c"], input=data)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    with python(code) as host:
        assert int(host.stdout.read()) < 15 << 10


def test_a_programs_peak_memory_is_its_own_with_and_after_a_large_input(sup):
    text = "x" * (20 << 20)
    runs = [sup.run(["true"], input=text), sup.run(["true"])]
    tasks = [{"argv": ["wc", "-c"], "input": text + "y"}, ["wc", "-c"]]
    batch = sup.start_batch(tasks, concurrency=1, input=text)
    assert batch.wait().success
    assert [int(batch.task(index).output()) - len(text) for index in (0, 1)] == [1, 0]
    assert max(each.max_rss_bytes for each in (*runs, *batch.results())) < 15 << 20


@pytest.mark.parametrize("size", [131_071 - 60, 140_000, 600_000])
def test_a_command_longer_than_an_argument_runs_as_any_other(sup, size):
    text = "é$x" * (size // 4)
    done = sup.run(f"cat <<'END'\n{text}\nEND\necho $# $LINENO; exit 3", shell=True)
    assert (done.exit_code, done.stdout.decode()) == (3, f"{text}\n0 4\n")


def test_an_argument_that_is_too_long_gets_advice(sup):
    assert "as input" in sup.run(["echo", "x" * 140_000]).error


def test_a_foreground_run_inherits_the_shells_descriptors(mode, tmp_path):
    inner = 'cat "$0" - <&3; echo out >&5'
    line = f'"$0" run -- sh -c \'{inner}\' <(echo hi) 3< <(echo there) 5>"$1"'
    argv = ["bash", "-c", line, RUNWARD, tmp_path / "five"]
    assert subprocess.check_output(argv, timeout=60) == b"hi\nthere\n"
    assert (tmp_path / "five").read_text() == "out\n"


def test_a_slow_reader_does_not_make_a_program_idle():
    argv = [RUNWARD, "run", "--idle-timeout", "1", "--", "head", "-c", "3000000", "/dev/zero"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as command:
        first = command.stdout.read(1)
        with pytest.raises(subprocess.TimeoutExpired):
            command.wait(1.5)
        assert (len(first + command.stdout.read()), command.wait()) == (3_000_000, 0)
