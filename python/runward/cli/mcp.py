"""`runward mcp`."""

from __future__ import annotations

import contextlib

import click


@click.command()
@click.option(
    "--tools",
    "sets",
    default="core",
    show_default=True,
    metavar="SET,SET",
    help="Tool sets to serve: core, agent_runs, execute, submit, jobs, processes, or all.",
)
@click.option("--tool-prefix", default="", metavar="P", help="Goes before every tool's name.")
@click.option(
    "--workspace", default="default", metavar="NAME", help="For calls that name no workspace."
)
@click.option(
    "--allow-target",
    "allowed",
    multiple=True,
    metavar="NAME",
    help="Allow only this target. May be repeated.",
)
def mcp(sets: str, tool_prefix: str, workspace: str, allowed: tuple[str, ...]) -> None:
    """Serve the tools to an MCP host, over standard input and output."""
    # The SDK takes a second to import, which `runward --help` should not pay.
    from runward.mcp.server import build_server
    from runward.mcp.service import AgentService
    from runward.mcp.sets import select_tools
    from runward.mcp.stdio import serve_stdio

    service = AgentService(workspace=workspace, allowed_targets=allowed or None)
    with contextlib.closing(service):
        tools = select_tools(sets.split(","), service.mcp_settings, tool_prefix)
        serve_stdio(build_server(tools, lambda ctx: service))
