"""An owner and an agent at one stack."""

import sys

import pytest

from runward._client.project import find_project
from support.http_server import configure
from support.mcp_client import serve
from support.stacks import IDLE, events, noting, write_stack

SERVER = f"exec {sys.executable} -m http.server -b 127.0.0.1 $PORT"


@pytest.fixture
def other(tmp_path, sup):
    """A second checkout."""
    (directory := tmp_path / "other").mkdir()
    yield directory
    for status in sup.list("unfinished", workspace=find_project(directory).workspace):
        sup.get(status.id).stop(kill_after_s=0)


@pytest.mark.timeout(120)
def test_an_owner_and_a_sandboxed_agent_leave_each_others_services(project, sup, home, monkeypatch):
    if not sup.targets()[0].capabilities["sandbox_signals"]:
        pytest.skip("this kernel's Landlock is absent, or older than Linux 6.12's")
    configure(home, '[policy]\naccept_unconfined = ["unix_sockets"]\n')
    monkeypatch.setenv("OWNERS", "set")
    db = noting("db", env={"A": "${OWNERS:-unset}"}, ready_command="echo checked >>checks")
    step = {"command": "echo step >>events", "once": True, "depends_on": ["db"]}
    write_stack(project, db=db, step=step)

    with serve("--agent", "--sandbox", cwd=project) as agent:
        stack = sup.up(project)
        (project / "checks").unlink()
        reply = agent.call("stack_up")
        assert not (project / "checks").exists(), "the agent had an unconfined command run"
        assert (reply["ready"], [row["reused"] for row in reply["services"]]) == (True, [True] * 2)
        assert "Only the sandbox differs for db" in reply["warnings"][0]
        assert events(project) == ["+db", "step"]

        stack.down()
        assert agent.call("stack_up")["ready"]
        assert sup.up(project).replaced == {}
        assert events(project)[2:] == ["-db", "+db", "step"]

        (project / ".env").write_text("B=1\n")
        assert agent.call("stack_up")["services"][0]["replaced"] == "$B changed"
        assert [row["name"] for row in agent.call("stack_down", services=["db"])["services"]] == [
            "db"
        ]


def test_a_server_with_another_environment_replaces_nothing(project, sup, monkeypatch):
    write_stack(project, db={"env": {"A": "${WHO}"}}, api={"env": {"A": "${TOKEN}"}})
    with serve("--agent", cwd=project, env={"WHO": "agent"}) as agent:
        monkeypatch.setenv("WHO", "owner")
        monkeypatch.setenv("TOKEN", "made-up")
        stack = sup.up(project)
        assert [row["reused"] for row in agent.call("stack_up")["services"]] == [True, True]
        assert "${TOKEN}, which is not set" in agent.refusal("run_restart", run_id="api")
        assert stack.services["api"].status().state == "running"

    monkeypatch.setenv("WHO", "changed")
    assert sup.up(project).replaced == {"db": "$A changed"}


@pytest.mark.timeout(120)
def test_two_checkouts(project, other):
    for each in (project, other):
        web = {"command": SERVER, "port": "auto", "ready_command": "test ! -e broken"}
        write_stack(each, web=web, worker={})

    with serve("--agent", cwd=project) as agent:
        ours, theirs = (
            agent.call("stack_up", cwd=str(each))["services"] for each in (project, other)
        )
        agent.call("run_stop", run_id=theirs[1]["run_id"])
        refusal = agent.refusal("run_restart", run_id="worker")
        assert (ours[1]["run_id"] in refusal, theirs[1]["run_id"] in refusal) == (True, True)

        def port_seen(**fields):
            return int(agent.call("run_start", command="echo $WEB_PORT", **fields)["stdout"])

        assert (port_seen(session="s"), port_seen(cwd=str(other))) == (
            ours[0]["port"],
            theirs[0]["port"],
        )
        agent.call("run_start", command=f"cd {other}", session="s")
        assert port_seen(session="s") == theirs[0]["port"]

        agent.call("stack_down", cwd=str(other))
        for name in ("web", "worker"):
            assert agent.call("run_restart", run_id=name)["woke_on"] == "ready"
        own = agent.call("run_start", command=SERVER, port="auto", timeout_s=50)
        assert (own["woke_on"], own["ready"]) == ("ready", True)
        assert agent.call("run_start", command=IDLE, port="auto", wait_s=0)["ready"] is False

        (project / "broken").touch()
        reply = agent.call("stack_up")
        assert not reply["ready"]
        assert "it was ready, but ready_command" in reply["services"][0]["error"]


@pytest.fixture
def sandboxed(project, sup):
    if not sup.targets()[0].capabilities["sandbox"]:
        pytest.skip("there is no sandbox")
    with serve("--agent", "--sandbox", cwd=project) as agent:
        yield agent


def test_a_sandboxed_agent_has_no_unconfined_stop_command_run(project, cli, sandboxed):
    write_stack(project, db={"stop_command": "echo stopping >>events"})
    cli("up")
    (project / ".env").write_text("A=1\n")
    for tool in ("run_stop", "run_restart", "stack_up", "stack_down"):
        named = {"run_id": "db"} if tool.startswith("run_") else {}
        assert "its stop_command is not sandboxed" in sandboxed.refusal(tool, **named)
    assert events(project) == []

    cli("down")
    assert sandboxed.call("stack_up")["ready"]
    assert sandboxed.call("stack_down")["down"]
    assert events(project) == ["stopping"] * 2


def test_a_sandboxed_agent_has_no_unconfined_service_started_again(project, cli, sandboxed):
    write_stack(project, db={}, api={"depends_on": ["db"]})
    cli("up")
    assert "approv" in sandboxed.refusal("run_input", run_id="api", signal="KILL")

    reply = sandboxed.call("run_restart", run_id="api")
    assert reply["warnings"] == [
        "api has a new run, because its sandbox, defaults or ports differ."
    ]
    assert "sandbox_enforced" in cli("status", "api").stdout


def test_the_owner_is_not_led_to_a_file_that_a_sandboxed_agent_named(project, cli, sandboxed):
    write_stack(project, db={"env": {"FROM": "owner"}})
    (project / "other.toml").write_text((project / "runward.toml").read_text())
    cli("up")
    assert sandboxed.call("stack_up", file="other.toml")["services"][0]["reused"]
    write_stack(project / "inner", db={"env": {"FROM": "agent"}}, job={})
    (project / "inner/runward.toml").replace(project / "other.toml")
    assert "has a new run" not in cli("restart", "db").stderr

    sandboxed.call("stack_up", file="other.toml")
    assert "which a sandboxed caller chose" in cli("restart", "job", code=1).stderr
    assert cli("exec", "db", "--", "printenv", "FROM").stdout == "owner\n"
    assert sandboxed.call("run_restart", run_id="job")["woke_on"] == "ready"


def test_the_owner_is_told_when_a_service_loses_its_sandbox(project, cli, sandboxed):
    write_stack(project, db={})
    sandboxed.call("stack_up")
    assert "The new run of db has no sandbox" in cli("restart", "db").stderr
