"""The arguments that tools share, as `runward._fields` defines them and as MCP limits them.

A model reads each description in every conversation, so those that recur are cut to a few words.
"""

from __future__ import annotations

from collections.abc import Mapping

from runward import _fields
from runward._fields import Field, table
from runward.mcp.tool import LONGEST_CALL_S


def described(fields: Mapping[str, Field], **helps: str) -> dict[str, Field]:
    return {**fields, **{name: fields[name]._replace(help=text) for name, text in helps.items()}}


def renamed(field: Field, name: str, help: str | None = None) -> Field:
    return field._replace(name=name, help=help or field.help)


def wait_field(default_s: float, name: str = "wait_s") -> Field:
    return renamed(_fields.WAITS["wait_s"], name, f"Longest wait (default {default_s:g}, max 50).")


def waits(default_s: float) -> dict[str, Field]:
    return described(
        _fields.WAITS | table(wait_field(default_s)),
        until_output="Regex that ends wait_s early.",
        until_port="Or it listens on this port.",
        until_quiet_s="Or it is silent this long.",
    )


def run_reference(name: str) -> Field:
    return renamed(_fields.REFERENCE, name, "Id, name or BATCH_ID/TASK.")


BATCH_ID = renamed(_fields.REFERENCE, "batch_id", "Its id.")
#: For calls that name work, which is found without either.
PLACE = described(
    table(_fields.WORKSPACE, _fields.TARGET), workspace="Must match.", target="Rarely needed."
)
KEY = table(_fields.KEY._replace(help="A repeat acts once."))
GRACE = _fields.STOP["grace_s"]._replace(
    help=f"Wait for the end (default {_fields.DEFAULT_GRACE_S:g}, max 50).", maximum=LONGEST_CALL_S
)
STOP = _fields.STOP | table(GRACE) | KEY | PLACE
_READ = described(
    _fields.READ,
    view="summary (default): head, tail. page: all, in order. screen: of a pty.",
    grep="Regex: only matching lines, with context.",
)
#: For calls that read as a second job, and leave the explaining to those that poll.
_VIEWING = described(
    {name: _READ[name] for name in ("view", "max_bytes")},
    view="Default summary.",
    max_bytes="Output budget.",
)
POLL = waits(0) | _READ | PLACE
PAGE_CURSOR = _fields.CURSOR._replace(help="For the next page.")
LISTING = (
    _fields.LIST
    # It holds a position on each target, so it can outgrow a word.
    | table(PAGE_CURSOR._replace(kind="text"))
    | described(PLACE, workspace="Which to list.", target="Default: all.")
)
SEND = (
    _fields.INPUT
    | described(waits(0), wait_s="Longest wait (default: until a pause).")
    | _VIEWING
    | PLACE
)


#: For the sets that take only some run fields. A warning may name one of these as the remedy.
ENDINGS = {
    name: _fields.PROGRAM[name]
    for name in ("leftovers", "linger_s", "stop_signal", "stop_order", "merge_output")
}


def start_fields(wait_s: float) -> dict[str, Field]:
    return _fields.RUN | waits(wait_s) | _VIEWING
