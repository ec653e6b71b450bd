"""The `[mcp]` table of the settings."""

from __future__ import annotations

from typing import NamedTuple

from runward._fields import Field, table
from runward._settings import load_settings

#: In an interpreter's arguments, where the code goes. Without it, the code goes last.
CODE = "{code}"
_LANGUAGES = {
    "python3": ["python3", "-c"],
    "bash": ["bash", "--norc", "-c", "--"],
    "node": ["node", f"--eval={CODE}"],
}
_FIELDS = table(Field("default_timeout_s", "number", "The deadline of runs that give none."))


class McpSettings(NamedTuple):
    default_timeout_s: float | None
    languages: dict[str, list[str]]


def load_mcp_settings(home: str) -> McpSettings:
    section = load_settings(home).section("mcp")
    values = section.read(_FIELDS, tables=("languages",))
    added = section.section("languages")
    languages = added.read({name: Field(name, "argv", "") for name in added.values})
    return McpSettings(values.get("default_timeout_s"), _LANGUAGES | languages)
