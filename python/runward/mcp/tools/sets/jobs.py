"""The `jobs` set. A run that takes input is an interactive process, and any other is a job."""

from __future__ import annotations

from functools import partial

from runward._base.errors import InvalidArgumentError
from runward._base.ops import Op
from runward._client.routing import Ref
from runward._model.fields import RUN, table
from runward._model.results import Status
from runward.mcp.tools import arguments, listing, replies, runs
from runward.mcp.tools.tool import MAX_CALL_S, READS, RUNS_CODE, STOPS, Arguments, Call, Tool

_PROMPT_WAIT_S = 1.0
_ID = table(arguments.run_reference("id"))
_POLLED = replies.polled_schema("id")


def _is_interactive(status: Status) -> bool:
    return status.stdin != "closed"


def _find(call: Call, interactive: bool, other_tool: str) -> Op[Ref]:
    status = yield from runs.find_run(call, "id")
    if _is_interactive(status) != interactive:
        kind = "a background job" if interactive else "an interactive process"
        raise InvalidArgumentError(f"{status.id} is {kind}", f"Use {other_tool}.")
    return Ref.of(status)


def _start(interactive: bool, other_tool: str, wait_s: float, call: Call) -> Op[dict[str, object]]:
    fields = {"stdin": "pty" if interactive else "closed"} | call.pick(RUN)
    if (fields["stdin"] != "closed") != interactive:
        kind = "a background job" if interactive else "an interactive process"
        raise InvalidArgumentError(f"stdin {fields['stdin']} makes {kind}", f"Use {other_tool}.")
    return runs.start(call, fields, wait_s, "id")


def _read(interactive: bool, other_tool: str, call: Call) -> Op[dict[str, object]]:
    ref = yield from _find(call, interactive, other_tool)
    return (yield from runs.poll(call, ref, 0, "id"))


def _send(other_tool: str, call: Call) -> Op[dict[str, object]]:
    return (yield from runs.send(call, (yield from _find(call, True, other_tool)), "id"))


def _stop(interactive: bool, other_tool: str, call: Call) -> Op[dict[str, object]]:
    yield from _find(call, interactive, other_tool)
    return (yield from runs.stop_and_report(call, "id", "id"))


def _list(call: Call) -> Op[dict[str, object]]:
    given: Arguments = {"state": "unfinished", **call.arguments}
    while True:
        page = call._replace(arguments=given)
        reply = yield from listing.list_work(page, ("runs",), "id", keep=_is_interactive)
        # A page can hold nothing but jobs, and an empty one would read as "there are none".
        if reply["runs"] or "cursor" not in reply or not call.time_left_s:
            return {"processes": reply.pop("runs")} | reply
        given["cursor"] = str(reply["cursor"])


def tools(prefix: str) -> list[Tool]:
    """`prefix` is for the errors that name the right tool."""

    def starter(name: str, interactive: bool, wait_s: float, description: str) -> Tool:
        other = "start_background_job" if interactive else "start_interactive_process"
        stdin = "pty (default) or pipe." if interactive else "Only closed."
        return Tool(
            name=name,
            description=description,
            fields=arguments.described(arguments.start_fields(wait_s), stdin=stdin),
            listed=arguments.LISTED_FOR_ROOMY_START,
            output=_POLLED,
            annotations=RUNS_CODE,
            handler=partial(_start, interactive, prefix + other, wait_s),
        )

    def readers_and_stoppers(interactive: bool, noun: str) -> list[Tool]:
        read = ("get_background_job_status", "read_interactive_process_output")
        stop = ("stop_background_job", "stop_interactive_process")
        return [
            Tool(
                name=read[interactive],
                description=(
                    f"Read the status and output of {noun}, and wait if asked. Works after it has"
                    " ended."
                ),
                fields=_ID | arguments.POLL,
                required=("id",),
                output=_POLLED,
                annotations=READS,
                handler=partial(_read, interactive, prefix + read[not interactive]),
            ),
            Tool(
                name=stop[interactive],
                description=(
                    f"End {noun} with all that it started: TERM, then KILL. One that has ended is"
                    " unchanged."
                ),
                fields=_ID | arguments.STOP,
                required=("id",),
                output=replies.stopped_schema("id"),
                annotations=STOPS,
                handler=partial(_stop, interactive, prefix + stop[not interactive]),
            ),
        ]

    return [
        starter(
            "run_shell_command",
            False,
            MAX_CALL_S,
            "Run a command with the user's rights, and return its exit code and output. If it"
            " outlasts the wait, it goes on as a background job.",
        ),
        starter(
            "start_background_job",
            False,
            0,
            "Start a server or a long command with the user's rights, and return its id. It takes"
            " no input, and goes on until it ends or stop_background_job is called.",
        ),
        *readers_and_stoppers(False, "a background job"),
        starter(
            "start_interactive_process",
            True,
            _PROMPT_WAIT_S,
            "Start a REPL, a shell or any program that asks for input, on a terminal and with the"
            " user's rights. It goes on until it ends or stop_interactive_process is called.",
        ),
        *readers_and_stoppers(True, "an interactive process"),
        Tool(
            name="send_interactive_process_input",
            description=(
                "Type into an interactive process or signal it, and return its response. An error"
                " if it has ended."
            ),
            fields=_ID | arguments.SEND,
            required=("id",),
            output=_POLLED,
            annotations=RUNS_CODE,
            handler=partial(
                _send, f"{prefix}get_background_job_status or {prefix}stop_background_job"
            ),
        ),
        Tool(
            name="list_interactive_processes",
            description="Find interactive processes, newest first. Ended ones need a state.",
            fields=arguments.described(arguments.LISTING, state="Default: unfinished."),
            output=listing.schema("processes"),
            annotations=READS,
            handler=_list,
        ),
    ]
