"""The Inspector's command line, which is built on the TypeScript client."""

import json

import pytest

from support import RUNWARD


@pytest.fixture(params=["legacy", "modern"])
def era(request):
    return request.param


@pytest.fixture(params=["http", "stdio"])
def inspect(request, node_tool, server, home, era):
    where = {
        "http": (server.url, "--header", f"Authorization: Bearer {server.stored_token}"),
        "stdio": (RUNWARD, "mcp", "-e", f"RUNWARD_HOME={home}"),
    }[request.param]
    usual = ("--cli", *where, "--protocol-era", era, "--format", "json")
    return lambda *arguments: node_tool("mcp-inspector", *usual, *arguments)


def call(inspect, tool, **arguments):
    given = ("--tool-name", tool, "--tool-args-json", json.dumps(arguments))
    done = inspect("--method", "tools/call", *given)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)["result"]


def test_the_schemas_are_portable(inspect):
    done = inspect("--method", "tools/list", "--strict")
    assert done.returncode == 0, done.stderr
    assert "run_start" in [tool["name"] for tool in json.loads(done.stdout)["result"]["tools"]]


def test_a_run_is_started_and_then_stopped_by_another_client(inspect):
    waits = {"until_output": "ready", "wait_s": 30}
    started = call(inspect, "run_start", command="echo ready; sleep 50", **waits)
    run = started["structuredContent"]
    assert (run["state"], run["stdout"]) == ("running", "ready\n")
    stopped = call(inspect, "run_stop", run_id=run["run_id"])["structuredContent"]
    assert (stopped["outcome"], stopped["acknowledged"]) == ("stopped", True)


def test_an_error_reaches_the_user_as_text(inspect):
    result = call(inspect, "run_poll", run_id="absent")
    assert result["isError"]
    assert result["content"][0]["text"].startswith("not_found: ")


def test_without_a_token_it_is_told_to_authenticate(node_tool, server, era):
    asking = ("--protocol-era", era, "--stored-auth-only", "--method", "tools/list")
    done = node_tool("mcp-inspector", "--cli", server.url, *asking)
    assert done.returncode != 0
    assert "auth_required" in done.stderr
