"""Warnings about one wait or read reach standard error."""

from support.trees import start_ready


def test_a_silent_wait_hints_at_buffering(cli, sup):
    run = start_ready(sup, "echo ready >&2; grep up | cat", stdin="pipe")
    waiting = ["--until-output", "up", "--wait", "0.1"]
    assert "buffering" in cli("send", run.id, "up", *waiting, code=124).stderr
    assert "buffering" in cli("wait", run.id, *waiting, code=124).stderr
    run.stop()


def test_the_cursor_of_another_run_is_named(cli, sup):
    cursor = sup.start(["echo", "one"], name="web").poll(wait_s=30).cursor
    sup.run(["echo", "second run"], name="web")
    done = cli("logs", "web", "--cursor", cursor)
    assert done.stdout == "second run\n" and "another run" in done.stderr
