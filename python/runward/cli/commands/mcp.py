"""`runward mcp`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import click

from runward._base.errors import Error, InvalidArgumentError, StorageError
from runward._client.project import find_project
from runward._client.routing import Client
from runward._targets.settings import Section, load_settings
from runward.cli import common, flags, names


class _ServerCommand(click.Command):
    """Tells a host on stdio why the server does not start, since hosts hide standard error."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["has_host"] = not os.isatty(0) and not any(
            word.partition("=")[0] == "--http" for word in args
        )
        with _telling_the_host(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _telling_the_host(ctx):
            return super().invoke(ctx)


@contextlib.contextmanager
def _telling_the_host(ctx: click.Context) -> Iterator[None]:
    try:
        yield
    except (Error, click.UsageError, OSError) as error:
        if not ctx.meta["has_host"]:
            raise

        from runward.mcp.server.refusal import serve_refusal

        refusal: Error
        if isinstance(error, click.UsageError):
            refusal, code = InvalidArgumentError(error.format_message()), error.exit_code
        else:
            refusal, code = error if isinstance(error, Error) else StorageError(str(error)), 1
        # The reason is printed first, since serving lasts for as long as the host does.
        common.print_error(refusal)
        serve_refusal(refusal)
        raise SystemExit(code) from None


@click.command(cls=_ServerCommand)
@click.option(
    "--agent",
    is_flag=True,
    help="For a coding agent: fewer tools, short replies, and the project's own workspace.",
)
@click.option(
    "--tools",
    "sets",
    metavar="SET,SET",
    help="Tool sets to serve: core (the default), services, agent_runs, execute, submit, jobs,"
    " processes, or all.",
)
@click.option(
    "--tool-prefix",
    default="",
    metavar="P",
    help="Put this before every tool's name. A whole name has at most 40 characters.",
)
@click.option(
    "--workspace",
    metavar="NAME|PATH",
    callback=flags.read_workspace,
    help="The workspace of calls that name none.",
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
@click.option(
    "--sandbox",
    is_flag=True,
    help="Confine all work to this project. Anything wider needs your approval.",
)
def mcp(
    agent: bool,
    sandbox: bool,
    sets: str | None,
    tool_prefix: str,
    workspace: str | None,
    allowed: tuple[str, ...],
    address: str | None,
    read_only: bool,
) -> None:
    """Serve the tools to MCP hosts, over standard input and output or HTTP."""
    token = _take_token()

    # `runward --help` should not pay for these imports.
    from runward._guard.guard import Caller, Guard
    from runward._guard.policy import Policy, read_policy
    from runward._guard.source import PolicySource
    from runward.cli.hosts.rules import rules_of_host
    from runward.mcp.defaults import Defaults
    from runward.mcp.http.settings import read_http_settings
    from runward.mcp.server.offer import offer_of
    from runward.mcp.server.opening import answer_opening
    from runward.mcp.settings import load_mcp_settings
    from runward.mcp.tools.sets import select_tools

    stack_workspace = workspace or names.project_workspace()
    if workspace is None:
        workspace = (stack_workspace if agent else None) or "default"
    client = Client(workspace=workspace, allowed_targets=allowed or None)
    with contextlib.closing(client):
        # All of the settings are read now, so that any mistake stops the server.
        defaults = Defaults(load_mcp_settings(client.home), is_agent=agent)
        http = read_http_settings(load_settings(client.home))
        project = _sandbox_root() if sandbox else None
        host_rules = rules_of_host()

        def read(settings: Section) -> Policy:
            policy = read_policy(settings, project)
            policy.bounds.require_kernel(client.registry.local.capabilities())
            return dataclasses.replace(policy, rules=policy.rules + host_rules)

        source = PolicySource(client.home, read, common.note)
        policy = source.current()
        guard = Guard(client.home, source, read_only=read_only)
        for name in (*allowed, *client.registry.names()):
            client.registry.get(name)
        chosen = None if sets is None else sets.split(",")
        tools = select_tools(chosen, defaults.settings, tool_prefix, for_agent=agent)
        for warning in policy.warnings():
            common.note(warning)

        if address is None:
            unread = answer_opening(offer_of(tools, guard, is_agent=agent))
            # The host has its answers, so a later error cannot be served as a refusal.
            click.get_current_context().meta["has_host"] = False
            if unread is None:
                return

        # The SDK takes a second to import, so it comes after the opening.
        from runward.mcp.server.hosting import build_hosted_server
        from runward.mcp.server.stdio import serve_stdio

        build = partial(build_hosted_server, client, defaults, guard, tools)
        if address is None:
            serve_stdio(build(lambda _: Caller(client="stdio"), stack_workspace), unread or b"")
            return

        from runward.mcp.http.gate import caller_of
        from runward.mcp.http.serve import serve_http

        # An emptied or misplaced config.toml is no mistake, and would otherwise go unnoticed.
        common.note(policy.describe())
        server = build(caller_of, stack_workspace)
        serve_http(
            server, tools, address, home=client.home, settings=http, token=token, say=common.note
        )


def _sandbox_root() -> str:
    """A repository of the whole home directory, as for dotfiles, is no project."""
    home = os.path.realpath(os.path.expanduser("~"))
    for root in (find_project().root, os.getcwd()):
        if os.path.commonpath([root, home]) != root:
            return root
    raise click.UsageError(
        f"--sandbox would let runs write anywhere in {root}, which holds your home directory."
        " Have the host start the server in a project."
    )


def _take_token() -> str | None:
    """Out of the environment, which runs inherit, along with any copy under another name."""
    token = os.environ.pop("RUNWARD_TOKEN", None)
    if token:
        for name in [name for name, value in os.environ.items() if token.strip() in value.split()]:
            del os.environ[name]
    return token
