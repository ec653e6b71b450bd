"""Start a dev server and a test suite through MCP, kill the MCP server, and lose nothing.

It needs only runward installed, keeps to a temporary directory, and exits 1 if a step goes wrong.
"""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import tempfile
from collections.abc import AsyncIterator
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import mcp

import runward

SUITE = """\
import os, time, unittest
from http.client import HTTPConnection

def status_of(path):
    connection = HTTPConnection("127.0.0.1", int(os.environ["PORT"]))
    connection.request("GET", path)
    with connection.getresponse() as response:
        return response.status

def setUpModule():
    # A slow suite: it lasts until the MCP server that started it is dead.
    while not os.path.exists("killed"):
        time.sleep(0.01)

class Site(unittest.TestCase):
    def test_home_page(self):
        self.assertEqual(status_of("/index.html"), 200)

    def test_page_not_written_yet(self):
        self.assertEqual(status_of("/about.html"), 200)
"""


class WentWrongError(Exception):
    pass


def expect(holds: object, claim: str, evidence: object) -> None:
    if not holds:
        raise WentWrongError(f"expected that {claim}, but got {evidence}")


class Agent:
    def __init__(self, client: mcp.Client, server_pid: int) -> None:
        self._client = client
        self.server_pid = server_pid

    async def call(self, tool: str, **arguments: object) -> Any:
        result = await self._client.call_tool(tool, arguments)
        expect(not result.is_error, f"{tool} would succeed", result.content)
        return result.structured_content


@contextlib.asynccontextmanager
async def new_mcp_server(project: Path) -> AsyncIterator[Agent]:
    """`runward mcp`, behind a shell that notes its pid, which the SDK keeps to itself."""
    server = mcp.StdioServerParameters(
        command="sh",
        args=["-c", 'echo $$ >mcp.pid; exec "$0" -m runward mcp', sys.executable],
        env={"RUNWARD_HOME": str(project / "state")},
        cwd=project,
    )
    async with mcp.Client(server) as client:
        yield Agent(client, int((project / "mcp.pid").read_text()))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def is_serving(port: int) -> bool:
    with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        try:
            connection.request("GET", "/")
        except ConnectionRefusedError:
            return False
        return connection.getresponse().status == 200


def is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


async def start_work_and_die(project: Path, port: int) -> None:
    async with new_mcp_server(project) as agent:
        print(f"1. An agent connects to an MCP server (pid {agent.server_pid}).")
        web = await agent.call(
            "run_start",
            argv=[sys.executable, "-m", "http.server", str(port), "--bind", "127.0.0.1"],
            name="web",
            timeout_s=120,
            until_port=port,
            wait_s=30,
        )
        expect(web["woke_on"] == "port" and is_serving(port), "the dev server would listen", web)
        print(f"   run_start  web    {web['run_id']}  listening on port {port}")
        tests = await agent.call(
            "run_start",
            argv=[sys.executable, "-m", "unittest", "-v", "test_site"],
            env={"PORT": str(port), "NO_COLOR": "1"},
            name="tests",
            timeout_s=120,
            wait_s=0,
        )
        expect(tests["state"] == "running", "the suite would be running", tests)
        print(f"   run_start  tests  {tests['run_id']}  running")
        os.kill(agent.server_pid, signal.SIGKILL)
    (project / "killed").touch()
    print("2. The MCP server is killed with SIGKILL, and the agent forgets both ids.")


async def pick_up_the_work(project: Path, port: int) -> None:
    async with new_mcp_server(project) as agent:
        print(f"3. A new MCP server (pid {agent.server_pid}) finds both.")
        runs = {run["name"]: run for run in reversed((await agent.call("run_list"))["runs"])}
        expect(list(runs) == ["web", "tests"], "both runs would be listed", runs)
        for name, run in runs.items():
            print(f"   run_list   {name:<5}  {run['run_id']}  {run['state']}")

        print("4. The suite went on. Here are its output and its true exit code.")
        tests = await agent.call("run_poll", run_id=runs["tests"]["run_id"], wait_s=30)
        verdicts = [
            line for line in tests["stderr"].splitlines() if line.startswith(("test_", "FAILED"))
        ]
        for line in verdicts:
            print(f"   | {line}")
        endings = [line.split()[-1] for line in verdicts]
        expect(endings == ["ok", "FAIL", "(failures=1)"], "one test of two would fail", tests)
        expect(tests.get("exit_code") == 1, "the suite would exit with 1", tests)
        print(f"   run_poll   tests  exit code {tests['exit_code']}, for the test that should fail")

        print("5. The dev server still answers, until it is stopped.")
        expect(is_serving(port), "the dev server would answer", runs["web"])
        web = await agent.call("run_stop", run_id=runs["web"]["run_id"], grace_s=30)
        expect(web["acknowledged"] and web["tree_clean"], "its tree would be empty", web)
        expect(not is_alive(web["pid"]) and not is_serving(port), "it would be gone", web)
        print(f"   run_stop   web    {web['outcome']}: the port is closed, and no process is left")


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        project, port = Path(directory), free_port()
        (project / "index.html").write_text("<h1>Hello</h1>\n")
        (project / "test_site.py").write_text(SUITE)
        try:
            asyncio.run(start_work_and_die(project, port))
            asyncio.run(pick_up_the_work(project, port))
        finally:
            # Runs outlive their servers, so after a failure they would outlive this script too.
            with runward.Supervisor(project / "state") as sup:
                for status in sup.list(state="unfinished"):
                    sup.get(status.run_id).stop()


if __name__ == "__main__":
    main()
