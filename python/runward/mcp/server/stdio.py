"""Serving one client over standard input and output.

The SDK's transport reads and writes through a thread, three hand-overs a call, and a thread that
is blocked reading keeps the process alive after Ctrl-C. Pipes and sockets need neither. It also
parses a line of any length, which takes many times the line's size in memory.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import stat
from collections.abc import AsyncIterator, Iterator
from typing import Any

import anyio
import mcp_types as types
from mcp.server import Server
from mcp.server.stdio import stdio_server

from runward._base.errors import LimitExceededError
from runward.mcp.server.build import MAX_REQUEST_BYTES, failure
from runward.mcp.server.opening import REPLAY_ID

_READ_BYTES = 1 << 16
#: How much is kept of each end of a line that is too long.
_END_BYTES = 1024


def _refusal(line: bytearray) -> str:
    """The answer to a line that is too long. Its id and method stand before or after `params`."""
    before = line[:_END_BYTES].partition(b'"params"')[0]
    after = line[-_END_BYTES:].rstrip()[:-1].rpartition(b"}")[2]
    try:
        envelope = json.loads(before + b'"params":0' + after + b"}")
    except (ValueError, RecursionError):
        envelope = {}

    hint = "Put large input in a file, or split the batch."
    error = LimitExceededError(f"a request is at most {MAX_REQUEST_BYTES >> 20} MiB", hint)
    reply: dict[str, object] = {"jsonrpc": "2.0", "id": envelope.get("id")}
    if "id" in envelope and envelope.get("method") == "tools/call":
        reply["result"] = failure(error).model_dump(mode="json", by_alias=True, exclude_none=True)
    else:
        reply["error"] = {"code": types.INVALID_REQUEST, "message": f"{error.code}: {error}"}
    return json.dumps(reply) + "\n"


class _Wire:
    """The part of `anyio.AsyncFile` that the SDK uses, on two descriptors."""

    def __init__(self, incoming: int, outgoing: int, unread: bytes) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._unread = unread
        self._awaits_replay = REPLAY_ID.encode() in unread
        self._can_wait = _is_pipe_or_socket(incoming)
        self._writing = asyncio.Lock()

    async def __aiter__(self) -> AsyncIterator[str]:
        line, is_too_long = bytearray(), False
        while chunk := await self._read():
            for position, piece in enumerate(chunk.split(b"\n")):
                if position > 0:
                    if is_too_long:
                        await self.write(_refusal(line))
                    else:
                        yield line.decode(errors="replace")
                    line, is_too_long = bytearray(), False

                line += piece
                if len(line) > MAX_REQUEST_BYTES:
                    del line[_END_BYTES:-_END_BYTES]
                    is_too_long = True
        if line and not is_too_long:
            yield line.decode(errors="replace")

    async def _read(self) -> bytes:
        if self._unread:
            chunk, self._unread = self._unread, b""
            return chunk
        if not self._can_wait:
            return await asyncio.to_thread(os.read, self._incoming, _READ_BYTES)
        while True:
            await anyio.wait_readable(self._incoming)
            try:
                return os.read(self._incoming, _READ_BYTES)
            except BlockingIOError:
                continue
            except ConnectionError:
                return b""

    async def write(self, text: str) -> None:
        # The client has had its answer to `initialize` from `opening`.
        if self._awaits_replay and REPLAY_ID in text:
            self._awaits_replay = False
            return

        unsent = memoryview(text.encode())
        async with self._writing:
            while unsent:
                try:
                    unsent = unsent[os.write(self._outgoing, unsent) :]
                except BlockingIOError:
                    await anyio.wait_writable(self._outgoing)
                except ConnectionError:
                    # The client has gone, and the end of input follows.
                    return

    async def flush(self) -> None:
        """Nothing is held back."""


@contextlib.contextmanager
def _claim(descriptor: int, replacement: int) -> Iterator[int]:
    """Moves a standard stream aside, so that no library or child process can touch the wire."""
    private, was_blocking = os.dup(descriptor), os.get_blocking(descriptor)
    os.dup2(replacement, descriptor)
    os.set_blocking(private, not _is_pipe_or_socket(private))
    try:
        yield private
    finally:
        os.set_blocking(private, was_blocking)
        os.dup2(private, descriptor)
        os.close(private)


def _is_pipe_or_socket(descriptor: int) -> bool:
    return stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK)


async def _serve(server: Server[Any], wire: Any) -> None:
    async with stdio_server(wire, wire) as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


def serve_stdio(server: Server[Any], unread: bytes) -> None:
    """Serves `unread`, which `answer_opening` gave, and then the rest of the input.

    Returns at the end of input. Open calls are cancelled, and their runs go on.
    """
    with open(os.devnull) as null, _claim(0, null.fileno()) as incoming, _claim(1, 2) as outgoing:
        return asyncio.run(_serve(server, _Wire(incoming, outgoing, unread)))
