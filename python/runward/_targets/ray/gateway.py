"""The actor on the head that clients talk to. It answers from the store whatever it can.

It accepts batches, sees that each unfinished one has its coordinator, and passes a call about a
running task on to that task's node.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import math
import time
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, NamedTuple

from runward import _native
from runward._base.async_driver import run_async
from runward._base.errors import (
    Error,
    InvalidArgumentError,
    StorageError,
    TargetUnreachableError,
    UnsupportedError,
)
from runward._base.ops import deadline_after, has_passed
from runward._model.fields import ENFORCED
from runward._model.operations import (
    ADD,
    DESCRIBE,
    LIST,
    OPERATIONS,
    RETRY,
    START_BATCH,
    STOP,
    TASKS,
    TUNE,
    WAIT,
    Operation,
)
from runward._targets.local.steps import drive
from runward._targets.local.target import LocalTarget
from runward._targets.ray import actors
from runward._targets.ray.coordinator import HEAD_STORE, remote_coordinator
from runward._targets.ray.messages import JOURNAL, Answer, Manifest
from runward._targets.ray.node import OWNER, remote_node

if TYPE_CHECKING:
    from runward._model import wire

_SANDBOX = ("sandbox", "sandbox_signals", "sandbox_unix_sockets", "allow_ports")
_LACKING = ("runs", "lifetime_owner", "max_running", "slots", "watch", *_SANDBOX)
#: What a node's status of a task says only of the chunk.
_OF_THE_BATCH = (
    "run_id",
    "name",
    "index",
    "attempt",
    "workspace",
    "account",
    "created_us",
    "priority",
)
#: What a node or a coordinator is given for an answer that takes no waiting.
_PROMPT_S = 5.0
_AGAIN_S = 0.1
_REVIVALS = 300


def remote_gateway() -> actors.Remote:
    return actors.Remote(Gateway, "gateway", None)


async def _within(deadline: float | None, work: Coroutine[Any, Any, Any]) -> Any:
    """The result, or None if time ran out."""
    with contextlib.suppress(TimeoutError):
        return await asyncio.wait_for(work, deadline and deadline - time.monotonic())
    return None


def _at_least_prompt(deadline: float | None) -> float | None:
    return deadline and max(deadline, time.monotonic() + _PROMPT_S)


def _extras(request: wire.Round) -> str:
    """What goes from the request that begins a round into that of each chunk."""
    return json.dumps({name: request.get(name) for name in ("spool", "env_defaults")})


class Round(NamedTuple):
    """The way to an unfinished round's coordinator, which is made again if it has gone."""

    gateway: Gateway
    batch_id: str
    number: int
    coordinator: actors.Remote

    async def call(self, method: str, *arguments: object) -> Any:
        """None if the round is over."""
        for failures in itertools.count():
            try:
                return await self.coordinator.call(
                    "about", self.batch_id, self.number, method, *arguments
                )
            except actors.Gone as gone:
                if self.gateway.unfinished_round(self.batch_id) != self.number:
                    break
                if failures == _REVIVALS:
                    message = f"the coordinator of {self.batch_id} does not start ({gone})"
                    raise TargetUnreachableError(message, "See Ray's logs on the head.") from None
                await asyncio.sleep(_AGAIN_S)
        return None


