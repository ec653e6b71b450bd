"""The status of work, now or once something has happened to it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

from runward._base.ops import Op, together
from runward._client.details import detailed
from runward._client.hints import about_buffering, about_gaps, about_port, with_warnings
from runward._client.ports import about_holder
from runward._client.routing import Client, Ref, expect
from runward._model import operations
from runward._model.fields import MODE, WAITING
from runward._model.results import BatchStatus, State, Status, status_from_wire

if TYPE_CHECKING:
    from runward._model import shapes, wire


class Woken(NamedTuple):
    """How a wait ended."""

    status: Status
    woke_on: str
    warnings: tuple[str, ...] = ()


def status_of(client: Client, ref: Ref) -> Op[Status | BatchStatus]:
    return wait_for(client, ref, {"wait_s": 0})


def run_status(client: Client, ref: Ref, *, details: bool) -> Op[Status]:
    status = expect(Status, (yield from status_of(client, ref)))
    return (yield from detailed(client, status, finished_too=True)) if details else status


def wait_for(client: Client, ref: Ref, given: shapes.Waiting) -> Op[Status | BatchStatus]:
    """A `wait_s` of None waits for as long as it takes."""
    request = cast("wire.Polling", WAITING.check(given))
    if not any(name.startswith("until_") for name in request):
        return (yield from _wait(client, ref, request))[0]
    status, woke_on, hints = yield from wait_for_run(client, ref, request)
    return dataclasses.replace(with_warnings(status, hints), woke_on=woke_on)


def wait_for_run(client: Client, ref: Ref, checked: wire.Polling) -> Op[Woken]:
    found, woke_on = yield from _wait(client, ref, checked)
    status = expect(Status, found)
    ran_out = woke_on == "timeout" and bool(checked.get("wait_s"))
    hints: tuple[str, ...] = ()
    if "until_port" in checked and (ran_out or woke_on == "finished"):
        hints += yield from about_holder(client, status, checked["until_port"])
    if not ran_out:
        return Woken(status, woke_on, hints)

    if port := checked.get("until_port") or (checked.get("until_ready") and status.port):
        status = yield from detailed(client, status)
        hints += about_port(status, port)
    if "until_output" in checked:
        hints += about_buffering(status, checked.get("cursor"))
        hints += about_gaps(status)
    return Woken(status, woke_on, hints)


def _wait(client: Client, ref: Ref, checked: wire.Polling) -> Op[tuple[Status | BatchStatus, str]]:
    request: wire.Wait = {"id": ref.id, "wait_s": None, **checked}
    if checked.get("until_ready") and client.imposed.get("sandbox"):
        request["is_sandboxed"] = True
    reply, target = yield from client.ask(ref, operations.WAIT, request)
    return status_from_wire(reply["status"], target), reply["woke_on"]


def has_printed(client: Client, run: Status, pattern: str, cursor: str | None) -> Op[bool]:
    """Whether a wait for the pattern would be met now, even if the run has finished."""
    request: wire.Polling = {"wait_s": 0, "until_output": pattern, "scan_finished": True}
    if cursor is not None:
        request["cursor"] = cursor
    return (yield from _wait(client, Ref.of(run), request))[1] == "output"


def wait_for_progress(
    client: Client, ref: Ref, beyond: int, wait_s: float | None = None
) -> Op[Status | BatchStatus]:
    """Waits for the end, or until more than `beyond` bytes are printed or tasks finished."""
    return (yield from _wait(client, ref, {"wait_s": wait_s, "beyond": beyond}))[0]


def wait_until_gone(
    client: Client, ref: Ref, wait_s: float | None
) -> Op[tuple[Status | BatchStatus, bool]]:
    """Waits until the work and its kept leftovers have ended, and says whether they have."""
    status, woke_on = yield from _wait(client, ref, {"wait_s": wait_s, "with_kept": True})
    return status, woke_on == "finished"


def wait_many(
    client: Client, refs: Sequence[Ref], *, mode: str, wait_s: float | None
) -> Op[list[Status | BatchStatus]]:
    """The statuses in the order given, once "all" or "any" have finished or time is up."""
    any_one = MODE.check(mode) == "any"
    waits = [wait_for(client, ref, {"wait_s": wait_s}) for ref in refs]
    ended = yield from together(waits, lambda status: any_one and status.state is State.FINISHED)
    statuses = []
    for position, ref in enumerate(refs):
        statuses.append(ended.get(position) or (yield from status_of(client, ref)))
    return statuses
