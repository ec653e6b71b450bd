"""What a wait or an input reports: cursors, the echo, unread output and hints."""

import pytest

import runward
from support.trees import gated, start_ready

BUFFERED = "(echo ready; sleep 30) | grep ready"


@pytest.fixture
def shell(sup):
    environment = {"PS1": "$ ", "TERM": "xterm-256color", "HISTFILE": "/dev/null"}
    run = sup.start(["bash", "--norc"], stdin="pty", env=environment, timeout_s=50)
    assert run.poll(until_output=r"\$ $", wait_s=30).woke_on == "output"
    yield run
    run.stop(kill_after_s=0)


def test_the_echo_alone_is_not_the_answer(shell):
    assert "42\n" in shell.send("sleep .5; echo $((6 * 7))\n").stdout


@pytest.mark.parametrize("padding", ["", ": " + "x" * 200 + "; "], ids=["short", "wrapped"])
def test_a_pattern_is_awaited_past_the_echo(shell, padding):
    line = f"{padding}sleep .5; echo done"
    answer = shell.send(line, keys=["enter"], until_output="done", wait_s=30)
    assert (answer.woke_on, answer.status.warnings) == ("output", [])
    assert "\ndone\n" in answer.stdout


def test_a_pattern_that_only_the_echo_matches_says_so(sup):
    run = start_ready(sup, "echo ready; exec sleep 30", stdin="pty")
    answer = run.send("hello\n", until_output="hello", wait_s=2)
    assert (answer.woke_on, answer.stdout) == ("output", "hello\n")
    assert "only the echo" in answer.status.warnings[0]
    run.stop()


def test_output_between_two_inputs_is_counted_and_can_be_read(sup, tmp_path):
    script = (
        f"echo ready; read; {gated(tmp_path / 'go')}; echo late; read; echo next; read; echo last"
    )
    run = start_ready(sup, script, stdin="pty")
    first = run.send("a\n", until_quiet_s=0.3, wait_s=30)
    (tmp_path / "go").touch()
    run.wait(30, until_output="late\n")

    second = run.send("b\n", until_output="next\n", wait_s=30)
    assert (second.stdout, second.omitted_bytes) == ("b\nnext\n", len("late\r\n"))
    assert first.cursor in second.status.warnings[0]
    assert run.read(first.cursor).stdout == "late\nb\nnext\n"

    third = run.send("c\n", wait_s=30)
    assert (third.omitted_bytes, third.status.warnings) == (0, [])


def test_the_cursor_of_an_earlier_run_of_the_name_reads_from_the_start(sup):
    cursor = sup.start(["echo", "one"], name="web").poll(wait_s=30).cursor
    sup.start("echo second run; sleep 30", shell=True, name="web")
    output = sup.get("web").poll(cursor, until_output="second run\n", wait_s=30)
    assert (output.woke_on, output.stdout) == ("output", "second run\n")
    assert "another run" in output.status.warnings[0]
    assert sup.get("web").read(output.cursor).status.warnings == []
    sup.get("web").stop()


def test_a_cursor_that_names_no_run_still_reads_on(sup):
    run = sup.start(["printf", r"one\ntwo\n"])
    output = run.poll("1.4.0", wait_s=30)
    assert (output.stdout, output.status.warnings) == ("two\n", [])


@pytest.mark.parametrize("cursor", ["1.0", "1.0.0.0.0", "1.x.0", "99999999999.0.0"])
def test_a_malformed_cursor_is_refused_before_the_wait(sup, cursor):
    run = sup.start(["sleep", "50"])
    with pytest.raises(runward.InvalidArgumentError, match="cursor"):
        run.poll(cursor, wait_s=40)
    assert run.stop().was_running


def test_a_wait_that_runs_out_on_a_silent_program_hints_at_buffering(sup):
    run = start_ready(sup, f"echo ready >&2; {BUFFERED.replace('ready', 'up')}")
    waited, polled = run.wait(0.1, until_output="up"), run.poll(wait_s=0.1, until_output="up")
    for status in (waited, polled.status):
        (hint,) = status.warnings
        assert "buffering" in hint and "pty" in hint
    assert run.status().warnings == run.wait(0.1).warnings == []
    run.stop()


@pytest.mark.parametrize("stdin", ["closed", "pty"])
def test_no_hint_where_the_output_is_coming_through(sup, stdin):
    run = start_ready(sup, BUFFERED if stdin == "pty" else "echo ready; sleep 30", stdin=stdin)
    status = run.wait(0.1, until_output="never")
    assert (status.woke_on, status.warnings) == ("timeout", [])
    run.stop()
