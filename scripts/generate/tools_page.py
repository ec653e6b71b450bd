"""`docs/reference/tools.md`, from the tools that the MCP server lists."""

from collections.abc import Iterator, Mapping
from typing import Any

from generate import output
from generate.field_text import values_of
from generate.fields_page import link_to
from generate.tables import escaped, listed, table
from runward._model import fields
from runward._model.checks import Field
from runward.mcp.settings import McpSettings
from runward.mcp.tools import agent, arguments
from runward.mcp.tools.sets import SETS
from runward.mcp.tools.tool import TaskList, Tool

_INTRODUCTION = """\
# MCP tools

This page has every tool, with all of its arguments. A tool's schema [lists only the common
ones](mcp.md#what-the-schemas-list). [MCP](../mcp.md) is the introduction, and
[MCP in detail](mcp.md) has the rules that all tools share.

`runward mcp` serves the set `core`. `--tools SET,SET` chooses the sets, and `--tools all` serves
every one. The sets after `services` use [names that some hosts already
call](mcp.md#the-other-tool-sets), and act on the same runs and batches.

A tool's table has the arguments that are its own, or that it describes in its own way. The
arguments that it shares with other tools follow, each linked to its [field](fields.md). A result
has the keys that its schema declares, where they have a value. It may have more, such as the rest
of a [status](statuses.md)."""

#: The wordings that many tools share. Their waits differ, so `wait_s` is always in the table.
_SHARED = [
    field
    for shared in (arguments.start_fields(0), arguments.POLL, arguments.PLACE)
    for field in shared.values()
    if field.name != "wait_s"
]


def _linked(field: Field) -> str:
    link = link_to(field)
    return f"[`{field.name}`]({link})" if link else f"`{field.name}`"


def _row(name: str, field: Field | TaskList, tool: Tool) -> list[str]:
    mark = " (required)" if name in tool.required else ""
    if isinstance(field, Field):
        return [_linked(field) + mark, values_of(field), escaped(field.summary)]
    keys = listed(map(_linked, field.accepted.values()))
    return [f"`{name}`{mark}", "a list of objects", f"Each may have {keys}."]


def _is_shared(field: Field, tool: Tool) -> bool:
    is_task_default = tool.name == "batch_start" and field.name in fields.BATCH_DEFAULTS
    return field.name not in tool.required and (field in _SHARED or is_task_default)


def _entry(tool: Tool) -> Iterator[str]:
    yield f"### {tool.name}"
    yield escaped(tool.description) + (" It only reads." if tool.read_only else "")

    shared = {
        name: field
        for name, field in tool.fields.items()
        if isinstance(field, Field) and _is_shared(field, tool)
    }
    rows = [_row(name, field, tool) for name, field in tool.fields.items() if name not in shared]
    if rows:
        yield table(["Argument", "Takes", "Description"], rows)
    if shared:
        yield f"It {'also takes' if rows else 'takes'} {listed(map(_linked, shared.values()))}."

    schema: Mapping[str, Any] = tool.output or {}
    yield f"Its result has {listed(f'`{key}`' for key in schema['properties'])}."


def _index(names: list[str]) -> str:
    return ", ".join(f"[`{name}`](#{name})" for name in names)


def files() -> dict[str, str]:
    sets = {name: make(McpSettings(), "") for name, make in SETS.items()}
    rows = [[f"`{name}`", _index([tool.name for tool in tools])] for name, tools in sets.items()]
    parts = [
        _INTRODUCTION,
        table(["Set", "Tools"], rows),
        f"[`--agent`](mcp.md#what---agent-changes) serves {_index(list(agent.TOOL_NAMES))},"
        " with some other defaults.",
    ]
    for name, tools in sets.items():
        parts.append(f"## The {name} set")
        parts += [part for tool in tools for part in _entry(tool)]

    page = output.markdown("\n\n".join(parts), "python/runward/mcp/tools")
    return {"docs/reference/tools.md": page}
