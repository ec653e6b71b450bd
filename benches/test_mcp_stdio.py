"""What MCP adds: the time of a call over stdio, and the room that the tools take in a prompt."""

import json
import sys
import time

import mcp
import pytest

from harness import interleave
from support.mcp_client import ERAS, connect, serve

#: The SDK's own server, as its documentation would have one write it.
IDLE_SERVER = """
from mcp.server import MCPServer

server = MCPServer("idle")

@server.tool()
async def nothing() -> dict[str, bool]:
    return {"success": True}

server.run()
"""


def calls(client, tool, arguments, times=50):
    """A contender. It is timed inside the client's loop, so the hand-over to it is not counted."""

    async def each():
        samples = []
        for _ in range(times):
            began = time.perf_counter()
            result = await client.sdk.call_tool(tool, arguments)
            samples.append(time.perf_counter() - began)
            assert result.structured_content["success"]
        return samples

    return lambda: client.portal.call(each)


@pytest.mark.parametrize("era", ERAS)
def test_run_start(figure, rounds, era):
    idle_server = mcp.StdioServerParameters(command=sys.executable, args=["-c", IDLE_SERVER])
    with serve(era=era) as ours, connect(idle_server, era) as idle:
        contenders = {
            "run_start": calls(ours, "run_start", {"argv": ["/bin/true"]}),
            "an SDK call that does nothing": calls(idle, "nothing", {}),
        }
        figure.ratio(
            f"run_start of /bin/true to its result over stdio, MCP {ours.sdk.protocol_version}",
            interleave(contenders, rounds(40)),
            *contenders,
            at_most=2.5,
        )


def test_size_of_the_tool_list(figure):
    with serve() as client:
        tools = list(client.tools().values())
    for tool in tools:
        del tool["outputSchema"]
    size = len(json.dumps({"tools": tools}, separators=(",", ":")))
    figure.value("tools/list for core, without output schemas", size, "bytes", at_most=13_000)


@pytest.mark.parametrize("tool", ["run_start", "run_poll"])
def test_a_call_beside_live_runs(figure, rounds, tmp_path, tool):
    """The two servers have state directories of their own, so that one of them has no live run."""

    def contender(client):
        start_true = {"argv": ["/bin/true"]}
        finished = {"run_id": client.call("run_start", **start_true, wait_s=30)["run_id"]}
        return calls(client, tool, start_true if tool == "run_start" else finished)

    with serve() as busy, serve(env={"RUNWARD_HOME": str(tmp_path / "other")}) as idle:
        live = [
            busy.call("run_start", argv=["sleep", "300"], lifetime="owner", wait_s=0)["run_id"]
            for _ in range(100)
        ]
        contenders = {"with 100 live runs": contender(busy), "with none": contender(idle)}
        samples = interleave(contenders, rounds(20))
        assert busy.call("run_wait", ids=live, wait_s=0)["unfinished"] == 100
        assert busy.call("run_stop", ids=live, grace_s=30)["acknowledged"]

    title = f"{tool} of /bin/true on a server with 100 live runs, against one with none"
    figure.ratio(title, samples, *contenders, at_most=1.1)
