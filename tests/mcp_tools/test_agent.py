"""`runward mcp --agent`, as a model with no other shell would use it."""

import json
import sys

import jsonschema
import pytest

import runward
from runward._client.project import find_project
from runward.mcp.tools.agent import TOOL_NAMES
from support import processes, trees
from support.http_server import configure
from support.mcp_client import serve


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    (project / ".git").mkdir()
    spared = processes.descendants()
    with serve("--agent", cwd=project, env={"RUNWARD_HOME": str(project / "home")}) as client:
        client.call("run_start", command="true")
        yield client, project
    assert processes.end_leaks(spared) == []


@pytest.fixture
def project(shared):
    return shared[1]


@pytest.fixture
def agent(shared):
    client = shared[0]
    yield client
    if left := client.call("run_list", state="unfinished", all_workspaces=True)["runs"]:
        client.call("run_stop", ids=[row["run_id"] for row in left], kill_after_s=0)


@pytest.fixture
def sup(project):
    with runward.Supervisor(project / "home", find_project(project).workspace) as supervisor:
        yield supervisor


def without_id(reply):
    return {name: value for name, value in reply.items() if name != "run_id"}


def test_the_tools_are_few_small_and_without_output_schemas(agent):
    tools = agent.tools()
    assert set(tools) == set(TOOL_NAMES)
    assert len(json.dumps({"tools": list(tools.values())})) <= 11_000
    for tool in tools.values():
        assert "outputSchema" not in tool
        jsonschema.Draft202012Validator.check_schema(tool["inputSchema"])
        assert len(json.dumps(tool["inputSchema"])) < 4000
    assert "reused" in tools["run_start"]["description"]
    assert "session" in agent.sdk.instructions


def test_a_reply_has_only_what_tells_something(agent):
    def reply_to(command, **fields):
        return without_id(agent.call("run_start", command=command, **fields))

    done = {"state": "finished", "exit_code": 0}
    assert reply_to("echo hi", name="hi") == done | {"stdout": "hi\n"}
    assert reply_to("echo a; echo b >&2; exit 3") == done | {"exit_code": 3, "stdout": "a\nb\n"}
    assert reply_to("echo b >&2", merge_output=False) == done | {"stdout": "", "stderr": "b\n"}
    assert reply_to("sleep 30", wait_s=0) == {"state": "running", "stdout": ""}
    assert reply_to("sleep 30", until_output="x", wait_s=0)["woke_on"] == "timeout"
    assert reply_to("sleep 30", timeout_s=0.05)["outcome"] == "timeout"
    assert reply_to("seq 100000")["omitted_bytes"] > 500_000


def test_a_poll_gives_what_is_new_and_else_the_tail(agent, sup):
    line = "echo one; read -t 30; echo two; read -t 30; echo three; read -t 30; seq 9999"
    run_id = agent.call("run_start", command=line, stdin="pipe", until_output="one")["run_id"]
    assert agent.call("run_poll", run_id=run_id)["stdout"] == ""

    run = sup.get(run_id)
    run.send("\n", until_output="two", wait_s=30)
    assert agent.call("run_poll", run_id=run_id, grep="one")["matches"] == 1
    assert agent.call("run_poll", run_id=run_id, until_output="two")["stdout"] == "two\n"
    run.send("\n", until_output="three", wait_s=30)
    answer = agent.call("run_input", run_id=run_id, text="\n", wait_s=30)
    assert answer["stdout"].startswith("three\n1\n")
    assert "warnings" not in answer

    again = agent.call("run_poll", run_id=run_id)["stdout"]
    assert again.startswith("[... ")
    assert again.endswith("\n9998\n9999\n")


def test_all_output_can_be_paged(agent):
    run_id = agent.call("run_start", command="seq 4000")["run_id"]
    pages = [agent.call("run_poll", run_id=run_id, view="page")]
    while pages[-1].get("more"):
        pages.append(agent.call("run_poll", run_id=run_id, view="page", cursor=pages[-1]["cursor"]))
    assert "".join(page["stdout"] for page in pages).split() == [str(n) for n in range(1, 4001)]


def test_what_a_command_leaves_behind_is_kept_and_its_end_is_told(agent, sup):
    kept = agent.call("run_start", command="sleep 30 &")["leftovers_run_id"]
    sup.get(kept).stop()
    assert agent.call("run_start", command="true")["also_ended"][0]["run_id"] == kept


def test_a_restart_is_told_with_how_the_attempt_ended(agent, sup):
    line = "echo up; read -t 30 || exit 0; echo out of luck; exit 3"
    fields = {"stdin": "pipe", "restart": "on_failure", "restart_delay_s": 0, "name": "worker"}
    run_id = agent.call("run_start", command=line, until_output="up", **fields)["run_id"]
    sup.get(run_id).send("\n", until_output=r"attempt 2.*\nup", wait_s=30)
    assert agent.call("run_start", command="true")["also_ended"] == [
        {
            "run_id": run_id,
            "name": "worker",
            "state": "running",
            "attempt": 2,
            "outcome": "exited",
            "exit_code": 3,
            "last_line": "out of luck",
        }
    ]
    assert "also_ended" not in agent.call("run_restart", run_id="worker", until_output="up")
    assert "also_ended" not in agent.call("run_start", command="true")
    assert "out of luck" not in agent.call("run_poll", run_id="worker")["stdout"]


