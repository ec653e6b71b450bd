import json
import signal
from typing import Literal

import mcp_types as types
import pytest
from mcp import MCPError, Method
from mcp.client.extension import ClientExtension, ResultClaim
from pydantic import ConfigDict

from support import mcp_client, trees
from support.http_server import TASKS, HttpServer, bearer, message

DECLARED = {"extensions": {TASKS: {}}}


class TaskParams(types.RequestParams):
    task_id: str


class Task(types.Result):
    model_config = ConfigDict(extra="allow")


class NewTask(types.Result):
    result_type: Literal["task"]
    task_id: str
    status: str


class TasksClient(ClientExtension):
    """Hands a new task to the test as if it were the tool's result."""

    identifier = TASKS

    def claims(self):
        async def resolve(task, context):
            reply = {"woke_on": "task", "statuses": [], "task_id": task.task_id}
            text = types.TextContent(type="text", text=json.dumps(reply))
            return types.CallToolResult(content=[text], structured_content=reply)

        return [ResultClaim(result_type="task", model=NewTask, resolve=resolve)]


def ask(client, verb, task_id):
    method = Method(f"tasks/{verb}", TaskParams, Task, name_param="taskId")
    reply = client.portal.call(client.sdk.request, method, TaskParams(task_id=task_id))
    return reply.model_dump(by_alias=True)


def statuses(task):
    assert task["status"] == "completed"
    assert not task["result"].get("isError")
    return task["result"]["structuredContent"]["statuses"]


def new_task(server, token, **arguments):
    task = server.post_call(token, "run_wait", arguments, capabilities=DECLARED).json()["result"]
    assert (task["resultType"], task["status"]) == ("task", "working")
    return task["taskId"]


def post(server, token, verb, task_id):
    return server.post(token, f"tasks/{verb}", {"taskId": task_id}, capabilities=DECLARED).json()


def events(connection, token, task_id):
    """Subscribes to a task, and gives the messages of the stream as they come."""
    params = {"notifications": {"taskIds": [task_id]}}
    headers, body = message("subscriptions/listen", params, DECLARED)
    connection.request("POST", "/mcp", body, headers | bearer(token))
    lines = connection.getresponse()
    return (json.loads(line[5:]) for line in lines if line.startswith(b"data:"))


def test_a_task_outlasts_the_server_on_stdio(sup, marker):
    run = sup.start(f"{trees.gated(marker)}; exit 7", shell=True)
    with mcp_client.serve("--tool-prefix", "my_", extensions=[TasksClient()]) as client:
        assert TASKS in client.sdk.server_capabilities.extensions
        task_id = client.call("my_run_wait", ids=[run.id])["task_id"]
        assert ask(client, "get", task_id)["status"] == "working"
        client.kill()
    marker.touch()
    run.wait()
    with mcp_client.serve(extensions=[TasksClient()]) as client:
        task = ask(client, "get", task_id)
        assert [status["exit_code"] for status in statuses(task)] == [7]
        assert ask(client, "get", task_id) == task


def test_a_client_is_told_the_result_after_a_restart_over_http(home, sup, marker):
    batch = sup.start_batch([{"command": trees.gated(marker)}])
    with HttpServer(home) as server:
        token = server.stored_token
        task_id = new_task(server, token, ids=[batch.id])
        server.stop(signal.SIGKILL)
    with HttpServer(home, port=server.port) as server, server.connection() as connection:
        stream = events(connection, token, task_id)
        assert next(stream)["params"]["notifications"]["taskIds"] == [task_id]
        marker.touch()
        told, *_ = stream
        assert (told["method"], told["params"]["taskId"]) == ("notifications/tasks", task_id)
        assert statuses(told["params"])[0]["outcome"] == "completed"
        assert post(server, token, "get", task_id)["result"]["result"] == told["params"]["result"]


@pytest.mark.parametrize("options", [{}, {"era": "legacy", "extensions": [TasksClient()]}])
def test_a_client_without_the_extension_just_waits(guarded, sup, options):
    run = sup.start(["sleep", "50"])
    client = guarded(**options)
    assert client.call("run_wait", ids=[run.id], wait_s=0.01)["woke_on"] == "timeout"
    with pytest.raises(MCPError, match=r"not declared|not found"):
        ask(client, "get", "t-" + "0" * 32)
    run.stop()


def test_what_can_be_answered_at_once_is_no_task(guarded, sup):
    client = guarded(extensions=[TasksClient()])
    running, done = sup.start(["sleep", "50"]), sup.run(["true"])
    assert client.call("run_wait", ids=[done.id])["woke_on"] == "finished"
    assert client.call("run_wait", ids=[running.id, done.id], mode="any")["woke_on"] == "finished"
    assert client.call("run_wait", ids=[running.id], wait_s=0)["woke_on"] == "timeout"
    assert client.refusal("run_wait", ids=["absent"]).startswith("not_found")
    assert client.refusal("run_wait", id=running.id).startswith("invalid_argument")
    running.stop()


def test_a_task_keeps_to_the_run_that_a_name_meant(guarded, sup):
    client = guarded(extensions=[TasksClient()])
    first = sup.start(["sleep", "50"], name="job")
    task_id = client.call("run_wait", ids=["job"])["task_id"]
    first.stop()
    second = sup.start(["sleep", "50"], name="job")
    assert [status["run_id"] for status in statuses(ask(client, "get", task_id))] == [first.id]
    ask(client, "cancel", task_id)
    assert ask(client, "get", task_id)["status"] == "completed"
    second.stop()


def test_cancelling_a_task_ends_the_wait_and_not_the_work(oauth, token):
    with oauth.client(token()) as client, oauth.connection() as connection:
        run_id = client.call("run_start", argv=["sleep", "50"], wait_s=0)["run_id"]
        task_id = new_task(oauth, token(), ids=[run_id])
        stream = events(connection, token(), task_id)
        next(stream)
        assert "result" in post(oauth, token(), "cancel", task_id)
        told, *_ = stream
        assert told["params"]["status"] == "cancelled"
        assert client.call("run_stop", run_id=run_id)["was_running"]
        assert post(oauth, token(), "get", task_id)["result"]["status"] == "cancelled"


def test_another_accounts_task_is_not_found(oauth, token):
    with oauth.client(token()) as client, oauth.connection() as connection:
        run_id = client.call("run_start", argv=["sleep", "50"], wait_s=0)["run_id"]
        task_id = new_task(oauth, token(), ids=[run_id])
        for verb in ("get", "update", "cancel"):
            for asked in (task_id, "t-" + "0" * 32, "../../token"):
                error = post(oauth, token("bob"), verb, asked)["error"]
                assert (error["code"], error["message"][:9]) == (types.INVALID_PARAMS, "not_found")
        acknowledged, _ = events(connection, token("bob"), task_id)
        assert acknowledged["params"]["notifications"]["taskIds"] == []
        assert (
            post(oauth, token(scope="runs:write"), "get", task_id)["error"] == "insufficient_scope"
        )
        assert post(oauth, token(), "get", task_id)["result"]["status"] == "working"
        client.call("run_stop", run_id=run_id)