class Gateway(actors.Actor):
    def __init__(self) -> None:
        super().__init__()
        self._home = actors.state_directory(HEAD_STORE)
        self._local, self._store = LocalTarget(self._home), _native.Store(self._home)
        self._opening = asyncio.Lock()
        self._rounds: dict[tuple[str, int], Round] = {}
        self._nodes: dict[str, actors.Remote] = {}

    async def answer(
        self, name: str, scope: wire.Scope, request: Any, have: int, age_s: float
    ) -> Answer:
        """`have` is the length of the journal of which the client has a whole, finished copy.
        `age_s` is how long ago the call was made.
        """
        operation = OPERATIONS[name]
        if request.get("wait_s"):
            request["wait_s"] = max(request["wait_s"] - age_s, 0)
        if operation is DESCRIBE:
            return Answer(await self._describe())
        if operation is LIST:
            return Answer(await self._ask_store(operation, scope, request))
        if operation is START_BATCH:
            request = {"id": await asyncio.shield(self.spawn(self._accept(scope, request)))}

        batch_id = request["id"].partition("/")[0]
        length = self._store.size(batch_id, JOURNAL)
        if length in (0, have):
            return Answer(copy="current" if length else "only")
        if operation is RETRY:
            await asyncio.shield(self.spawn(self._reopen(scope, request)))
            request = {"id": batch_id}

        status = self._local.status_now(scope, request["id"])
        reply = await self._reply(operation, status, await self._round(batch_id), scope, request)
        is_over = reply.get("status", status)["state"] == "finished"
        if is_over or operation in (START_BATCH, RETRY, TASKS, ADD):
            return Answer(reply, Manifest(batch_id, *self._store.manifest(batch_id)))
        return Answer(reply)

    async def fetch(self, batch_id: str, pieces: list[tuple[str, int, int]]) -> list[bytes]:
        """Parts of the files that a manifest has named."""
        return [self._store.read(batch_id, *piece) for piece in pieces]

    async def _reply(
        self,
        operation: Operation[Any, Any],
        status: wire.Status,
        round: Round | None,
        scope: wire.Scope,
        request: Any,
    ) -> Any:
        if operation in (START_BATCH, RETRY):
            return {"status": status}
        if operation in (ADD, TUNE):
            return await asyncio.shield(self.spawn(self._amend(round, status, scope, request)))
        if round and operation is not TASKS and status["state"] != "finished":
            if operation is STOP:
                return await self._stop(round, status, scope, request)
            if "run_id" in status:
                return await self._follow_task(round, operation, scope, request)
            if operation is WAIT:
                return await self._await_batch(round, scope, request)
        return await self._ask_store(operation, scope, request)

    async def _ask_store(
        self, operation: Operation[Any, Any], scope: wire.Scope, request: Any
    ) -> Any:
        """It never waits, since nothing here would wake it."""
        at_once = {"wait_s": 0} if operation is WAIT else {}
        return await run_async(self._local.call(operation, scope, request | at_once))

    def unfinished_round(self, batch_id: str) -> int | None:
        status = self._local.status_now(OWNER, batch_id)
        return None if "run_id" in status or status["state"] == "finished" else status["round"]

    async def _round(self, batch_id: str) -> Round | None:
        if (number := self.unfinished_round(batch_id)) is None:
            return None
        if (round := self._rounds.get((batch_id, number))) is None:
            names = {each[:2]: each[2] for each in self._store.appointments()}
            if (name := names.get((batch_id, number))) is None:
                if self.unfinished_round(batch_id) == number:
                    message = f"files of {batch_id} have been removed from the head's {self._home}"
                    raise StorageError(message, "Keep whatever cleans that disk away from them.")
                return None
            round = Round(self, batch_id, number, remote_coordinator(name))
            self._rounds[batch_id, number] = round
            self.spawn(self._tend(round))
        # From here on it is Ray's to start and restart, even if we die. If this fails, so be it:
        # the next call makes it.
        with contextlib.suppress(actors.Gone):
            await round.coordinator.summon()
        return round

    async def _tend(self, round: Round) -> None:
        try:
            with contextlib.suppress(Error):
                await round.call("until_progress", math.inf)
        finally:
            del self._rounds[round.batch_id, round.number]

    async def _describe(self) -> wire.Description:
        described: wire.Description = await self._ask_store(DESCRIBE, OWNER, {})
        described["capabilities"] |= dict.fromkeys(_LACKING, False)
        return described

    async def _require_enforcement(self, specs: list[wire.Spec]) -> None:
        capabilities = (await self._describe())["capabilities"]
        for name in (name for name in ENFORCED if not capabilities[name]):
            if any(spec.get(name, False) is not False for spec in specs):
                hint = "Leave it out, or use a target whose capabilities include it."
                raise UnsupportedError(f"{name} cannot be enforced on this cluster", hint)

    async def _accept(self, scope: wire.Scope, request: wire.StartBatch) -> str:
        """Stores a new batch, unless its id or its key is known. Returns the id."""
        await self._require_enforcement(list(START_BATCH.specs(request)))
        cpus = int(sum((await actors.cpus_by_node()).values()))
        if not request["options"].get("concurrency", cpus):
            hint = "Give a concurrency, and the batch waits for a node with CPUs to join."
            raise InvalidArgumentError("the cluster has no CPUs at present", hint)

        def start() -> str:
            plan = {name: request.get(name) for name in ("id", "key", "options", "tasks")}
            text = json.dumps(plan, separators=(",", ":"))
            return self._store.start(json.dumps(scope), text, cpus, _extras(request))

        batch_id = await self._alone(start)
        if self._store.take_turn_to_prune():
            self.spawn(self._prune())
        return batch_id

    async def _reopen(self, scope: wire.Scope, request: wire.Retry) -> None:
        self._local.status_now(scope, request["id"])
        batch_id, _, task = request["id"].partition("/")
        order = json.dumps({**request, "id": batch_id} | ({"only": [task]} if task else {}))
        await self._alone(lambda: self._store.retry(order, _extras(request)))

    async def _amend(
        self, round: Round | None, status: wire.Status, scope: wire.Scope, request: Any
    ) -> Any:
        await self._require_enforcement(request.get("tasks", ()))
        text = await asyncio.to_thread(json.dumps, request, separators=(",", ":"))
        first = round and await round.call("amend", text, status.get("index"))
        if round is None or first is None:
            # The round is over, and the core has the words for that.
            return json.loads(
                await run_async(drive(self._local.core.amend(json.dumps(scope), text)))
            )
        return {"status": self._local.status_now(scope, round.batch_id), "first": first}

    async def _prune(self) -> None:
        with contextlib.suppress(Error):
            await self._alone(lambda: self._local.core.prune("{}"))

    async def _alone(self, change: Callable[[], str]) -> str:
        """Two openings could name one coordinator, and a retry could race with pruning."""
        async with self._opening:
            return await asyncio.to_thread(change)

    async def _await_batch(
        self, round: Round, scope: wire.Scope, request: wire.Wait
    ) -> wire.WaitReply:
        deadline = deadline_after(request["wait_s"])
        while True:
            reply: wire.WaitReply = await self._ask_store(WAIT, scope, request)
            if reply["woke_on"] != "timeout" or has_passed(deadline):
                return reply
            round = await self._round(request["id"]) or round
            await _within(deadline, round.call("until_progress", request.get("beyond", math.inf)))

    async def _stop(
        self, round: Round, status: wire.Status, scope: wire.Scope, request: wire.Stop
    ) -> wire.StopReply:
        if not self._local.core.claim_stop(json.dumps(scope), json.dumps(request)):
            return {"status": status, "acknowledged": True, "was_running": False}
        deadline = deadline_after(request["grace_s"])
        task = (status["index"], status["attempt"]) if "run_id" in status else None
        # The stop goes on when the caller has stopped waiting.
        how = request.get("kill_after_s"), request.get("signal")
        delivery = self.spawn(round.call("stop", task, *how))
        await asyncio.wait([delivery], timeout=max(request["grace_s"], _PROMPT_S))
        if delivery.done():
            delivery.result()

        while True:
            now = self._local.status_now(scope, request["id"])
            is_over = now["state"] == "finished" or now.get("round") != status.get("round")
            if is_over or has_passed(deadline):
                return {"status": now, "acknowledged": is_over, "was_running": True}
            if "run_id" in now:
                moved = round.call("until_moved", now["index"], now["attempt"], True)
            else:
                moved = round.call("until_progress", math.inf)
            await _within(deadline, moved)

    async def _follow_task(
        self, round: Round, operation: Operation[Any, Any], scope: wire.Scope, request: Any
    ) -> Any:
        """Answers from the node while the task runs there, and from the store before and after."""
        deadline = deadline_after(request["wait_s"] if operation is WAIT else 0)
        is_overdue = False
        while True:
            status = self._local.status_now(scope, request["id"])
            if "batch_id" in status or status["state"] == "finished":
                break
            has_started = "pid" in status
            if is_overdue and operation is not WAIT:
                message = f"the node that runs {status['run_id']} does not answer"
                raise TargetUnreachableError(message, "If it has died, the task will read lost.")
            if is_overdue or (not has_started and has_passed(deadline)):
                break

            patience = deadline
            if has_started:
                # Input is not hurried: the node gives up by itself on a program that reads none.
                patience = None if operation.mutates else deadline and deadline + _PROMPT_S
                asking = self._ask_node(round, status, operation, request, deadline)
                if reply := await _within(patience, asking):
                    return reply
                # It may have ended there a moment ago, and be on its way to the store.
                patience = patience if has_passed(patience) else _at_least_prompt(deadline)
            round = await self._round(round.batch_id) or round
            moved = round.call("until_moved", status["index"], status["attempt"], has_started)
            await _within(patience, moved)
            is_overdue = has_started and has_passed(patience)
        return await self._ask_store(operation, scope, request)

    async def _ask_node(
        self,
        round: Round,
        status: wire.RunStatus,
        operation: Operation[Any, Any],
        request: Any,
        deadline: float | None,
    ) -> Any:
        """The node's reply in the batch's own terms. None if the task is no longer live there."""
        run_id, attempt = status["run_id"], status["attempt"]
        if (where := await round.call("locate", status["index"], attempt)) is None:
            return None
        node_id, local_id = where
        if node_id not in self._nodes:
            self._nodes[node_id] = remote_node(node_id)
        node = self._nodes[node_id]

        request = {**request, "id": local_id}
        if operation is WAIT and deadline:
            request["wait_s"] = max(deadline - time.monotonic(), 0)
        if cursor := request.get("cursor"):
            # To its node, every attempt is the first.
            positions = _native.Cursor.parse(cursor).positions_in(run_id, attempt)
            request["cursor"] = str(_native.Cursor(None, 1, positions))
        try:
            # An actor that we knew may have left since, and input cannot be sent twice.
            with contextlib.suppress(actors.Gone):
                await node.call("ping")
            reply = await node.call("ask", operation.name, request)
        except actors.Gone:
            if operation.resend == "never":
                raise
            return None
        except Error as error:
            raise type(error)(error.message.replace(local_id, run_id), error.hint) from None

        if reply is None or reply.get("status", status)["state"] == "finished":
            return None
        if "status" in reply:
            reply["status"] |= {name: status.get(name) for name in _OF_THE_BATCH if name in status}
        if "cursor" in reply:
            positions = _native.Cursor.parse(reply["cursor"]).positions
            reply["cursor"] = str(_native.Cursor(run_id, attempt, positions))
        if "id" in reply:
            reply["id"] = run_id
        return reply
