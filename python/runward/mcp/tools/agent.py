"""`runward mcp --agent`: the same tools, worded and trimmed for a model that has no other shell."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, cast

from runward._base.errors import NotFoundError
from runward._base.ops import Op
from runward.mcp.tools import arguments, runs
from runward.mcp.tools.terse import terse
from runward.mcp.tools.tool import Arguments, Call, Handler, Tool
from runward.mcp.unproven import said_once
from runward.mcp.watched import Sightings

#: Codex shows the model only the first line, so that line says when to look for the tools.
INSTRUCTIONS = """\
Use runward's run_start as your shell, above all for servers, long builds, tests and REPLs: each \
command is supervised, outlives this conversation, and ends whole with run_stop.
run_start waits 10 s. If state is still running, the command goes on: run_poll with wait_s gives \
what it prints next. No call waits over 50 s.
Pass the same session to each command to keep cd, variables and an active venv.
For a server, give a name and port, until_port or until_output. Runs get a stack's ports as \
$NAME_PORT. What a command leaves running (cmd &) \
goes on as leftovers_run_id.
A failing command is a result, not an error: check exit_code. outcome appears when it did not \
simply exit. stdout includes stderr. If omitted_bytes appears, run_poll with grep searches it all.
also_ended, on any reply, reports once your other runs that have ended or restarted.
Stop what you no longer need: a stop ends the whole process tree."""

#: Served unless `--tools` says otherwise.
TOOL_NAMES = (
    "run_start", "run_poll", "run_input", "run_wait", "run_stop", "run_restart", "run_list",
    "stack_up", "stack_down",
)  # fmt: skip
_START_WAIT_S = 10.0
_CONDITION_WAIT_S = 30.0

Reply = dict[str, object]


def _given(call: Call, **defaults: object) -> Call:
    return call._replace(arguments=cast(Arguments, defaults | call.arguments))


def _waiting(call: Call) -> Call:
    conditions = call.pick(name for name in call.arguments if name.startswith("until_"))
    return _given(call, wait_s=_CONDITION_WAIT_S) if any(conditions.values()) else call


def _without_cursor(call: Call, reply: Reply) -> Reply:
    """The server remembers it. Only paging, and a caller who uses cursors, have need of one."""
    if not (reply.get("more") or "cursor" in call.arguments):
        reply.pop("cursor", None)
    # That time ran out is news only to one who waited for something else.
    if reply.get("woke_on") == "timeout" and _waiting(call) is call:
        del reply["woke_on"]
    return reply


def _until_ready(call: Call) -> Call:
    """For a service, unless the caller waits for something else, or not at all."""
    is_free = _waiting(call) is call and call.arguments.get("wait_s") != 0
    return _given(call, until_ready=True) if is_free else call


def _start(handler: Handler, call: Call) -> Op[Reply]:
    has_checks = call.pick(("port", "ready_output", "ready_command"))
    return _with_usual_wait(handler, _until_ready(call) if has_checks else call)


def _restart(handler: Handler, call: Call) -> Op[Reply]:
    is_service = False
    # The handler has the better words for a name that is not found.
    with contextlib.suppress(NotFoundError):
        is_service = (yield from runs.find_run(call, "run_id")).ready is not None
    return (yield from _with_usual_wait(handler, _until_ready(call) if is_service else call))


def _with_usual_wait(handler: Handler, call: Call) -> Op[Reply]:
    reply = yield from handler(_given(_waiting(call), wait_s=_START_WAIT_S))
    return _without_cursor(call, reply)


def _answer(handler: Handler, call: Call) -> Op[Reply]:
    return _without_cursor(call, (yield from handler(_waiting(call))))


def _poll(handler: Handler, call: Call) -> Op[Reply]:
    if call.pick(("cursor", "view", "grep")):
        return (yield from _answer(handler, call))

    status = yield from runs.find_run(call, "run_id")
    cursor = call.client.last_read(status.id)
    start = {"view": "tail"} if cursor is None else {"cursor": cursor}
    # By its id, since a name could pass to another run, of which the cursor says nothing.
    found = cast(Arguments, {**call.arguments, **start, "run_id": status.id})
    return _without_cursor(call, (yield from handler(_waiting(call._replace(arguments=found)))))


class _Wording(NamedTuple):
    description: str
    #: The fields that the schema shows, beside the required ones.
    listed: tuple[str, ...]
    #: In place of the tool's own.
    helps: Mapping[str, str] = {}
    wrap: Callable[[Handler, Call], Op[Reply]] | None = None


_UNTIL = ("wait_s", "until_output", "until_port", "until_ready")
_WORDINGS = {
    "run_start": _Wording(
        "Run a command: a build, test, server or REPL. Returns when it ends or the wait does; it"
        " goes on until run_stop. While a named run is unfinished, the same request returns it"
        " (reused) and a different one is a conflict. Once it has ended, the name is free again.",
        tuple(name for name in arguments.LISTED_FOR_ROOMY_START if name != "target"),
        {
            "writable": "More paths a sandbox may write, or @caches.",
            "env": "Added for this run; $X is not expanded.",
            "env_file": "A dotenv file.",
            "session": "Any name. Keeps cd, variables and functions.",
            "merge_output": "False keeps stderr apart.",
            "port": "Its $PORT: a number or auto. Waits until it listens.",
            "wait_s": "Default 10; 30 with until_*.",
            "workspace": "Default: this project's.",
        },
        _start,
    ),
    "run_poll": _Wording(
        "Wait for a run, and get the output that you have not been shown; else its tail. With"
        " view or grep, read all that it printed.",
        (*_UNTIL, "cursor", "view", "grep", "max_bytes"),
        {
            "wait_s": "Default 0; 30 with until_*.",
            "until_output": "Wait for this regex in new output.",
            "cursor": "For the next page.",
            "view": "summary: both ends. page: all, in order. screen: of a pty.",
        },
        _poll,
    ),
    "run_input": _Wording(
        "Type into a run started with stdin pipe or pty, or signal any run. Returns its response.",
        ("text", "keys", "eof", "signal", "wait_s", "until_output"),
        wrap=_answer,
    ),
    "run_wait": _Wording(
        "Wait for several runs to end. Gives statuses and no output.",
        ("mode", "wait_s"),
        {"ids": "Ids or names; an approval's id too."},
    ),
    "run_stop": _Wording(
        "End the whole process tree of a run, or of several: TERM, then KILL. If acknowledged is"
        " false, it is still stopping.",
        ("run_id", "ids", "kill_after_s"),
    ),
    "run_restart": _Wording(
        "Start a run's program again, as after an edit. The id may change. A service returns"
        " when ready.",
        ("wait_s", "until_output"),
        {"wait_s": "Default 10; 30 with until_*."},
        _restart,
    ),
    "run_list": _Wording(
        "Find this project's runs, newest first. unfinished_elsewhere counts live ones in other"
        " workspaces.",
        ("state", "name", "cursor", "workspace", "all_workspaces"),
    ),
}


def for_agent(tool: Tool) -> Tool:
    wording = _WORDINGS.get(tool.name)
    if wording is None:
        return dataclasses.replace(tool, output=None, handler=partial(_tersely, tool.handler))

    fields = {
        name: field._replace(help=wording.helps.get(name, field.help))
        for name, field in tool.fields.items()
    }
    handler = tool.handler if wording.wrap is None else partial(wording.wrap, tool.handler)
    return dataclasses.replace(
        tool,
        description=wording.description,
        fields=fields,
        listed=wording.listed,
        output=None,
        handler=partial(_tersely, handler),
    )


def _tersely(handler: Handler, call: Call) -> Op[Reply]:
    reply = terse((yield from handler(call)))
    return said_once(call.client.wrapper(Sightings).watcher, reply)
