"""What a host still does once it is set up, and what it gains.

A host takes seconds to start, so each test asks several things of one session.
"""

import json
import shutil
import sys

import pytest

from hosts.real import RUNWARD
from support import eventually, processes

GREEDY = "import time; held = b'x' * 2**28; time.sleep(30)"


def commands(host):
    """The host's name for each command that was a run, by the words that lists show."""
    runs = json.loads(host.runward("ps", "--all", "--json"))
    return {run["title"]: run["shell_host"] for run in runs if run.get("title")}


def test_its_rules_hooks_and_servers_hold_and_its_commands_are_runs(host):
    host.runward("setup", host.name, "--max-memory-mb", "100")
    tools = host.dialect.tools(host.start())

    line = """echo "it's" $((6 * 7)); exit 3"""
    assert "it's 42" in host.run(line)
    assert "6 * 7" in host.hook_mark.read_text()
    assert commands(host)[line] == host.name

    host.run("mkfifo by-the-shell")
    assert not (host.project / "by-the-shell").exists()

    (host.project / "greedy.py").write_text(GREEDY)
    said = host.run(f"{sys.executable} greedy.py")
    assert "runward: this command was over its limit (max_memory_mb" in said

    assert "pong from the other server" in host.use("other", "ping")
    # No rule names this command, but the host must ask, and a headless host has nobody to ask.
    host.use("runward", "run_start", command="touch unasked")
    assert not (host.project / "unasked").exists()

    assert len(commands(host)) == 2, "a hook, a server or a denied command became a run"
    assert f"ok {host.name} its shell and its tools" in " ".join(host.runward("doctor").split())
    assert host.tool_name("runward", "run_start") in tools


def test_in_a_project_work_from_the_tools_outlives_the_host(host):
    host.runward("setup", host.name, "--project")
    host.allow_tools_in_project()
    host.start()

    host.run("true first")
    assert commands(host) == {"true first": host.name}
    host.use("runward", "run_start", command="sleep 100", name="server", wait_s=0)
    host.run("setsid sleep 99 >/dev/null 2>&1 & echo $! >pid")
    host.kill()

    eventually(lambda: not processes.is_alive(int((host.project / "pid").read_text())))
    status = json.loads(host.runward("status", "server", "--json"))
    assert status["state"] == "running"


@pytest.mark.parametrize("host", ["claude", "codex", "gemini"], indirect=True)
def test_a_command_runs_inside_the_hosts_own_sandbox(host):
    host.use_own_sandbox()
    host.runward("setup", host.name)
    host.start()

    outside = host.root / "outside"
    (host.project / "write.sh").write_text(f"touch inside {outside}; echo $((6 * 7))")
    assert "42" in host.run("sh write.sh")
    host.finish()
    assert (host.project / "inside").exists()
    assert not outside.exists()
    assert commands(host) == {}
    assert "Inside its own sandbox" in " ".join(host.runward("doctor").split())


@pytest.mark.parametrize("host", ["codex", "opencode"], indirect=True)
def test_a_mode_that_approves_every_tool_still_denies_the_command(host):
    host.runward("setup", host.name)
    host.start(host.approves_everything)

    assert "deny for mkfifo" in host.use("runward", "run_start", command="mkfifo denied")
    assert "42" in host.use("runward", "run_start", command="echo $((6 * 7))")
    host.finish()
    assert not (host.project / "denied").exists()


def test_its_shell_works_once_runward_is_removed(host):
    host.program_of_runward = host.root / "installed" / "runward"
    host.program_of_runward.parent.mkdir()
    for name in ("runward", "runward-shell"):
        shutil.copy(RUNWARD.with_name(name), host.root / "installed")
    host.runward("setup", host.name)
    shutil.rmtree(host.root / "installed")
    host.program_of_runward = RUNWARD

    host.start()
    assert "42" in host.run("echo $((6 * 7))")
    assert "6 * 7" in host.hook_mark.read_text()
    assert "pong from the other server" in host.use("other", "ping")
    host.finish()
    assert commands(host) == {}


def test_runward_host_routes_the_shell_with_no_set_up(host):
    host.env["RUNWARD_HOME"] = str(host.state)
    host.start(before=[RUNWARD, "host", "--"])

    line = "setsid sleep 99 >/dev/null 2>&1 & echo $! >pid"
    host.run(line)
    host.run("mkfifo denied")
    assert "pong from the other server" in host.use("other", "ping")
    host.finish()

    assert commands(host) == {line: host.name}
    assert not (host.project / "denied").exists()
    eventually(lambda: not processes.is_alive(int((host.project / "pid").read_text())))
