"""JSON Schemas that every host can take: flat, with no `$ref` and no unions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from runward._model.checks import Field, Kind
from runward.mcp.tools.tool import TaskList, Tool

STRING: dict[str, object] = {"type": "string"}
INTEGER: dict[str, object] = {"type": "integer"}
NUMBER: dict[str, object] = {"type": "number"}
BOOLEAN: dict[str, object] = {"type": "boolean"}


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
    "ports": array_of(INTEGER),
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


def input_schema(tool: Tool) -> dict[str, object]:
    listed = {name: field for name, field in tool.fields.items() if name not in tool.unlisted}
    schema = object_of(_properties(listed), *tool.required)
    return schema if tool.unlisted else schema | {"additionalProperties": False}
