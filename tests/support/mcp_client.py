"""The SDK's client with a blocking face, which holds every result to what all results promise."""

import contextlib
import dataclasses
import json
import os
import signal
import tempfile
from pathlib import Path

import mcp
from anyio.from_thread import start_blocking_portal
from mcp.client.stdio import stdio_client

from runward.mcp.settings import McpSettings
from runward.mcp.tools.schemas import input_schema
from runward.mcp.tools.sets import select_tools
from runward.mcp.tools.tool import TaskList
from support import RUNWARD, eventually, processes

#: The client's `mode` for the revisions with `initialize`, and for the stateless one.
ERAS = ("legacy", "auto")
RESULT_BYTES = 8192


def whole_schemas():
    """Each tool's input schema as it would be if it listed every argument that the tool takes."""
    schemas = {}
    for tool in select_tools(["all"], McpSettings()):
        fields = {
            name: it._replace(item_fields=it.accepted) if isinstance(it, TaskList) else it
            for name, it in tool.fields.items()
        }
        schemas[tool.name] = input_schema(dataclasses.replace(tool, fields=fields, listed=None))
    return schemas


class ToolError(Exception):
    """A result with `isError`. Its text begins with the error's code."""


class Client:
    #: The server's, if it is on stdio.
    pid = None

    def __init__(self, portal, sdk):
        self.portal, self.sdk = portal, sdk

    def tools(self):
        """What `tools/list` gives, as on the wire, by name."""
        listed = self.portal.call(self.sdk.list_tools).tools
        return {
            tool.name: tool.model_dump(mode="json", by_alias=True, exclude_none=True)
            for tool in listed
        }

    def begin(self, tool, /, on_progress=None, **arguments):
        """A future of `call`. Cancelling it cancels the request."""
        return self.portal.start_task_soon(self._call, tool, arguments, on_progress)

    def call(self, tool, /, **arguments):
        """The structured result, which the SDK has checked against the tool's output schema."""
        return self.begin(tool, **arguments).result()

    def refusal(self, tool, /, **arguments):
        """The text of the error that the call must give."""
        try:
            reply = self.call(tool, **arguments)
        except ToolError as error:
            return str(error)
        raise AssertionError(f"{tool} was not refused: {reply}")

    async def _call(self, tool, arguments, on_progress):
        result = await self.sdk.call_tool(tool, arguments, progress_callback=on_progress)
        [content] = result.content
        if result.is_error:
            assert result.structured_content is None
            assert len(json.dumps(content.text)) <= RESULT_BYTES
            raise ToolError(content.text)
        reply = result.structured_content
        assert json.loads(content.text) == reply
        assert None not in reply.values()
        assert "max_bytes" in arguments or len(json.dumps(reply)) <= RESULT_BYTES
        return reply

    def kill(self, number=signal.SIGKILL, *, group=False):
        """Signals the server, or the process group that it leads, and waits until it is gone."""
        (os.killpg if group else os.kill)(self.pid, number)
        eventually(lambda: not processes.is_alive(self.pid))


@contextlib.contextmanager
def connect(server, era="auto", **options):
    """A client of a URL or a transport. `options` are those of `mcp.Client`."""
    with start_blocking_portal() as portal:
        session = portal.wrap_async_context_manager(mcp.Client(server, mode=era, **options))
        client = Client(portal, session.__enter__())
        try:
            yield client
        finally:
            # Not told of a test's failure, which its task groups would bury in exception groups.
            session.__exit__(None, None, None)


@contextlib.contextmanager
def serve(*flags, era="auto", env=None, cwd=None, prefix=(), **options):
    """A client of a new `runward mcp FLAGS` on the present `RUNWARD_HOME`.

    As under a real host, the server gets only a few variables besides `env`. `prefix` is a
    program that executes the server.
    """
    passed = {name: value for name, value in os.environ.items() if name.startswith("RUNWARD_")}
    with tempfile.TemporaryDirectory() as scratch:
        pid_file, log = Path(scratch, "pid"), Path(scratch, "stderr")
        server = mcp.StdioServerParameters(
            command="/bin/sh",
            args=["-c", 'echo $$ >"$0"; exec "$@"', str(pid_file), *prefix, RUNWARD, "mcp", *flags],
            env=passed | (env or {}),
            cwd=cwd,
        )
        try:
            with (
                log.open("w") as file,
                connect(stdio_client(server, file), era, **options) as client,
            ):
                client.pid = int(pid_file.read_text())
                yield client
        finally:
            # For pytest to show beside a failure.
            print(said := log.read_text(errors="replace"), end="")
        assert "Traceback" not in said
