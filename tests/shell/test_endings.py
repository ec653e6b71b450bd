"""What goes when a host stops a command or ends, and what stays."""

import os
import signal
import subprocess
import sys

import pytest

from support import eventually, processes, shell
from support.shell import ESCAPES, SHELL, Host
from support.trees import survivors


def start(line):
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = subprocess.Popen([SHELL, "-c", line], start_new_session=True, text=True, **options)
    return command, [int(pid) for pid in command.stdout.readline().split()]


def kill_descendants_first(pid, number):
    """As Claude Code does."""
    for each in [*processes.descendants(pid), pid]:
        os.kill(each, number)


def the_command(sup):
    [run] = (run for run in sup.list() if not run.leftovers_of)
    return sup.get(run.id)


@pytest.mark.parametrize(
    ("send", "number"),
    [
        (os.kill, signal.SIGTERM),
        (os.killpg, signal.SIGINT),
        (os.kill, signal.SIGHUP),
        (os.kill, signal.SIGKILL),
        (os.killpg, signal.SIGKILL),
        (kill_descendants_first, signal.SIGKILL),
    ],
)
def test_ending_the_shell_ends_the_whole_tree(sup, send, number):
    command, pids = start(f"{ESCAPES}; sleep 40")
    with command:
        assert len(survivors(pids)) == 3
        eventually(lambda: all(processes.command_line(pid) == "sleep 40" for pid in pids))
        send(command.pid, number)
        assert command.wait() == -number

    if number == signal.SIGKILL:
        status = the_command(sup).wait(3)
        assert (status.outcome, status.tree_clean) == ("stopped", True)
    assert survivors(pids) == []


def test_a_host_that_has_stopped_reading_can_still_end_it():
    command, _ = start("echo; head -c 9000000 /dev/zero")
    with command:
        command.stdout.read(1)
        command.terminate()
        assert command.wait(10) == -signal.SIGTERM


def test_the_group_goes_where_trees_cannot_be_tracked(mode):
    command, pids = start("sleep 40 & echo $!; wait")
    with command:
        command.kill()
    eventually(lambda: not survivors(pids))


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_a_hosts_end_takes_all_that_its_shell_started_and_nothing_else(sup, tmp_path, ending):
    service = sup.start(["sleep", "40"])
    with Host(tmp_path) as host, Host(tmp_path, "other") as other:
        left, running = host.pids_from(ESCAPES), host.pids_from(f"{ESCAPES} $$; sleep 40")
        others = other.pids_from("setsid sleep 40 >&- & echo $!")
        eventually(lambda: sum(bool(run.leftovers_of) for run in sup.list()) == 2)
        assert len(survivors([*left, *running])) == 7

        host.stdin.close() if ending == "exit" else host.kill()
        eventually(lambda: not survivors([*left, *running]))
        assert survivors(others) == others

    eventually(lambda: not survivors(others))
    assert service.stop().was_running


def test_what_is_left_is_a_run_with_the_commands_title_and_owner(sup):
    line = "setsid sleep 40 >&- 2>&- & echo $!"
    pid = int(shell.run(line).stdout)

    [kept] = sup.list(state="unfinished")
    assert (kept.title, kept.owner_pid) == (line, os.getpid())
    assert kept.shell_host == the_command(sup).status().shell_host
    assert survivors([pid]) == [pid]
    sup.get(kept.id).stop()
    assert survivors([pid]) == []


def test_the_host_is_found_past_a_shell_and_a_launcher(sup, tmp_path):
    with Host(tmp_path, "codex.js") as host:
        host.ask("sh", "-c", f"timeout 30 bash -lc '{SHELL} echo; true'; true")
        [run] = sup.list()
        assert (run.owner_pid, run.shell_host) == (host.pid, "codex")


def test_claude_code_names_itself_only_for_its_own_lines(sup, tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDE_PID", str(os.getpid()))
    with Host(tmp_path) as inner:
        inner.ask(SHELL, shell.as_claude_code("echo"))
        inner.ask(SHELL, "echo")
        assert [run.owner_pid for run in sup.list()] == [inner.pid, os.getpid()]


def test_a_named_owner_goes_before_the_host_while_it_lives(sup, monkeypatch):
    with subprocess.Popen(["sleep", "40"]) as owner:
        monkeypatch.setenv("RUNWARD_OWNER_PID", str(owner.pid))
        pid = int(shell.run("setsid sleep 40 >&- 2>&- & echo $!").stdout)
        owner.kill()
    eventually(lambda: not survivors([pid]))

    assert shell.run("echo still works").stdout == "still works\n"
    assert sup.list()[0].owner_pid == os.getpid()


def test_the_model_is_told_of_a_stop_from_outside(sup):
    command, _ = start("echo; sleep 40")
    run = the_command(sup)
    run.stop()
    assert (
        command.communicate()[1] == f"runward: this command was stopped from outside ({run.id})\n"
    )
    assert command.returncode == 128 + signal.SIGTERM


def test_a_killed_runner_loses_the_result_and_leaves_nothing(sup, project):
    done = shell.run("echo once >>log; setsid sleep 40 & echo $! >pid; kill -9 $PPID; sleep 40")
    assert done.returncode == 125
    assert "this command has no result" in done.stderr
    assert the_command(sup).wait().outcome == "lost"
    assert survivors([int((project / "pid").read_text())]) == []
    assert (project / "log").read_text() == "once\n"


@pytest.mark.parametrize(
    ("limit", "line"),
    [
        ("max_memory_mb", f"{sys.executable} -c 'import time; a = b\"x\" * 2**27; time.sleep(30)'"),
        ("max_processes", "for _ in $(seq 60); do sleep 30 & done; wait"),
    ],
)
@pytest.mark.parametrize("trap", ["", "trap 'exit 0' TERM;"])
def test_a_limit_ends_one_command_with_a_line_for_the_model(sup, monkeypatch, limit, line, trap):
    monkeypatch.setenv(f"RUNWARD_SHELL_{limit.upper()}", "40")
    done = shell.run(f"{trap} {line}")

    assert done.returncode > 128
    last = done.stderr.splitlines()[-1]
    assert last.startswith(f"runward: this command was over its limit ({limit}: ")
    assert "over the limit of 40" in last
    assert the_command(sup).status().outcome == "limit"
    assert shell.run("echo next").stdout == "next\n"


@pytest.mark.parametrize("value", ["2G", "0", "-1", "nan"])
def test_a_mistake_in_a_limit_is_named_and_the_command_runs(monkeypatch, value):
    monkeypatch.setenv("RUNWARD_SHELL_MAX_MEMORY_MB", value)
    done = shell.run("echo ran")
    assert (done.returncode, done.stdout) == (0, "ran\n")
    assert f'RUNWARD_SHELL_MAX_MEMORY_MB is "{value}"' in done.stderr
