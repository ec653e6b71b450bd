"""The arguments that tools share, as `runward._model.fields` defines them and as MCP limits them.

A model reads each description in every conversation, so those that recur are cut to a few words.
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
    help = "Default {default}, max 50."
    return _fields.WAIT._replace(name=name, help=help, default=default_s)


def waits(default_s: float) -> dict[str, Field]:
    return described(
        _fields.WAITS | table(wait_field(default_s)),
        until_output="Wait for regex.",
        until_port="Or its port.",
        until_ready="Or ready.",
        until_quiet_s="Or silence.",
    )


def run_reference(name: str) -> Field:
    return renamed(_fields.REFERENCE, name, "Id, name or BATCH_ID/TASK.")


BATCH_ID = renamed(_fields.REFERENCE, "batch_id", "Id or name.")
#: For calls that name work, which is found without either.
PLACE = described(
    table(_fields.WORKSPACE, _fields.TARGET), workspace="Must match.", target="Optional."
)
KEY = table(_fields.KEY._replace(help="Acts once."))
GRACE = _fields.STOP["grace_s"]._replace(
    help="Wait for the end (default {default}, max 50).", maximum=MAX_CALL_S
)
_ORDER = described(_fields.STOP, kill_after_s="TERM to KILL; 0: at once.", signal="Sent first.")
STOP = _ORDER | table(GRACE) | KEY | PLACE
PLACEMENT = described(_fields.PLACEMENT, workspace="Namespace.", target="Default {default}.") | KEY
_PROGRAM = described(
    _fields.PROGRAM,
    argv="No shell.",
    command="Or for bash.",
    env="Variables.",
    env_file="Dotenv.",
    name="As an id.",
    timeout_s="0: none.",
    idle_timeout_s="Of silence.",
    leftovers="Default: kept.",
    linger_s="For leftovers.",
    stop_signal="Default {default}.",
    stop_order="Of signals.",
    merge_output="Into stdout.",
    rows="Of pty.",
    cols="Of pty.",
    max_output_bytes="Per stream.",
    max_memory_mb="Per tree.",
    max_cpu_s="Per tree.",
    max_processes="Per tree.",
    max_file_mb="Per file.",
    cwd="Directory.",
    clear_env="No others.",
    kill_after_s="TERM to KILL.",
    lifetime="owner: as server.",
    owner_pid="Its owner.",
    stdin="To type into.",
    input="Its stdin.",
    no_network="No IP sockets.",
    allow_ports="Local TCP.",
    sandbox="Write only cwd.",
    writable="Paths or @caches.",
    readable="Paths.",
    hidden="Unreadable.",
    pass_env="Names.",
    allow_hosts="Names.",
)
_SESSION = table(_fields.SESSION._replace(help="Shell state."))
_SERVICE = described(
    _fields.SERVICE,
    restart="When it ends.",
    restart_delay_s="Doubles.",
    max_restarts="In a row.",
    port="N or auto: $PORT.",
    ready_output="Regex.",
    ready_http="Path on port.",
    ready_command="Must exit 0.",
    ready_timeout_s="Default {default}.",
    health_http="Repeated.",
    health_command="Repeated.",
    health_interval_s="Default {default}.",
    stop_command="On stop.",
    watch="Restart on edits.",
    watch_ignore="Globs.",
)
_READ = described(
    _fields.READ,
    cursor="The last one, for what is new.",
    view="{default} (default): both ends. page: all, in order. screen: of a pty.",
    grep="Regex: matching lines, with context.",
)
#: For calls that read as a second job, and leave the explaining to those that poll.
_VIEWING = described(
    {name: _READ[name] for name in ("view", "max_bytes")},
    view="As in poll.",
    max_bytes="For output.",
)
POLL = waits(0) | _READ | PLACE
PAGE_CURSOR = _fields.LIST["cursor"]._replace(help="Next page.")
LISTING = (
    described(_fields.LIST, state="Only these.", name="Only this.", limit="At most.")
    # It holds a position on each target, so it can outgrow a word.
    | table(PAGE_CURSOR._replace(kind="text"))
    | described(PLACE, workspace="Which to list.", target="Default: all.")
)
SEND = (
    described(
        _fields.INPUT,
        text="Sent as is; \\n ends a line.",
        keys="Then enter, tab, escape, up, ctrl-c...",
        signal="Then a signal, e.g. SIGINT.",
    )
    | described(waits(0), wait_s="Default: until a pause.")
    | _VIEWING
    | PLACE
)


#: For the sets that take only some run fields. A warning may name one of these as the remedy.
ENDINGS = {
    name: _PROGRAM[name]
    for name in ("leftovers", "linger_s", "stop_signal", "stop_order", "merge_output")
}


#: A start takes these, and its schema has no room for them. The warning about a refusal names the
#: one that would lift it, and so do the instructions of a server that requires the sandbox.
WIDENING = ("readable", "pass_env", "allow_hosts")
#: Nor has it room for these, which serve batches far more often than single runs.
UNLISTED = (*WIDENING, "scratch", "files", "max_stack_mb")


def start_fields(wait_s: float) -> dict[str, Field]:
    return _PROGRAM | _SESSION | _SERVICE | PLACEMENT | waits(wait_s) | _VIEWING
