"""JSON Schemas that every host can take: flat, with no `$ref`, no `anyOf` and no null."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from runward._model.checks import Field, Kind
from runward.mcp.tools.tool import TaskList, Tool

STRING: dict[str, object] = {"type": "string"}
INTEGER: dict[str, object] = {"type": "integer"}
NUMBER: dict[str, object] = {"type": "number"}
BOOLEAN: dict[str, object] = {"type": "boolean"}
#: Work is found by its id without these, so a tool that does not list them need not name them.
_RARELY_NEEDED = ("workspace", "target")


def array_of(items: dict[str, object]) -> dict[str, object]:
    return {"type": "array", "items": items}


def object_of(properties: Mapping[str, object], *required: str) -> dict[str, object]:
    schema: dict[str, object] = {"type": "object", "properties": properties}
    return schema | {"required": list(required)} if required else schema


def each(schema: dict[str, object], names: Iterable[str]) -> dict[str, object]:
    return dict.fromkeys(names, schema)


_TYPES: dict[Kind, dict[str, object]] = {
    "argv": array_of(STRING),
    "names": array_of(STRING),
    "words": array_of(STRING),
    "paths": array_of(STRING),
    "variables": array_of(STRING),
    "hosts": array_of(STRING),
    "modules": array_of(STRING),
    "ports": array_of(INTEGER),
    # Gemini CLI checks arguments itself, and must pass both "auto" and 3000.
    "port": {"type": ["string", "integer"]},
    "env": {"type": "object", "additionalProperties": STRING},
    "files": {"type": "object", "additionalProperties": STRING},
    "values": {"type": "object"},
    "pool": {"type": "object", "additionalProperties": array_of(STRING)},
    "boolean": BOOLEAN,
    "number": NUMBER,
    "integer": INTEGER,
}


def _property(field: Field | TaskList) -> dict[str, object]:
    if isinstance(field, TaskList):
        return array_of(object_of(_properties(field.item_fields))) | {"description": field.help}
    if field.kind == "choice":
        schema = STRING | {"enum": list(field.choices)}
    else:
        schema = _TYPES.get(field.kind, STRING)
    return schema | {"description": field.summary}


def _properties(fields: Mapping[str, Field | TaskList]) -> dict[str, object]:
    return {name: _property(field) for name, field in fields.items()}


def _unlisted(tool: Tool) -> list[str]:
    listed = tool.fields if tool.listed is None else {*tool.required, *tool.listed}
    return [name for name in tool.fields if name not in listed]


def input_schema(tool: Tool) -> dict[str, object]:
    """It is left open if the tool takes more, so that a host which checks arguments passes them."""
    unlisted = _unlisted(tool)
    listed = {name: field for name, field in tool.fields.items() if name not in unlisted}
    schema = object_of(_properties(listed), *tool.required)
    return schema if unlisted else schema | {"additionalProperties": False}


def description_of(tool: Tool) -> str:
    """With the names of its unlisted fields. A name takes a sixth of the room of a property."""
    names = [name for name in _unlisted(tool) if name not in (*tool.implied, *_RARELY_NEEDED)]
    return f"{tool.description} Also takes {', '.join(names)}." if names else tool.description
