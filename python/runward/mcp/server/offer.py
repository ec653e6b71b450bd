"""What a host is told before it calls anything: the tools and the instructions.

This module does not import the SDK, so that `opening` can answer while the SDK is not loaded.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from runward._guard.briefing import briefing
from runward._guard.guard import Guard
from runward.mcp.tools import agent
from runward.mcp.tools.schemas import description_of, input_schema
from runward.mcp.tools.tool import Tool

SERVER_NAME = "runward"
TASKS_EXTENSION = "io.modelcontextprotocol/tasks"
#: Without this, Claude Code shows the model a tool only after the model has searched for it.
ALWAYS_LOADED = {"_meta": {"anthropic/alwaysLoad": True}}

#: Codex shows the model only the first line, so that line says when to look for the tools.
_INSTRUCTIONS = """\
Use runward's tools for builds, tests, servers, REPLs and parallel batches: the work is \
supervised, outlives this conversation, and can be stopped with all its child processes.
Start a command and let the same call wait for its end, a line of output or a port; \
no call waits over 50 s, so wait again for longer work and never loop on short polls.
Output comes as its head and tail. Pass the last cursor for only what is new, or grep for the rest.
A command that fails is a result, not an error: check outcome and exit_code.
Lost an id? List the runs. Stop what you no longer need: a stop ends the whole process tree."""


class Offer(NamedTuple):
    #: The entries of `tools/list`, as they are sent.
    tools: list[dict[str, Any]]
    #: They are written for each client, since the policy may have changed.
    write_instructions: Callable[[], str]
    has_tasks: bool = False


def offer_of(tools: Sequence[Tool], guard: Guard, *, is_agent: bool) -> Offer:
    wait_name = next((tool.served_name for tool in tools if tool.name == "run_wait"), None)
    usage = _INSTRUCTIONS
    start = next((tool for tool in tools if tool.name == "run_start"), None)
    if is_agent and start is not None:
        usage = re.sub(r"\b(?=run_(start|poll|stop)\b)", start.prefix, agent.INSTRUCTIONS)

    def write_instructions() -> str:
        rules = "" if guard.read_only else briefing(guard.current_policy(), wait_name)
        return f"{usage}\n{rules}".rstrip()

    entries = [entry_of(tool) for tool in tools if tool.read_only or not guard.read_only]
    return Offer(entries, write_instructions, has_tasks=wait_name is not None)


def entry_of(tool: Tool) -> dict[str, Any]:
    hints = tool.annotations
    annotations = {"readOnlyHint": hints.read_only, "openWorldHint": hints.open_world}
    # The other two hints have no meaning for a tool that only reads.
    if not hints.read_only:
        annotations |= {"destructiveHint": hints.destructive, "idempotentHint": hints.idempotent}

    entry: dict[str, Any] = {
        "name": tool.served_name,
        "description": description_of(tool),
        "inputSchema": input_schema(tool),
        "annotations": annotations,
    }
    if tool.output is not None:
        entry["outputSchema"] = tool.output
    # The tools for everyday commands are worth their room in every request.
    if tool.name in agent.TOOL_NAMES:
        entry |= ALWAYS_LOADED
    return entry
