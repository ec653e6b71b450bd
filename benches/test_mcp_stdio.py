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
    figure.value("tools/list for core, without output schemas", size, "bytes")
