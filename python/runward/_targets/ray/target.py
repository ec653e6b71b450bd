"""What is asked of the cluster, and what this machine's copy of a batch can answer alone."""

from __future__ import annotations

import contextlib
import math
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runward._base.errors import (
    Error,
    NotFoundError,
    TargetUnreachableError,
    UnsupportedError,
    error_from_json,
)
from runward._base.ops import Op, deadline_after, has_passed
from runward._model import operations
from runward._model.operations import Operation, Reply, Request
from runward._targets.base import Target
from runward._targets.local import sandbox
from runward._targets.ray.copies import Copies
from runward._targets.ray.link import Call, DriverDied, Link, Settings
from runward._targets.ray.messages import Answer
from runward._targets.settings import Section

if TYPE_CHECKING:
    from runward._model import wire

_BATCH_OR_TASK = re.compile(r"(b-[0-9a-f]{12})(?:/|\Z)")
#: A call goes on fetching output for this long, or for what is left of its wait.
_FETCH_S = 2.0
_DRIVERS = 3
#: What no copy can answer.
_FOR_THE_CLUSTER = (operations.RETRY, operations.ADD, operations.TUNE, operations.COMPARE)
_CHANGES = ("tuning", "only")
#: After a failure, finished copies are read for so long with no new try at the cluster.
_OUTAGE_S = 15.0
_TASKS_ACCEPTED_PER_S = 10_000
_USE_SSH = "Nodes start tasks by themselves, many at a time. Leave it out, or use an SSH target."
_LACKED_OPTIONS = {
    "name": "Keep the batch's id, or find it again by repeating the start with an idempotency_key.",
    "pool": "Its values would be of one machine. Use an SSH target for each.",
    **dict.fromkeys(
        ("max_successes", "halt", "retry_delay_s", "start_delay_s", "min_free_mb"), _USE_SSH
    ),
}


class RayTarget(Target):
    kind = "ray"
    keeps_leftovers = False
    numbers_slots = False

    def __init__(self, name: str, section: Section, home: str) -> None:
        self.name = name
        self._settings = Settings.read(name, section)
        self._link = Link(self._settings)
        self._copies = Copies(Path(home, "ray", name))
        self._outage_ends = -math.inf

    def call(
        self, operation: Operation[Request, Reply], scope: wire.Scope, request: Request
    ) -> Op[Reply]:
        _refuse_what_it_cannot_do(operation, request)
        reply: Reply = yield from self._route(operation, scope, request)
        return reply

    def _route(self, operation: Operation[Any, Any], scope: wire.Scope, request: Any) -> Op[Any]:
        if operation is operations.LIMIT:
            return {"max_running": None}
        if operation is operations.LIST:
            return (yield from self._list(scope, request))
        if operation is operations.DESCRIBE or operation.makes_work:
            return (yield from self._ask(operation, scope, request)).reply
        if operation is operations.COMPARE:
            request = {**request, "as_given": True}
        if known := _BATCH_OR_TASK.match(request["id"]):
            return (yield from self._about(known[1], operation, scope, request))
        # It cannot be here, and the core has the words for that.
        return (yield from self._copies.reader.call(operation, scope, request))

    def close(self) -> None:
        self._link.close()

    def _list(self, scope: wire.Scope, request: wire.List) -> Op[wire.ListReply]:
        if not request["batches"]:
            return {"items": [], "cursor": None}
        try:
            reply: wire.ListReply = (yield from self._ask(operations.LIST, scope, request)).reply
        except TargetUnreachableError:
            reply = yield from self._copies.reader.call(operations.LIST, scope, request)
            # Of an unfinished batch, a copy does not tell the present state.
            if {item["state"] for item in reply["items"]} != {"finished"}:
                raise
        return reply

    def _about(
        self, batch_id: str, operation: Operation[Any, Any], scope: wire.Scope, request: Any
    ) -> Op[Any]:
        copy = self._copies.status(scope, request["id"])
        is_finished = copy is not None and copy["state"] == "finished"
        have = self._copies.whole_length(batch_id) if is_finished else 0
        # Anything but a success can be reopened by a retry, from another machine too.
        is_final = have and copy and (copy.get("success") or copy.get("outcome") == "completed")
        # Input to a finished task is refused, which a copy can do as well as the cluster.
        is_for_a_copy = not operation.mutates or operation is operations.SEND
        will_do = is_finished and is_for_a_copy and operation not in _FOR_THE_CLUSTER
        if request.get("spool") and operation is operations.READ_BYTES and _has_dropped(copy):
            # What the cap dropped is kept on the cluster only, until it has been printed.
            is_final = have = 0
        if operation in _FOR_THE_CLUSTER:
            is_plain_retry = operation is operations.RETRY and request.keys().isdisjoint(_CHANGES)
            if is_plain_retry and is_final and copy and "batch_id" in copy:
                return {"status": copy}
            # A key of our own makes it safe to send the request again.
            request = {**request, "key": request.get("key") or os.urandom(16).hex()}
        elif is_final or (will_do and not has_passed(self._outage_ends)):
            return (yield from self._copies.reader.call(operation, scope, request))
        try:
            answer = yield from self._ask(operation, scope, request, have if will_do else 0)
        except TargetUnreachableError:
            if not will_do:
                raise
            answer = Answer()
        if answer.reply:
            return answer.reply
        if answer.copy == "only" and copy:
            self._copies.abandon(scope, batch_id)
            if operation in _FOR_THE_CLUSTER:
                hint = (
                    "Its cluster was restarted, or has pruned it. Start the tasks as a new batch."
                )
                raise NotFoundError(f"{self.name} no longer has {batch_id}", hint)
        return (yield from self._copies.reader.call(operation, scope, request))

    def _ask(
        self, operation: Operation[Request, Any], scope: wire.Scope, request: Request, have: int = 0
    ) -> Op[Answer]:
        """The gateway's answer, once any results that it speaks of have been copied."""
        arguments, takes_s = (operation.name, scope, request, have), request.get(operation.timer, 0)
        doubt = operation.doubt_about(request)
        call = Call("answer", arguments, time.monotonic(), takes_s, doubt=doubt)
        if operation.resend == "never":
            call = call._replace(manner="once", takes_s=None)
        elif operation.mutates:
            takes_s = call.takes_s or len(request.get("tasks", ())) / _TASKS_ACCEPTED_PER_S
            call = call._replace(manner="change", takes_s=takes_s)
        wait_ends = deadline_after(request.get("wait_s", 0))
        try:
            answer: Answer = yield from self._send(call, is_large=operation.is_large)
        except TargetUnreachableError:
            self._outage_ends = time.monotonic() + _OUTAGE_S
            raise
        self._outage_ends = -math.inf
        if manifest := answer.manifest:
            batch_id = manifest.batch_id
            deadline = wait_ends and max(wait_ends, time.monotonic() + _FETCH_S)
            # The call has succeeded whether or not its results can be copied. The next tries again.
            with contextlib.suppress(Error, OSError):
                yield from self._copies.update(
                    manifest,
                    lambda pieces: self._send(Call("fetch", (batch_id, pieces), time.monotonic())),
                    deadline,
                )
        return answer

    def _send(self, call: Call, *, is_large: bool = False) -> Op[Any]:
        problem, was_sent = "the process that connects to it has died", False
        for _ in range(_DRIVERS):
            try:
                response = yield from self._link.call(call, is_large=is_large)
            except DriverDied as death:
                was_sent |= death.was_sent
                if was_sent and call.manner == "once":
                    break
                continue
            if response.error:
                raise error_from_json(response.error)
            if not response.unreachable:
                return response.result
            problem, was_sent = response.unreachable, was_sent or response.was_connected
            break
        raise self._settings.unreachable(problem, call.doubt if was_sent else "")


