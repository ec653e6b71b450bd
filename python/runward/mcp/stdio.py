"""Serving one client over standard input and output."""

from __future__ import annotations

import asyncio
from typing import Any

from mcp.server import Server
from mcp.server.stdio import stdio_server


async def _serve(server: Server[Any]) -> None:
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


def serve_stdio(server: Server[Any]) -> None:
    """Returns at the end of input. Open calls are cancelled, and their runs go on."""
    asyncio.run(_serve(server))
