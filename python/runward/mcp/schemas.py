"""JSON Schemas that every host can take: flat, with no `$ref` and no unions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from runward._fields import Field, Kind
from runward._ops import Json
from runward.mcp.tool import TaskList, Tool

STRING: Json = {"type": "string"}
INTEGER: Json = {"type": "integer"}
NUMBER: Json = {"type": "number"}
BOOLEAN: Json = {"type": "boolean"}


def array_of(items: Json) -> Json:
    return {"type": "array", "items": items}


def object_of(properties: Json, *required: str) -> Json:
    schema = {"type": "object", "properties": properties}
    return schema | {"required": list(required)} if required else schema


def each(schema: Json, names: Iterable[str]) -> Json:
    return dict.fromkeys(names, schema)


_TYPES: dict[Kind, Json] = {
    "argv": array_of(STRING),
    "names": array_of(STRING),
    "words": array_of(STRING),
    "env": {"type": "object", "additionalProperties": STRING},
    "boolean": BOOLEAN,
    "number": NUMBER,
    "integer": INTEGER,
}


def _property(field: Field | TaskList) -> Json:
    if isinstance(field, TaskList):
        schema = array_of(object_of(_properties(field.item_fields)))
    elif field.choices:
        schema = STRING | {"enum": list(field.choices)}
    else:
        schema = _TYPES.get(field.kind, STRING)
    return schema | {"description": field.help}


def _properties(fields: Mapping[str, Field | TaskList]) -> Json:
    return {name: _property(field) for name, field in fields.items()}


def input_schema(tool: Tool) -> Json:
    return object_of(_properties(tool.fields), *tool.required) | {"additionalProperties": False}
