"""The arguments that tools share, as `runward._model.fields` defines them and as MCP limits them.

A model reads each listed description in every conversation, so the common ones are reworded here in
fewer words. A field that no tool lists keeps its own help.
"""

from __future__ import annotations

from collections.abc import Mapping

from runward._model import fields as _fields
from runward._model.fields import Field, table
from runward.mcp.tools.tool import MAX_CALL_S


def described(fields: Mapping[str, Field], **helps: str) -> dict[str, Field]:
    return {**fields, **{name: fields[name]._replace(help=text) for name, text in helps.items()}}


def renamed(field: Field, name: str, help: str | None = None) -> Field:
    return field._replace(name=name, help=help or field.help)


def wait_field(default_s: float, name: str = "wait_s") -> Field:
    help = "Seconds to wait (default {default})."
    return _fields.WAIT._replace(name=name, help=help, default=default_s)


def waits(default_s: float) -> dict[str, Field]:
    return described(
        _fields.WAITS | table(wait_field(default_s)),
        until_output="Wait for this regex.",
        until_port="Wait for this port.",
        until_ready="Wait until it is ready.",
        until_quiet_s="Wait for this much silence.",
    )


def run_reference(name: str) -> Field:
    return renamed(_fields.REFERENCE, name, "Id, name or BATCH/TASK.")


BATCH_ID = renamed(_fields.REFERENCE, "batch_id", "Id or name.")
#: For calls that name work, which is found without either.
PLACE = described(
    table(_fields.WORKSPACE, _fields.TARGET),
    workspace="The workspace that it is in.",
    target="The machine that it is on.",
)
KEY = table(_fields.KEY._replace(help="Makes a repeat safe."))
GRACE = _fields.STOP["grace_s"]._replace(
    help="Seconds to wait for the end (default {default}, max 50).", maximum=MAX_CALL_S
)
_ORDER = described(
    _fields.STOP, kill_after_s="Seconds from TERM to KILL.", signal="The signal to send first."
)
STOP = _ORDER | table(GRACE) | KEY | PLACE
PLACEMENT = (
    described(_fields.PLACEMENT, workspace="A namespace for names.", target="From target_list.")
    | KEY
)
PROGRAM = described(
    _fields.PROGRAM,
    command="A line for bash.",
    argv="Or a program and arguments.",
    cwd="Working directory.",
    env="Variables to add.",
    name="Usable as its id.",
    timeout_s="Stop it after this long.",
    leftovers="For processes left at exit (default keep).",
    stdin="pipe or pty, to type into it.",
    input="Text for its stdin.",
    max_memory_mb="Limit for all its processes.",
    scratch="Run in a new, temporary cwd.",
    files="{path: text} to put in a scratch cwd.",
    sandbox="Write only in cwd, with no network.",
    writable="More paths a sandbox may write.",
    readable="More paths a sandbox may read.",
    pass_env="Variables a sandbox inherits.",
    allow_ports="More local ports a sandbox may reach.",
    max_stack_mb="Stack size, for deep recursion.",
    allow_hosts="Hosts a sandbox may reach.",
)
_SESSION = table(_fields.SESSION._replace(help="Any name. Keeps cd and variables."))
_SERVICE = described(
    _fields.SERVICE,
    restart="When to start it again.",
    port="Its $PORT: a number or auto.",
    watch="Restart when these globs change.",
)
_READ = described(
    _fields.READ,
    cursor="The last one, for only new output.",
    view="Default {default}: head and tail.",
    grep="Only lines that match this regex.",
)
_VIEWING = {name: _READ[name] for name in ("view", "max_bytes")}
POLL = waits(0) | _READ | PLACE
PAGE_CURSOR = _fields.LIST["cursor"]._replace(help="For the next page.")
LISTING = (
    described(_fields.LIST, state="Only in this state.", name="Only with this name.")
    # It holds a position on each target, so it can outgrow a word.
    | table(PAGE_CURSOR._replace(kind="text"))
    | described(PLACE, workspace="The workspace to list.", target="Only on this machine.")
)
SEND = (
    described(
        _fields.INPUT,
        text="Sent as is; \\n ends a line.",
        keys="Sent next: enter, up, ctrl-c...",
        signal="Sent last, e.g. SIGINT.",
    )
    | described(waits(0), wait_s="Default: until output pauses.")
    | _VIEWING
    | PLACE
)


#: For the sets that take only some run fields. A warning may name one of these as the remedy.
ENDINGS = {
    name: PROGRAM[name]
    for name in ("leftovers", "linger_s", "stop_signal", "stop_order", "merge_output")
}


#: What every tool that starts a run lists. All of a run's fields would not fit in one schema.
LISTED_FOR_START = (
    "command", "argv", "cwd", "env", "name", "session", "timeout_s", "stdin", "input", "leftovers",
    "max_memory_mb", "sandbox", "writable", "readable", "pass_env", "allow_hosts", "port",
    "restart", "watch", "wait_s", "until_output", "until_port", "until_ready", "workspace",
    "target", "idempotency_key",
)  # fmt: skip
#: What it lists outside the `core` set, whose thirteen tools must share their room.
LISTED_FOR_ROOMY_START = (
    *LISTED_FOR_START,
    "env_file", "merge_output", "idle_timeout_s", "allow_ports", "scratch", "files",
    "ready_output", "ready_http", "stop_command", "max_bytes",
)  # fmt: skip


def start_fields(wait_s: float) -> dict[str, Field]:
    return PROGRAM | _SESSION | _SERVICE | PLACEMENT | waits(wait_s) | _VIEWING
