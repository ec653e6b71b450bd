"""Serving one client over standard input and output.

The SDK's transport reads and writes through a thread, three hand-overs a call, and a thread that
is blocked reading keeps the process alive after Ctrl-C. Pipes and sockets need neither.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import stat
from collections.abc import AsyncIterator, Iterator
from typing import Any

import anyio
from mcp.server import Server
from mcp.server.stdio import stdio_server

_READ_BYTES = 1 << 16


class _Wire:
    """The part of `anyio.AsyncFile` that the SDK uses, on two descriptors that do not block."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self._incoming, self._outgoing = incoming, outgoing

    async def __aiter__(self) -> AsyncIterator[str]:
        line = bytearray()
        while chunk := await self._read():
            *ends, rest = chunk.split(b"\n")
            for end in ends:
                line += end
                yield line.decode(errors="replace")
                line.clear()
            line += rest
        if line:
            yield line.decode(errors="replace")

    async def _read(self) -> bytes:
        while True:
            await anyio.wait_readable(self._incoming)
            try:
                return os.read(self._incoming, _READ_BYTES)
            except BlockingIOError:
                continue
            except ConnectionError:
                return b""

    async def write(self, text: str) -> None:
        unsent = memoryview(text.encode())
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
    os.set_blocking(private, False)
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


def serve_stdio(server: Server[Any]) -> None:
    """Returns at the end of input. Open calls are cancelled, and their runs go on."""
    if not (_is_pipe_or_socket(0) and _is_pipe_or_socket(1)):
        return asyncio.run(_serve(server, None))
    with open(os.devnull) as null, _claim(0, null.fileno()) as incoming, _claim(1, 2) as outgoing:
        return asyncio.run(_serve(server, _Wire(incoming, outgoing)))
