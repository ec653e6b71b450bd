"""How a field is put into words, for docstrings and for the reference pages."""

import re

from runward._model.checks import MAX_U32, Field, Kind

_TYPES: dict[Kind, str] = {
    "text": "text",
    "data": "text or bytes",
    "word": "text",
    "name": "a name",
    "label": "text",
    "pattern": "a regex",
    "url_path": "a URL's path",
    "argv": "a list of words",
    "names": "a list of names",
    "words": "a list of words",
    "paths": "a list of paths",
    "variables": "a list of names",
    "hosts": "a list of hosts",
    "modules": "a list of modules",
    "ports": "a list of ports",
    "env": "a mapping of names to text",
    "files": "a mapping of paths to text",
    "values": "a mapping of names to JSON values",
    "pool": "a mapping of names to lists",
    "signal": "a signal",
    "port": "a port or `auto`",
    "boolean": "true or false",
    "number": "a number",
    "integer": "a whole number",
}
#: By the end of a field's name.
_UNITS = {"s": "seconds", "bytes": "bytes", "mb": "MiB"}


def paragraphs(field: Field) -> list[str]:
    """The long help, or else the short one. Each paragraph is one line."""
    text = field.details or field.summary
    return [" ".join(each.split()) for each in re.split(r"\n\s*\n", text)]


def values_of(field: Field) -> str:
    """What the field takes, with its bounds. A bound that is only a machine's is left out."""
    if field.kind == "choice":
        *others, last = (f"`{choice}`" for choice in field.choices)
        return f"{', '.join(others)} or {last}" if others else last

    if field.kind not in ("number", "integer"):
        return _TYPES[field.kind]

    unit = _UNITS.get(field.name.rpartition("_")[2])
    words = f"a number of {unit}" if unit else _TYPES[field.kind]
    if field.maximum < MAX_U32 - 1:
        return f"{words}, from {field.minimum:,.15g} to {field.maximum:,.15g}"
    return f"{words}, at least {field.minimum:,.15g}" if field.minimum else words


def default_of(field: Field) -> str:
    """Empty if the field has no default value."""
    if field.default in (None, "", ()):
        return ""
    return f"`{field.shown_default}`" if isinstance(field.default, str) else field.shown_default