def test_a_stacks_services_are_reached_by_name_and_watched(agent, sup, project):
    (project / "runward.toml").write_text('[services.idle]\ncommand = "echo up; sleep 30"\n')
    assert agent.call("stack_up")["ready"]
    assert agent.call("run_poll", run_id="idle", until_output="up")["stdout"] == "up\n"
    sup.get("idle").stop()
    assert agent.call("run_start", command="true")["also_ended"][0]["name"] == "idle"
    assert agent.call("stack_up")["ready"]
    assert "also_ended" not in agent.call("stack_down")


def test_a_missing_program_and_a_literal_path_get_hints(agent, project):
    (project / ".venv" / "bin").mkdir(parents=True)
    (project / ".venv" / "bin" / "snake").symlink_to(sys.executable)
    for request in ({"command": "snake -V"}, {"argv": ["snake"]}):
        assert f"{project}/.venv/bin/snake" in agent.call("run_start", **request)["warnings"][0]
    assert "no shell profile" in agent.call("run_start", command="adder")["warnings"][0]
    assert "warnings" not in agent.call("run_start", command="exit 127")

    failed = agent.call("run_start", command="ls", env={"PATH": "/opt/bin:$PATH"})
    assert any("$PATH in the value of PATH was taken literally" in w for w in failed["warnings"])
    assert "warnings" not in agent.call("run_start", command="ls", env={"PRICE": "$5 $PATHS"})


def test_two_checkouts_share_no_name_and_a_session_outlives_its_server(agent, project, tmp_path):
    ours = agent.call("run_start", command="sleep 30", name="tests", wait_s=0)["run_id"]
    (tmp_path / "sub").mkdir()
    other = {"cwd": tmp_path, "env": {"RUNWARD_HOME": str(project / "home")}}
    with serve("--agent", **other) as client:
        assert client.refusal("run_stop", run_id="tests").startswith("not_found")
        assert client.call("run_list") == {"runs": [], "unfinished_elsewhere": 1}
        client.call("run_start", command="cd sub; export X=1", session="main")
        client.kill()
    with serve("--agent", "--tools", "core", **other) as client:
        shown = client.call("run_start", command="echo $X $PWD", session="main")["stdout"]
        assert shown == f"1 {tmp_path}/sub\n"
        batch = client.call("batch_start", tasks=[{"command": "echo a >&2; false"}], wait_s=30)
        assert batch["failures"][0]["stdout"] == "a\n"
    assert agent.call("run_poll", run_id="tests")["run_id"] == ours


def test_a_restart_waits_for_what_the_new_attempt_prints(agent):
    line = "trap 'echo started to stop; exit' TERM; sleep 0.3; echo started $$; sleep 30 & wait"
    run_id = agent.call("run_start", command=line, until_output="started")["run_id"]
    reply = agent.call("run_restart", run_id=run_id, until_output="started")
    assert "started" in reply["stdout"].partition("by hand]")[2]


def test_a_refused_restart_leaves_the_output_unread(agent, sup, tmp_path):
    line = f"({trees.gated(tmp_path / 'go')}; echo news; sleep 30) &"
    kept = agent.call("run_start", command=line)["leftovers_run_id"]
    agent.call("run_poll", run_id=kept)
    (tmp_path / "go").touch()
    sup.get(kept).wait(until_output="news")
    assert "no program of its own" in agent.refusal("run_restart", run_id=kept)
    assert agent.call("run_poll", run_id=kept)["stdout"] == "news\n"


def test_a_default_path_is_judged_and_does_not_bar_a_restart(home, tmp_path):
    (tmp_path / "tool").symlink_to("/usr/bin/uname")
    configure(
        home,
        f'[mcp.defaults]\nenv = {{ PATH = "{tmp_path}" }}\n[policy]\ndefault = "deny"\n'
        f'[[policy.rules]]\ndecision = "allow"\nprogram = "{tmp_path}/tool"\n',
    )
    with serve("--agent") as client:
        run_id = client.call("run_start", argv=["tool"])["run_id"]
        assert client.call("run_restart", run_id=run_id, wait_s=30)["stdout"] == "Linux\n"


def test_a_start_with_a_port_and_its_restart_return_when_it_is_ready(agent):
    slow = f"sleep 0.3; exec {sys.executable} -m http.server --bind 127.0.0.1 $PORT"
    started = agent.call("run_start", command=slow, port="auto", timeout_s=50, wait_s=40)
    restarted = agent.call("run_restart", run_id=started["run_id"], wait_s=40)
    for reply in (started, restarted):
        assert (reply["woke_on"], reply["ready"]) == ("ready", True)
    assert restarted["attempt"] == 2

    # With no check, a service is ready once it has started.
    for fields in ({"restart": "on_failure"}, {"watch": ["*.py"]}):
        worker = agent.call("run_start", command="sleep 50", timeout_s=50, wait_s=0, **fields)
        assert agent.call("run_restart", run_id=worker["run_id"])["woke_on"] == "ready"


def test_an_argument_that_is_only_named_takes_effect(agent):
    assert "max_stack_mb" in agent.tools()["run_start"]["description"]
    # A host that knows no type for an argument may send it as text.
    assert agent.call("run_start", command="ulimit -s", max_stack_mb="3")["stdout"] == "3072\n"
