"""A bad call is an error that begins with its code and names its cause, and it starts nothing."""

import pytest

import runward
from runward._base.ops import run_blocking
from runward._client.routing import Client, Wrapper
from runward.mcp.defaults import Defaults
from runward.mcp.settings import load_mcp_settings
from runward.mcp.tools.sets import select_tools
from support.mcp_client import whole_schemas

TRUE = {"argv": ["true"]}
ABSENT = "r-000000000000"


@pytest.mark.parametrize(
    ("tool", "arguments", "code", "words"),
    [
        ("run_start", {}, "invalid_argument", "exactly one of argv and command"),
        ("run_start", TRUE | {"command": "true"}, "invalid_argument", "exactly one"),
        ("run_start", {"argv": "ls -l"}, "invalid_argument", "as command"),
        (
            "run_start",
            TRUE | {"timeout": 5},
            "invalid_argument",
            "'timeout'. Did you mean timeout_s",
        ),
        ("run_start", TRUE | {"timeout_s": -1}, "invalid_argument", "timeout_s must be at least 0"),
        ("run_start", TRUE | {"wait_s": "soon"}, "invalid_argument", "wait_s must be a number"),
        ("run_start", {"argv": ["a\0b"]}, "invalid_argument", "NUL"),
        ("run_start", TRUE | {"env": {"A": [1]}}, "invalid_argument", "env['A'] must be text"),
        ("run_start", TRUE | {"name": "../x"}, "invalid_argument", "name must be a name"),
        ("run_start", TRUE | {"name": "n" * 129}, "limit_exceeded", "128"),
        ("run_start", TRUE | {"target": "elsewhere"}, "denied", "allowlist"),
        ("run_start", TRUE | {"until_output": "("}, "invalid_argument", "unclosed group"),
        ("run_start", TRUE | {"until_output": "a" * 1025}, "limit_exceeded", "1024"),
        ("run_start", TRUE | {"view": "screen"}, "invalid_argument", "pty"),
        ("run_start", TRUE | {"input": "x" * (4 << 20)}, "limit_exceeded", "4 MiB"),
        ("run_start", TRUE | {"é" * 9000: 1}, "invalid_argument", "unknown argument"),
        ("run_poll", {}, "invalid_argument", "run_id is required"),
        ("run_poll", {"run_id": ABSENT}, "not_found", ABSENT),
        ("run_poll", {"run_id": "../x"}, "invalid_argument", "../x"),
        ("run_stop", {"run_id": ABSENT, "grace_s": 51}, "invalid_argument", "at most 50"),
        ("run_wait", {"ids": []}, "invalid_argument", "empty"),
        ("run_wait", {"ids": [ABSENT] * 257}, "limit_exceeded", "256"),
        ("run_list", {"cursor": "nonsense"}, "invalid_argument", "cursor"),
        ("run_list", {"cursor": "local:runs:nonsense"}, "invalid_argument", "cursor"),
        ("target_list", {"cursor": "²"}, "invalid_argument", "cursor"),
        ("batch_start", {"tasks": "true"}, "invalid_argument", "list of objects"),
        ("batch_start", {"tasks": [TRUE, {"comand": "x"}]}, "invalid_argument", "task 1: unknown"),
        ("batch_start", {"tasks": [TRUE | {"depends_on": ["x"]}]}, "invalid_argument", "x"),
        ("execute_batch", {"tasks": ["true"]}, "invalid_argument", "task 0 must be an object"),
        ("execute_batch", {"tasks": [{"name": "a"}]}, "invalid_argument", "'a': command is"),
        ("execute", {"command": "x", "task_type": "python"}, "invalid_argument", "shell"),
        ("run_submit", {"language": "cobol", "code": "x"}, "invalid_argument", "python3, bash"),
        ("run_submit", {"language": "bash", "code": "#" * 2**17}, "limit_exceeded", "128 KiB"),
        ("start_background_job", TRUE | {"stdin": "pty"}, "invalid_argument", "start_interactive"),
        ("target_stop", {"target": "elsewhere"}, "denied", "allowlist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_call_is_explained(client, sup, workspace, tool, arguments, code, words):
    place = {} if tool == "target_list" else {"workspace": workspace}
    refusal = client.refusal(tool, **arguments, **place)
    assert refusal.startswith(f"{code}: ")
    assert words in refusal
    assert sup.list() + sup.list_batches() == []


def test_every_tool_refuses_an_unknown_argument_by_name(client):
    for name in client.tools():
        assert "unknown argument 'colour'" in client.refusal(name, colour="red")


def test_any_value_for_any_argument_gets_a_result_or_an_error_of_ours(client, sup, workspace):
    """An exception that escaped a handler would be a protocol error, which `refusal` passes on."""
    run, batch = sup.run(["true"]).id, sup.start_batch([["true"]])
    batch.wait()
    valid = {"run_id": run, "run": run, "id": run, "batch_id": batch.id, "ids": [run]}
    schemas = whole_schemas()
    for name, tool in client.tools().items():
        schema = schemas[name]
        if tool["annotations"]["readOnlyHint"]:
            required = {field: valid[field] for field in schema.get("required", ())}
            calls = [
                client.begin(name, **required | {field: value})
                for field in schema["properties"]
                for value in ("", "a:b/\0é", 1e300, 2**40, [[]], {"a": None})
            ]
            for call in calls:
                error = call.exception()
                assert error is None or str(error).partition(":")[0] in (
                    "invalid_argument",
                    "not_found",
                    "denied",
                )


def test_null_means_left_out(client):
    assert client.call("run_start", argv=["true"], command=None, cwd=None, wait_s=30)["success"]


def test_a_run_tool_given_a_batch_says_so_and_the_reverse(client, sup):
    run, batch = sup.start(["sleep", "30"]), sup.start_batch([["sleep", "30"]])
    for tool in ("run_poll", "run_stop", "run_cancel"):
        assert "is a batch" in client.refusal(tool, run_id=batch.id)
    assert "is a batch" in client.refusal("run_input", run_id=batch.id, signal="TERM")
    for tool in ("batch_poll", "batch_stop", "batch_retry", "cancel_batch"):
        assert client.refusal(tool, batch_id=run.id).startswith("invalid_argument")
    assert (run.stop().was_running, batch.stop().was_running) == (True, True)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("run_start", TRUE), ("batch_start", {"tasks": [TRUE]}), ("execute", {"command": "true"})],
)
def test_an_error_after_the_start_says_what_was_started(home, name, arguments):
    class CutOff(Wrapper):
        def dispatch(self, client, target, operation, request, proceed):
            if operation.name == "wait":
                raise runward.TargetUnreachableError("the connection broke")
            return proceed(request)

    defaults = Defaults(load_mcp_settings(str(home)))
    own = Client(wrappers=[CutOff(), defaults])
    [tool] = [tool for tool in select_tools(["all"], defaults.settings) if tool.name == name]
    with pytest.raises(runward.TargetUnreachableError, match="was started, but the") as caught:
        run_blocking(tool.run(own, arguments))
    own.close()
    with runward.Supervisor() as sup:
        assert sup.wait([caught.value.message.split()[0]])[0].success
