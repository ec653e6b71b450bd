"""`runward mcp`."""

from __future__ import annotations

import contextlib
import os

import click

from runward._settings import load_settings
from runward.cli import common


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
@click.option(
    "--http", "address", metavar="HOST:PORT", help="Serve /mcp there, to callers with a token."
)
@click.option("--read-only", is_flag=True, help="Let callers list, poll and wait, and no more.")
def mcp(
    sets: str,
    tool_prefix: str,
    workspace: str,
    allowed: tuple[str, ...],
    address: str | None,
    read_only: bool,
) -> None:
    """Serve the tools to MCP hosts, over standard input and output or HTTP."""
    # Runs inherit this process's environment.
    token = os.environ.pop("RUNWARD_TOKEN", None)

    # The SDK takes a second to import, which `runward --help` should not pay.
    from runward.guard.policy import read_policy
    from runward.guard.service import Guard
    from runward.mcp.hosting import HostedService, build_hosted_server
    from runward.mcp.http.serve import serve_http
    from runward.mcp.http.settings import read_http_settings
    from runward.mcp.sets import select_tools
    from runward.mcp.stdio import serve_stdio

    service = HostedService(workspace=workspace, allowed_targets=allowed or None)
    with contextlib.closing(service):
        # All of the settings are read now, so that any mistake stops the server.
        settings = load_settings(service.home)
        http = read_http_settings(settings)
        service.guard = Guard(service.home, read_policy(settings), read_only=read_only)
        for name in service.registry.names():
            service.registry.get(name)
        tools = select_tools(sets.split(","), service.mcp_settings, tool_prefix)
        server = build_hosted_server(service, tools)
        if address is None:
            serve_stdio(server)
        else:
            serve_http(
                server,
                tools,
                address,
                home=service.home,
                settings=http,
                token=token,
                say=common.note,
            )
