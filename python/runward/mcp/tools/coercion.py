"""Arguments as hosts and models send them, turned into what the schema asked for.

Only a value with one reading is changed. Any other is passed on, for its field's check to refuse.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping

from runward._model.fields import Field

_NUMBERS = ("number", "integer")
_LISTS = ("argv", "names", "words", "paths", "variables", "hosts", "modules")


def decoded(value: object) -> object:
    """What a string holds as JSON, or else the value itself."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.lower() if value in ("True", "False") else value)
    except (ValueError, RecursionError):
        return value


def _as_text(value: object) -> object:
    return json.dumps(value) if isinstance(value, int | float) else value


def _as_list(field: Field, value: object) -> object:
    items = decoded(value)
    if isinstance(items, list):
        return [_as_text(item) for item in items]
    if items is None or items in ("", {}) or value == 0:
        return items
    # One string for argv may be a program or a whole line.
    return value if field.kind == "argv" else [_as_text(value)]


def coerce(field: Field, value: object) -> object:
    if field.kind in _LISTS:
        return _as_list(field, value)
    if field.kind == "ports":
        ports = _as_list(field, value)
        return list(map(decoded, ports)) if isinstance(ports, list) else ports
    if field.kind in (*_NUMBERS, "port", "values", "pool"):
        return decoded(value)
    if field.kind == "boolean":
        value = decoded(value)
        return bool(value) if value in (0, 1) else value
    if field.kind in ("env", "files"):
        value = decoded(value)
        return {k: _as_text(v) for k, v in value.items()} if isinstance(value, dict) else value
    # A task is named by its index and a menu is answered with a digit, so there 0 is text too.
    # Signal 0 means "do nothing", and must not turn into the default one.
    is_digits = type(value) is int and (
        value != 0 or field.kind in ("name", "label", "data", "signal")
    )
    return str(value) if is_digits else value


def _is_placeholder(field: Field, value: object) -> bool:
    """Whether it is what a model fills an unused field with, and means nothing in this one."""
    if value == 0 and not isinstance(value, bool):
        return field.kind not in _NUMBERS or field.minimum > 0
    return value in ([], {}) or (value == "" and field.kind != "data")


def coerce_all(
    fields: Mapping[str, Field], given: Mapping[str, object], required: Collection[str] = ()
) -> dict[str, object]:
    """Leaves out nulls and placeholders. An unknown name stays, whatever its value."""
    coerced = {}
    for name, value in given.items():
        if name in fields:
            value = coerce(fields[name], value)
            if value is None or (name not in required and _is_placeholder(fields[name], value)):
                continue
        coerced[name] = value
    return coerced