def _refuse_what_it_cannot_do(operation: Operation[Request, Any], request: Request) -> None:
    if operation is operations.START:
        hint = "Start it as a batch of one task, or use an SSH target."
        raise UnsupportedError("a Ray target runs batches, and no single runs", hint)
    if not operation.on_ray:
        raise UnsupportedError(f"a Ray target has no {operation.name}", "Use an SSH target.")
    if operations.LIMIT.matches(request, operation) and request.get("max_running") is not None:
        hint = "Give each batch a concurrency, which is a total across the nodes."
        raise UnsupportedError("a Ray target has no running limit", hint)
    if any("env_file" in spec for spec in operation.specs(request)):
        hint = "Give its variables as env, or have the command read the file on its node."
        raise UnsupportedError("env_file is not available on Ray", hint)
    for spec in operation.specs(request):
        if names := sorted(name for name in sandbox.FIELDS if spec.get(name)):
            hint = "Ray has no sandbox. Use an SSH target for confined work."
            raise UnsupportedError(f"Ray does not support {', '.join(names)}", hint)
    if operations.START_BATCH.matches(request, operation):
        options: Mapping[str, object] = request["options"]
        for name, instead in _LACKED_OPTIONS.items():
            if options.get(name) not in (None, 0, "soon"):
                raise UnsupportedError(f"{name} is not available on Ray", instead)
    if operation.asks_for_owner(request):
        raise UnsupportedError(
            "lifetime=owner is not available on Ray, where a batch outlives its client",
            "Leave it out, and bound the tasks with timeout_s.",
        )
    if any("owner_pid" in spec for spec in operation.specs(request)):
        raise UnsupportedError(
            "owner_pid is not available on Ray, where a pid would name a process of any node",
            "Leave it out, and bound the tasks with timeout_s.",
        )
    if any(spec.get("leftovers") == "keep" for spec in operation.specs(request)):
        raise UnsupportedError(
            "leftovers=keep is not available on Ray, which has no single runs to keep them as",
            "Leave it out, and a task lasts until its leftovers have gone. Or use an SSH target.",
        )


def _has_dropped(status: wire.Status | None) -> bool:
    if status is None or "batch_id" in status:
        return False
    return bool(status["stdout_dropped_bytes"] or status["stderr_dropped_bytes"])
