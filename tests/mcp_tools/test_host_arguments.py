"""Arguments as hosts and models really send them."""

import json

import pytest

from hosting import calls
from support.mcp_client import whole_schemas
from support.stacks import write_stack

EMPTY = {"string": "", "array": [], "object": {}, "number": 0, "integer": 0, "boolean": False}
#: Where 0 or false says something, and a model that means nothing by it gets what it said.
MEANT = ("wait_s", "wait", "grace_s", "max_output_bytes")


@pytest.fixture
def era():
    """Arguments are read in the same way in both."""
    return "auto"


def filled(schema, arguments):
    """With every unused field given, as a model under a strict schema does."""
    fields = schema["properties"]
    types = {name: field["type"] for name, field in fields.items() if name not in MEANT}
    unused = {name: EMPTY[it if isinstance(it, str) else it[-1]] for name, it in types.items()}
    if "tasks" in arguments:
        tasks = [filled(fields["tasks"]["items"], task) for task in arguments["tasks"]]
        arguments = arguments | {"tasks": tasks}
    return unused | arguments


def stringified(schema, arguments):
    fields = filled(schema, arguments).items()
    return {name: value if isinstance(value, str) else json.dumps(value) for name, value in fields}


@pytest.mark.parametrize("form", [filled, stringified])
def test_every_tool_takes_what_a_host_sends(client, sup, workspace, tmp_path, form):
    tools, schemas, called = client.tools(), whole_schemas(), set()

    def call(tool, arguments):
        schema = schemas[tool]
        place = {"workspace": workspace} if "workspace" in schema["properties"] else {}
        called.add(tool)
        return client.call(tool, **form(schema, arguments | place), wait_for_previous=True)

    for tool in calls.starts(tmp_path):
        reply = call(tool, calls.starts(tmp_path / tool)[tool])
        assert sup.wait([reply.get("run_id") or reply["batch_id"]])[0].success, tool
        assert (tmp_path / tool).exists()

    for tool in calls.changes("", "", 0):
        is_typed_into = "input" in tool or "interactive" in tool
        run = sup.start(["sleep", "50"], stdin="pipe" if is_typed_into else "closed")
        is_changed = tool in ("batch_add", "batch_set")
        batch = sup.start_batch([["true"]], open=is_changed)
        batch.wait(0 if is_changed else None)
        brief = {"wait_s": 0} if "input" in tool else {}
        call(tool, calls.changes(run.id, batch.id, run.status().pid)[tool] | brief)
        run.stop()
        batch.stop()

    write_stack(tmp_path, step={"command": "true", "once": True})
    for tool in calls.STACKS:
        call(tool, {"cwd": str(tmp_path)})

    job, repl = sup.run(["true"]).id, sup.run(["true"], stdin="pipe").id
    for tool in calls.reads("", ""):
        call(tool, calls.reads(repl if "interactive" in tool else job, batch.id)[tool])
    for tool in (*calls.LISTS, "target_list", "list_execution_providers"):
        call(tool, {})
    call("target_stop", {"target": "local"})
    assert called == tools.keys()


def test_a_value_with_one_reading_is_taken(client):
    env = {"PORT": 3000, "DEBUG": True, "RATE": 0.5, "EMPTY": "", "LIST": "[1]"}
    argv = ["sh", "-c", 'echo "$PORT $DEBUG $RATE <$EMPTY> $LIST $0 $1"', 7, "007"]
    for given in ({"argv": argv, "env": env}, {"argv": json.dumps(argv), "env": json.dumps(env)}):
        done = client.call("run_start", **given, wait_s="30", clear_env="False", timeout_s="90.5")
        assert done["stdout"] == "3000 true 0.5 <> [1] 7 007\n"
        assert "deadline_at" in done
    assert client.call("run_wait", ids=done["run_id"])["finished"] == 1


def test_text_that_looks_like_json_stays_text(client):
    for text in ("null", "0", "[]", '"a"', "false"):
        assert client.call("run_start", argv=["cat"], input=text, wait_s=30)["stdout"] == text
    assert client.call("run_start", command="false", wait_s=30)["exit_code"] == 1


def test_tasks_are_read_in_the_same_way(client):
    tasks = [
        {"command": "echo $N", "env": {"N": 1}, "argv": [], "max_memory_mb": 0, "workspace": ""},
        json.dumps({"name": "b", "argv": ["true"], "depends_on": [0], "timeout_s": "30"}),
        {"command": "cat", "depends_on": "b", "input": ""},
        {"command": "cat"},
    ]
    batch = client.call("batch_start", tasks=tasks, input="default", wait_s=30)
    assert batch["succeeded"] == 4
    for task, printed in ((0, "1\n"), (2, ""), (3, "default")):
        [result] = client.call("get_batch", batch_id=batch["batch_id"], task=task)["results"]
        assert result["stdout"] == printed


def test_a_zero_with_a_meaning_keeps_it(client, sup, workspace):
    for zero in (0, "0"):
        batch = client.call(
            "execute_batch",
            tasks=[{"command": "trap '' TERM; echo ready; sleep 50", "timeout": zero}],
            wait=zero,
            workspace=workspace,
        )
        task = f"{batch['batch_id']}/0"
        polled = client.call("run_poll", run_id=task, until_output="ready", wait_s=30)
        assert (polled["state"], polled.get("deadline_at")) == ("running", None)
        stopped = client.call("run_stop", run_id=task, kill_after_s=zero, grace_s=30)
        assert stopped["signal"] == "SIGKILL"
        sup.wait([batch["batch_id"]])


def test_unused_text_does_not_turn_into_input(client):
    no_pipe = client.call("run_start", command="test ! -p /dev/stdin", input="", wait_s=30)
    assert no_pipe["success"]
    run = client.call("run_start", argv=["sleep", "50"], wait_s=0)["run_id"]
    sent = client.call("run_input", run_id=run, text="", keys=[], eof=False, signal=15, wait_s=30)
    assert sent["signal"] == "SIGTERM"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"timout_s": 0}, "Did you mean timeout_s"),
        ({"wait_for_previos": True}, "unknown argument"),
        ({"retrys": None}, "Did you mean retries"),
        ({"no_network": "yes please"}, "true or false"),
        ({"no_network": 2}, "true or false"),
        ({"max_memory_mb": "0.5"}, "at least 1"),
        ({"max_memory_mb": False}, "a number"),
        ({"timeout_s": "NaN"}, "finite"),
        ({"env": {"A": None}}, "must be text"),
        ({"env": "[" * 100_000}, "must map names"),
        ({"tasks": [{"command": "true", "depend_on": []}]}, "Did you mean depends_on"),
        ({"tasks": [{"command": "", "argv": []}]}, "exactly one"),
        ({"tasks": ["true"]}, "must be a list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_has_no_one_reading_is_refused(client, sup, workspace, arguments, words):
    given = {"tasks": [{"command": "true"}], "workspace": workspace} | arguments
    assert words in client.refusal("batch_start", **given)
    assert sup.list_batches() == []


def test_signal_zero_does_not_become_the_default_signal(client, sup, workspace):
    run = sup.start(["sleep", "50"])
    for tool, named in (
        ("run_stop", {"run_id": run.id}),
        ("process_stop", {"pid": run.status().pid}),
    ):
        assert "unknown signal" in client.refusal(tool, **named, signal=0, workspace=workspace)
    assert run.stop().was_running
