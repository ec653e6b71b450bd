"""`ps`, `status`, `wait`, `stop` and `send`."""

import signal
import socket
import sys

import pytest

import runward
from support import trees


def test_ps_lists_runs_and_batches_newest_first(cli, sup, tmp_path):
    first = sup.run(["false"], cwd="/")
    batch = sup.start_batch([["true"], ["false"]])
    batch.wait()
    last = sup.start(["sleep", "30"], name="nap")
    listed = cli.json("ps")
    assert listed[2] == sup.get(first.id).status().to_json()
    assert cli("ps", "-q").stdout.split() == [last.id, batch.id, first.id]
    header, *rows = [line.split() for line in cli("ps").stdout.splitlines()]
    assert header == ["ID", "NAME", "STATUS", "AGE", "TIME", "DIRECTORY", "COMMAND"]
    assert rows[0][:3] + rows[0][-3:] == [last.id, "nap", "running", str(tmp_path), "sleep", "30"]
    assert [row[2:4] for row in rows[1:]] == [["failed", "1/2"], ["exited", "1"]]
    assert cli("ps", "-q", "--state", "finished", "-n", "1").stdout.split() == [batch.id]
    last.stop()


def test_ps_keeps_old_unfinished_work_in_sight(cli, sup):
    old = sup.start(["sleep", "30"])
    for _ in range(55):
        sup.run(["true"])
    listed = cli("ps", "-q").stdout.split()
    assert (len(listed), listed[-1]) == (51, old.id)
    assert len(cli("ps", "-qa").stdout.split()) == 56
    old.stop()


def test_ps_of_a_batch_lists_tasks_and_of_a_run_processes(cli, sup):
    batch = sup.start_batch([["true"], ["false"], ["true"]])
    batch.wait()
    assert cli("ps", "-q", "-n", "2", batch.id).stdout.split() == [f"{batch.id}/{n}" for n in "01"]
    assert f"{batch.id}/1  exited 1" in cli("ps", batch.id, "--filter", "failed").stdout
    run = sup.start("sleep 30 & sleep 30", shell=True)
    tree = trees.await_sleepers(run, 2)
    assert {process["pid"] for process in cli.json("ps", run.id)} == tree
    assert cli("ps", run.id).stdout.count("sleep 30") >= 2
    run.stop()


def test_workspaces_are_apart_but_an_id_is_found_from_any(cli):
    with runward.Supervisor(workspace="other") as other:
        run = other.run(["true"], name="n")
    assert cli.json("ps") == []
    assert [each["workspace"] for each in cli.json("ps", "--all-workspaces")] == ["other"]
    assert cli.json("status", run.id) == cli.json("status", "n", "--workspace", "other")
    assert "not_found" in cli("status", run.id, "--workspace", "default", code=1).stderr


def test_status_shows_every_field_for_people(cli, sup):
    run = sup.run(["sh", "-c", "exit 3"])
    shown = dict(line.split(None, 1) for line in cli("status", run.id).stdout.splitlines())
    assert shown.keys() == run.to_json().keys()
    assert (shown["exit_code"], shown["argv"]) == ("3", "sh -c 'exit 3'")


@pytest.mark.parametrize("command", ["status", "logs", "stop", "ps"])
def test_an_id_that_is_a_path_is_refused(cli, command):
    assert "invalid_argument" in cli(command, "../x", code=1).stderr


def test_users_text_cannot_act_on_a_terminal(cli, sup, tmp_path):
    nasty = "a\x1b]0;title\x07\n\x9b2J\u202e\udcff"
    (tmp_path / nasty).mkdir()
    run = sup.run([nasty], cwd=nasty)
    for shown in (cli("ps").stdout, cli("status", run.id).stdout):
        assert r"a\x1b]0;title\x07\n\x9b2J\u202e\xff" in shown
        assert shown.replace("\n", "").isprintable()
    assert cli("wait", run.id, code=127).stderr.removesuffix("\n").isprintable()
    assert "\x1b" not in cli("limit", "1", nasty, code=2).stderr
    assert cli.json("status", run.id)["argv"] == [nasty]


def test_wait_exits_as_the_first_that_failed(cli, sup):
    ids = [sup.start(f"exit {code}", shell=True).id for code in (0, 7, 8)]
    assert [each["exit_code"] for each in cli.json_lines("wait", *ids, code=7)] == [0, 7, 8]
    assert cli("wait", ids[0]).stdout == ""
    cli("wait", sup.start_batch([["false"]]).id, code=1)
    cli("wait", "unknown", code=125)


