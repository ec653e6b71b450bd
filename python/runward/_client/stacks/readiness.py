"""Waiting until each service of a stack is up or has failed, and saying why one has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from runward._base.frozen import replaced
from runward._base.ops import Op, deadline_after, earliest, has_passed, time_until, together
from runward._client.exact import exact_output
from runward._client.output import last_lines
from runward._client.routing import Client, Ref, expect
from runward._client.stacks.definition import StackFile
from runward._client.stacks.up import Submitted, awaits_first_start, has_succeeded
from runward._client.waiting import status_of, wait_for, wait_for_progress
from runward._model.results import BatchStatus, Outcome, RunFailedError, State, Status, with_streams

if TYPE_CHECKING:
    from runward._model import shapes

#: No wait wakes at a restart, and the reason for one should not have to wait for the last.
#: A service that has ceased to be ready gets this long to recover, as from a reload.
_LOOK_FOR_RESTARTS_S = 5.0


class Standing(NamedTuple):
    name: str
    status: Status
    #: It is ready, or it has succeeded and was meant to end.
    is_up: bool
    #: Of one that is not up.
    last_lines: str = ""
    #: False where nobody has looked whether it listens on its port.
    has_own_port: bool = True

    @property
    def has_failed(self) -> bool:
        return not self.is_up and (_is_over(self.status) or _has_lapsed(self.status))

    def describe(self) -> str:
        """What follows its name in a sentence."""
        status = self.status
        if self.is_up and _is_over(status):
            return "has succeeded"
        if self.is_up and not self.has_own_port:
            return f"is running, with PORT={status.port}"
        if self.is_up:
            return f"is ready on port {status.port}" if status.port else "is ready"
        if has_succeeded(status):
            return "exited with code 0 (if it is meant to end, give it once = true)"
        if status.outcome is Outcome.SKIPPED:
            return f"was {status.describe_ending()}"
        if status.awaits_change:
            return f"failed, and waits for a change: {status.error}"
        if _has_lapsed(status):
            return f"is running, and is not ready: {status.error}"
        if status.outcome is Outcome.STOPPED:
            return "was stopped"
        if self.has_failed:
            return f"failed: {status.describe_ending()}"
        if status.attempt > 1:
            return f"is not ready yet, at attempt {status.attempt}"
        return "has not started yet" if status.state is State.QUEUED else "is not ready yet"


def error_about(stack: Submitted, failed: list[Standing], hint: str) -> Op[RunFailedError]:
    for each in failed:
        if each.last_lines:
            hint += "\n  ".join([f"\nThe last lines of {each.name}:", *each.last_lines.split("\n")])
    error = RunFailedError("; ".join(f"{each.name} {each.describe()}" for each in failed), hint)

    first, streams = failed[0], []
    for stream in ("stdout", "stderr"):
        streams.append(
            (yield from exact_output(stack.client, stack.runs[first.name], stream, partial=True))
        )
    error.status = with_streams(first.status, streams)
    return error


class Awaited:
    """One service, and what this caller has found out about it."""

    def __init__(self, client: Client, file: StackFile, name: str, ref: Ref) -> None:
        self._client, self._file, self._name, self._ref = client, file, name, ref
        self._is_once = file.services[name].once
        self._is_watched = bool(file.services[name].fields.get("watch"))
        #: The attempt that was ready when this caller asked.
        self._ready_attempt: int | None = None

    def settle(self, deadline: float | None, settled: Callable[[Standing], None]) -> Op[Status]:
        """Returns when it is up or has failed, or when time is up."""
        status, attempt = None, 1
        while True:
            wait_s = time_until(earliest(deadline, deadline_after(_LOOK_FOR_RESTARTS_S)))
            status = expect(Status, (yield from self._wait(status, wait_s)))
            self._ready_attempt = status.attempt if status.woke_on == "ready" else None

            if _is_over(status) or self._is_up(status) or _has_lapsed(status):
                settled((yield from self._standing(status)))
                return status
            if has_passed(deadline):
                return status
            if status.attempt > attempt:
                attempt = status.attempt
                settled(Standing(self._name, status, False))

    def _wait(self, last: Status | None, wait_s: float | None) -> Op[Status | BatchStatus]:
        if self._is_once and self._is_watched:
            # It never finishes, but runward adds a line to its output when its program has.
            printed = last.stdout_bytes + last.stderr_bytes if last else 0
            return wait_for_progress(self._client, self._ref, printed, wait_s)
        waiting: shapes.Waiting = {"until_ready": None if self._is_once else True, "wait_s": wait_s}
        return wait_for(self._client, self._ref, waiting)

    def is_held_up(self, own: Standing, standings: Sequence[Standing]) -> bool:
        """Whether it cannot start until someone has fixed a service that it depends on."""
        needed = self._file.select(self._file.services[self._name].depends_on)
        broken = (each for each in standings if each.has_failed and _may_recover(each.status))
        return awaits_first_start(own.status) and any(each.name in needed for each in broken)

    def look(self) -> Op[Standing]:
        status = expect(Status, (yield from status_of(self._client, self._ref)))
        return (yield from self._standing(status))

    def _is_up(self, status: Status) -> bool:
        if _is_over(status):
            # A Procfile has no way to say that an entry is meant to end.
            return has_succeeded(status) and (self._is_once or self._file.is_procfile)
        is_ready = status.state is State.RUNNING and status.ready is not False
        return is_ready and status.attempt == self._ready_attempt

    def _standing(self, status: Status) -> Op[Standing]:
        if self._is_up(status):
            return Standing(self._name, status, True, has_own_port=not self._file.is_procfile)

        if status.ready:
            status = replaced(status, {"ready": False})
        return Standing(self._name, status, False, (yield from last_lines(self._client, self._ref)))


def await_all(
    stack: Submitted, wait_s: float | None, settled: Callable[[Standing], None] = lambda _: None
) -> Op[list[Standing]]:
    services = [Awaited(stack.client, stack.file, name, ref) for name, ref in stack.runs.items()]
    return await_each(services, wait_s, settled)


def await_each(
    services: Sequence[Awaited],
    wait_s: float | None,
    settled: Callable[[Standing], None] = lambda _: None,
) -> Op[list[Standing]]:
    """Returns when all are up or have failed at one and the same look, or when time is up.

    `settled` is told of each as that comes about, and of one that is restarted meanwhile.
    """
    deadline, pending = deadline_after(wait_s), list(services)
    while True:
        waits = [service.settle(deadline, settled) for service in pending]
        # Those that depend on one which may recover are not skipped, and would wait for ever.
        yield from together(waits, _may_recover)

        standings = []
        for service in services:
            standings.append((yield from service.look()))
        pending = [
            service
            for service, own in zip(services, standings, strict=True)
            if not (own.is_up or own.has_failed or service.is_held_up(own, standings))
        ]
        if not pending or has_passed(deadline):
            return standings


def _is_over(status: Status) -> bool:
    """Whether its program has ended, and will not start again by itself."""
    return status.state is State.FINISHED or bool(status.awaits_change)


def _may_recover(status: Status) -> bool:
    """Whether it is of no use now, and its run goes on until an edit mends it."""
    return bool(status.awaits_change) or _has_lapsed(status)


def _has_lapsed(status: Status) -> bool:
    """Whether it has been ready, and fails its checks now."""
    return status.state is State.RUNNING and status.error is not None
