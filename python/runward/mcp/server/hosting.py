"""The server as it is hosted: the tools behind the guard, with elicitation and tasks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from mcp.server import Server

from runward._client.routing import Client
from runward._guard.guard import Caller, Guard, guarded
from runward.mcp.defaults import Defaults
from runward.mcp.names import StackNames
from runward.mcp.server.build import Context, Wrapper, build_server
from runward.mcp.server.elicitation import elicit_approval
from runward.mcp.server.offer import offer_of
from runward.mcp.server.policy_notes import explain_policy
from runward.mcp.server.postscripts import add_postscripts
from runward.mcp.server.tasks import Tasks
from runward.mcp.tools.tool import Tool
from runward.mcp.watched import Sightings, Watcher

_MAX_WATCHERS = 1024


def build_hosted_server(
    client: Client,
    defaults: Defaults,
    guard: Guard,
    tools: Sequence[Tool],
    caller_of: Callable[[Context], Caller],
    stack_workspace: str | None = None,
) -> Server[Any]:
    """`caller_of` is the transport's knowledge of who sent a request.

    Each client hears of crashes in the stack of `stack_workspace`, by default the client's own.
    """
    stop_everything = [tool.served_name for tool in tools if tool.name == "target_stop"]
    watcher_of = lru_cache(_MAX_WATCHERS)(lambda account, host: Watcher(stack_workspace))

    stacks_of = lru_cache(_MAX_WATCHERS)(lambda account, host: set[str]())

    client.run_defaults, client.is_server = defaults.settings.defaults, True

    def client_for(ctx: Context) -> Client:
        tool = (ctx.params or {}).get("name") if ctx.method == "tools/call" else None
        caller = caller_of(ctx)._replace(tool=tool, stops_everything=tool in stop_everything)
        watcher = watcher_of(caller.account, caller.client)

        own = guarded(client, guard, caller)
        names = StackNames(stacks_of(caller.account, caller.client))
        own.wrappers = [names, defaults, Sightings(watcher), *own.wrappers]
        own.last_reads = watcher.last_reads
        return own

    wait = next((tool for tool in tools if tool.name == "run_wait"), None)
    tasks = wait and Tasks(client.home, wait, client_for)
    wait_name = wait.served_name if wait else None
    wrappers: list[Wrapper] = [
        add_postscripts,
        partial(explain_policy, guard, wait_name),
        *([tasks.wrap_call] if tasks else []),
        partial(elicit_approval, guard.approvals),
    ]
    offer = offer_of(tools, guard, is_agent=defaults.is_agent)
    server = build_server(offer, tools, client_for, wrappers)
    if tasks:
        tasks.add_to(server)
    return server