def test_a_wait_that_runs_out_or_is_interrupted_leaves_the_run_alone(cli, sup):
    slow, quick = sup.start(["sleep", "30"]), sup.start(["true"])
    assert "still running" in cli("wait", slow.id, "--wait-s", "0.05", code=124).stderr
    assert cli("wait", "--mode", "any", slow.id, quick.id).stdout == f"{quick.id}\n"
    follower = cli.begin("logs", "-f", trees.start_ready(sup, "echo ready; sleep 30").id)
    follower.stdout.readline()
    follower.send_signal(signal.SIGINT)
    assert (follower.wait(), follower.stderr.read()) == (130, b"")
    assert [sup.get(each.id).stop().was_running for each in sup.list("running")] == [True, True]


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ("printf REA; sleep .1; echo DY; sleep 30", 0),
        ("echo READY", 0),
        ("echo failed; exit 9", 9),
        ("echo nothing", 125),
    ],
)
def test_wait_until_output_gives_0_only_if_it_was_printed(cli, sup, script, code):
    run = sup.start(script, shell=True)
    cli("wait", run.id, "--until-output", "READY", code=code)
    run.stop()


def test_wait_until_a_port_or_quiet(cli, sup):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    code = f"import socket, time; s = socket.create_server(('127.0.0.1', {port})); time.sleep(30)"
    run = sup.start([sys.executable, "-c", code])
    assert cli.json("wait", run.id, "--until-port", str(port))["woke_on"] == "port"
    assert cli.json("wait", run.id, "--until-quiet", "50ms")["woke_on"] == "quiet"
    run.stop()


def test_stop_ends_every_tree_it_can_despite_a_bad_id(cli, sup):
    run = sup.start("(setsid sleep 30 &); sleep 30", shell=True)
    tree, finished = trees.await_sleepers(run, 2), sup.run(["true"])
    results = cli.json_lines("stop", "unknown", run.id, finished.id, code=1)
    assert trees.survivors(tree) == []
    assert [(each["outcome"], each["acknowledged"], each["was_running"]) for each in results] == [
        ("stopped", True, True),
        ("exited", True, False),
    ]


def test_a_stop_that_is_not_acknowledged_fails_and_can_be_hurried(cli, sup):
    run = trees.start_ready(sup, "trap '' TERM; echo ready; sleep 30", kill_after_s=30)
    assert cli.json("stop", run.id, "--grace-s", "0.05", code=1)["acknowledged"] is False
    assert cli("stop", run.id, "--kill-after-s", "0").stdout == f"{run.id} stopped\n"


def test_stop_all_lets_no_queued_run_start(cli, sup):
    cli("limit", "1")
    runs = [sup.start(["sleep", "30"]) for _ in range(3)]
    batch = sup.start_batch([["sleep", "30"]] * 3)
    assert len(cli.json_lines("stop", "--all")) == 4
    assert [run.status().pid is None for run in runs] == [False, True, True]
    assert batch.status().stopped == 3


def test_send_gives_a_line_exact_text_standard_input_and_the_end(cli, sup):
    run = sup.start(["cat"], stdin="pipe")
    assert cli("send", run.id, "one", "--until-output", "one").stdout == "one\n"
    assert cli("send", run.id, "--text", "two", "--until-output", "two").stdout == "two"
    cli("send", run.id, "--wait-s", "0", input="\udcff\n")
    assert cli.json("send", run.id, "--eof", "--wait-s", "30")["exit_code"] == 0
    assert run.output() == b"one\ntwo\xff\n"


def test_send_drives_a_repl_with_keys(cli, sup):
    run = sup.start([sys.executable, "-q"], stdin="pty", env={"PYTHON_BASIC_REPL": "1"})
    run.wait(30, until_output=">>>")
    line = "x = 6 * 7; print('asleep'.upper()); __import__('time').sleep(30)"
    cli("send", run.id, line, "--until-output", "ASLEEP")
    assert "Interrupt" in cli("send", run.id, "-k", "ctrl-c", "--until-output", ">>>").stdout
    assert "42" in cli("send", run.id, "x", "--until-output", "42").stdout
    cli("send", run.id, "x", "--until-output", "never", "--wait-s", "0.05", code=124)
    assert cli.json("send", run.id, "--signal", "hup", "--wait-s", "30")["signal"] == "SIGHUP"


def test_send_says_how_to_start_a_run_that_takes_input(cli, sup):
    run = sup.start(["sleep", "30"])
    assert "pipe" in cli("send", run.id, "hello", code=1).stderr
    run.stop()
