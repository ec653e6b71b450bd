"""What every tool set does with a run. `id_names` are the set's own names for `run_id`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from runward._base.errors import Error, InvalidArgumentError
from runward._base.frozen import replaced
from runward._base.ops import Op
from runward._client.details import detailed
from runward._client.namesakes import stop_as_named
from runward._client.output import poll_output
from runward._client.routing import Ref, expect
from runward._client.runs import launch
from runward._client.sending import send_input
from runward._client.waiting import status_of
from runward._model import requests
from runward._model.fields import DEFAULT_GRACE_S, POLL, SEND, STOP, WAITS
from runward._model.results import BatchStatus, Status, StopResult
from runward.mcp.defaults import Defaults, with_agent_defaults
from runward.mcp.tools.replies import output_reply, stop_reply
from runward.mcp.tools.tool import Call

if TYPE_CHECKING:
    from runward._model import shapes

#: For input that is sent with an `until_` condition and no `wait_s`.
RESPONSE_WAIT_S = 10.0


def once_started(ref: Ref, report: Op[dict[str, object]]) -> Op[dict[str, object]]:
    """An error would otherwise read as "nothing started", and be answered with a second start."""
    try:
        return (yield from report)
    except Error as error:
        raise type(error)(f"{ref.id} was started, but {error.message}", error.hint) from None


def _require_terminal(stdin: object) -> None:
    # The read would refuse too, but only after the start or the input had been carried out.
    if stdin != "pty":
        hint = "Leave out view, or start the program with stdin set to pty."
        raise InvalidArgumentError("only a run on a terminal has a screen", hint)


def start(
    call: Call, fields: dict[str, object], wait_s: float, *id_names: str
) -> Op[dict[str, object]]:
    """Starts a run with `fields`, then polls it as the call's arguments ask."""
    requests.check_poll(POLL.pick(call.arguments))
    if call.arguments.get("view") == "screen":
        _require_terminal(fields.get("stdin"))
    if fields.get("input") == "":
        # It would give the program an empty pipe, which rg would search in place of the files.
        del fields["input"]
    ref = yield from launch(call.client, with_agent_defaults(call.client, fields))
    return (yield from once_started(ref, poll(call, ref, wait_s, *id_names)))


def poll(call: Call, ref: Ref, wait_s: float, *id_names: str) -> Op[dict[str, object]]:
    polling = POLL.pick(call.arguments)
    polling["wait_s"] = call.seconds("wait_s", wait_s)
    output = yield from poll_output(call.client, ref, polling)
    output = replaced(output, {"status": (yield from detailed(call.client, output.status))})
    return (yield from output_reply(call, output, polling, *id_names))


def send(call: Call, ref: Ref, *id_names: str) -> Op[dict[str, object]]:
    sending = SEND.pick(call.arguments)
    if sending.get("text") == "" and "signal" in sending:
        # A signal alone reaches a run that takes no input, and the policy judges it as a stop.
        del sending["text"]
    if sending.get("view") == "screen":
        _require_terminal(expect(Status, (yield from status_of(call.client, ref))).stdin)
    if call.pick(WAITS):
        sending["wait_s"] = call.seconds("wait_s", RESPONSE_WAIT_S)
    # An agent passes no cursors, so it would never see what came before its input.
    is_agent = call.client.wrapper(Defaults).is_agent
    output = yield from send_input(call.client, ref, sending, catch_up=is_agent)
    return (yield from output_reply(call, output, sending, *id_names))


def find_batch(call: Call) -> Op[BatchStatus]:
    return expect(BatchStatus, (yield from status_of(call.client, call.ref("batch_id"))))


def find_run(call: Call, name: str) -> Op[Status]:
    return expect(Status, (yield from status_of(call.client, call.ref(name))))


def stop_run(call: Call, name: str) -> Op[StopResult[Status | BatchStatus]]:
    """Stops what the argument `name` refers to, unless that is a whole batch."""
    status = yield from find_run(call, name)
    # A name stays a name, so that a repeat with the same key is the same request.
    return (yield from stop(call, Ref(call.ref(name).id, status.target)))


def stop_and_report(call: Call, name: str, *id_names: str) -> Op[dict[str, object]]:
    return stop_reply((yield from stop_run(call, name)), *id_names)


def stop(call: Call, ref: Ref) -> Op[StopResult[Status | BatchStatus]]:
    """Stops a run, a task or a batch. A name also stands for its earlier work's leftovers."""
    grace_s = call.seconds("grace_s", DEFAULT_GRACE_S)
    given: shapes.Stop = {**STOP.pick(call.arguments), "grace_s": grace_s}
    return stop_as_named(call.client, ref, ref.id, given)
