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
from collections.abc import Coroutine
from typing import Any

from runward._async_driver import run_async
from runward._errors import (
    ConflictError,
    Error,
    InvalidArgumentError,
    StorageError,
    TargetUnreachableError,
    UnsupportedError,
)
from runward._ops import Json, deadline_after, has_passed
from runward.targets.local import LocalTarget
from runward.targets.ray import actors, plan, store
from runward.targets.ray.coordinator import HEAD_STORE, remote_coordinator
from runward.targets.ray.node import remote_node

_LACKING = ("runs", "lifetime_owner", "max_running")
_ENFORCED = ("max_memory_mb", "max_cpu_s", "no_network")
#: What a node or a coordinator is given for an answer that takes no waiting.
_PROMPT_S = 5.0
_AGAIN_S = 0.1
_REVIVALS = 300


def remote_desk() -> actors.Remote:
    return actors.Remote(Desk, "desk", None)


async def _within(deadline: float | None, work: Coroutine[Any, Any, Any]) -> Any:
    """The result, or None if time ran out."""
    with contextlib.suppress(TimeoutError):
        return await asyncio.wait_for(work, deadline and deadline - time.monotonic())
    return None


def _at_least_prompt(deadline: float | None) -> float | None:
    return deadline and max(deadline, time.monotonic() + _PROMPT_S)


class Round:
    """The way to an unfinished round's coordinator, which is made again if it has gone."""

    def __init__(self, desk: Desk, batch_id: str, number: int, coordinator: str) -> None:
        self._desk, self._batch_id, self._number = desk, batch_id, number
        self.coordinator = remote_coordinator(coordinator)

    async def call(self, method: str, *arguments: object) -> Any:
        """None if the round is over."""
        for failures in itertools.count():
            try:
                return await self.coordinator.call(
                    "about", self._batch_id, self._number, method, *arguments
                )
            except actors.Gone as gone:
                if self._desk.unfinished_round(self._batch_id) != self._number:
                    break
                if failures == _REVIVALS:
                    message = f"the coordinator of {self._batch_id} does not start ({gone})"
                    raise TargetUnreachableError(message, "See Ray's logs on the head.") from None
                await asyncio.sleep(_AGAIN_S)
        return None


class Desk(actors.Actor):
    def __init__(self) -> None:
        super().__init__()
        self._home = actors.state_directory(HEAD_STORE)
        self._local = LocalTarget(str(self._home))
        self._opening = asyncio.Lock()
        self._rounds: dict[tuple[str, int], Round] = {}
        self._nodes: dict[str, actors.Remote] = {}

    async def answer(
        self, operation: str, scope: Json, request: Json, have: int, age_s: float
    ) -> Json:
        """`have` is the length of the journal of which the client has a whole, finished copy.
        `age_s` is how long ago the call was made.

        The answer has `reply`, and `manifest` if there are results to copy. Or it has `copy`,
        which is "current" or "only", and the client answers itself.
        """
        if request.get("wait_s"):
            request["wait_s"] = max(request["wait_s"] - age_s, 0)
        if operation == "describe":
            return {"reply": await self._describe()}
        if operation == "list":
            return {"reply": await self._ask_store(operation, scope, request)}
        if operation == "start_batch":
            request = {"id": await asyncio.shield(self.spawn(self._accept(scope, request)))}
        directory = store.BatchDirectory(self._home, request["id"].partition("/")[0])
        length = store.size_of(directory.journal)
        if not length:
            return {"copy": "only"}
        if length == have:
            return {"copy": "current"}
        if operation == "retry":
            await asyncio.shield(self.spawn(self._reopen(scope, request)))
        status = self._status(scope, request["id"])
        round = await self._round(directory.id)
        if operation in ("start_batch", "retry"):
            reply = {"status": status}
        elif round is None or operation == "tasks" or status["state"] == "finished":
            reply = await self._ask_store(operation, scope, request)
        elif operation == "stop":
            reply = await self._stop(round, status, scope, request)
        elif "run_id" in status:
            reply = await self._follow_task(round, operation, scope, request)
        elif operation == "wait":
            reply = await self._await_batch(round, scope, request)
        else:
            reply = await self._ask_store(operation, scope, request)
        is_over = reply.get("status", status)["state"] == "finished"
        if is_over or operation in ("start_batch", "retry", "tasks"):
            return {"reply": reply, "batch_id": directory.id, "manifest": directory.manifest()}
        return {"reply": reply}

    async def fetch(self, batch_id: str, pieces: list[tuple[str, int, int]]) -> list[bytes]:
        """Parts of the files that a manifest has named."""
        path = store.BatchDirectory(self._home, batch_id).path
        with store.storing("the batch"):
            return [store.read_range(path / name, offset, size) for name, offset, size in pieces]

    async def _ask_store(self, operation: str, scope: Json, request: Json) -> Json:
        """It never waits, since nothing here would wake it."""
        at_once = {"wait_s": 0} if operation == "wait" else {}
        return await run_async(self._local.call_decoded(operation, scope, request | at_once))

    def _status(self, scope: Json, work_id: str) -> Json:
        status: Json = json.loads(self._local.client.status(json.dumps(scope), work_id))
        return status

    def unfinished_round(self, batch_id: str) -> int | None:
        status = self._status({"workspace": "default"}, batch_id)
        return None if status["state"] == "finished" else status["round"]

    async def _round(self, batch_id: str) -> Round | None:
        if (number := self.unfinished_round(batch_id)) is None:
            return None
        if (round := self._rounds.get((batch_id, number))) is None:
            name = store.BatchDirectory(self._home, batch_id).coordinator(number)
            if name is None:
                if self.unfinished_round(batch_id) == number:
                    message = f"files of {batch_id} have been removed from the head's {self._home}"
                    raise StorageError(message, "Keep whatever cleans that disk away from them.")
                return None
            round = self._rounds[batch_id, number] = Round(self, batch_id, number, name)
            self.spawn(self._tend(round, (batch_id, number)))
        # From here on it is Ray's to start and restart, even if we die. If this fails, so be it:
        # the next call makes it.
        with contextlib.suppress(actors.Gone):
            await round.coordinator.summon()
        return round

    async def _tend(self, round: Round, key: tuple[str, int]) -> None:
        try:
            with contextlib.suppress(Error):
                await round.call("until_progress", math.inf)
        finally:
            del self._rounds[key]

    async def _describe(self) -> Json:
        described = await self._ask_store("describe", {}, {})
        described["capabilities"] |= dict.fromkeys(_LACKING, False)
        return described

    async def _accept(self, scope: Json, request: Json) -> str:
        """Stores a new batch, unless its id or its key is known. Returns the id."""
        options, tasks = request["options"], request["tasks"]
        capabilities = (await self._describe())["capabilities"]
        for name in (name for name in _ENFORCED if not capabilities[name]):
            if any(spec.get(name) for spec in (options["defaults"], *tasks)):
                hint = "Leave it out, or use a target whose capabilities include it."
                raise UnsupportedError(f"{name} cannot be enforced on this cluster", hint)
        cpus = int(sum((await actors.cpus_by_node()).values()))
        if not (concurrency := options.get("concurrency", cpus)):
            hint = "Give a concurrency, and the batch waits for a node with CPUs to join."
            raise InvalidArgumentError("the cluster has no CPUs at present", hint)
        place = {"workspace": scope["workspace"], "account": scope["account"]}

        def accept() -> str:
            directory = store.BatchDirectory(self._home, request["id"])
            if directory.journal.exists():
                return directory.id
            plan.check(tasks)
            fingerprint = ""
            if key := request.get("key"):
                fingerprint = store.fingerprint([_without_defaults(options), tasks])
                claim = store.Claim(self._home, place, "start", key, fingerprint)
                if claim.holder:
                    return str(claim.holder["id"])
                claim.grant(directory.id, 1)
            header = {"place": place, "concurrency": concurrency, "request": fingerprint}
            plan.save(directory, {**header, "options": options}, tasks)
            directory.open_round(1, request, self._free_coordinator())
            if store.is_time_to_prune(self._home):
                loop.call_soon_threadsafe(self.spawn, self._prune())
            return directory.id

        loop = asyncio.get_running_loop()
        async with self._opening:
            with store.storing("the batch"):
                return await asyncio.to_thread(accept)

    def _free_coordinator(self) -> str:
        """The lowest number that no round has. It is the likeliest to be still running."""
        taken = {appointment.coordinator for appointment in store.appointments(self._home)}
        return next(name for name in map(str, itertools.count(1)) if name not in taken)

    async def _prune(self) -> None:
        # Not during a retry, which could reopen a batch that is being removed.
        async with self._opening:
            with contextlib.suppress(Error):
                await asyncio.to_thread(self._local.client.prune, "{}")

    async def _reopen(self, scope: Json, request: Json) -> None:
        async with self._opening:
            status = self._status(scope, request["id"])
            if (batch_id := status.get("batch_id")) is None:
                hint = "Only a whole batch can be retried."
                raise InvalidArgumentError(f"{request['id']} is not a batch", hint)
            with store.storing("the retry"):
                claim = store.Claim(self._home, status, "retry", request["key"], batch_id)
                if claim.holder and claim.holder["attempt"] <= status["round"]:
                    return
                if status["state"] != "finished":
                    message = f"{batch_id} is not finished, so it cannot be retried"
                    raise ConflictError(message, "Wait for it, or stop it first.")
                has_work = status["succeeded"] < status["total"]
                claim.grant(batch_id, status["round"] + has_work)
                if has_work:
                    directory = store.BatchDirectory(self._home, batch_id)
                    directory.open_round(status["round"] + 1, request, self._free_coordinator())

    async def _await_batch(self, round: Round, scope: Json, request: Json) -> Json:
        deadline = deadline_after(request["wait_s"])
        while True:
            reply = await self._ask_store("wait", scope, request)
            if reply["woke_on"] != "timeout" or has_passed(deadline):
                return reply
            round = await self._round(request["id"]) or round
            await _within(deadline, round.call("until_progress", request.get("beyond", math.inf)))

    async def _stop(self, round: Round, status: Json, scope: Json, request: Json) -> Json:
        work_id, kill_after_s = request["id"], request.get("kill_after_s")
        if not self._local.client.claim_stop(json.dumps(scope), json.dumps(request)):
            return {"status": status, "acknowledged": True, "was_running": False}
        deadline, task = deadline_after(request["grace_s"]), status.get("index")
        # The stop goes on when the caller has stopped waiting.
        delivery = self.spawn(round.call("stop", task, kill_after_s))
        await asyncio.wait([delivery], timeout=max(request["grace_s"], _PROMPT_S))
        if delivery.done():
            delivery.result()
        while True:
            now = self._status(scope, work_id)
            is_over = now["state"] == "finished" or now.get("round") != status.get("round")
            if is_over or has_passed(deadline):
                return {"status": now, "acknowledged": is_over, "was_running": True}
            if task is None:
                await _within(deadline, round.call("until_progress", math.inf))
            else:
                await _within(deadline, round.call("until_moved", task, now["attempt"], True))

    async def _follow_task(self, round: Round, operation: str, scope: Json, request: Json) -> Json:
        """Answers from the node while the task runs there, and from the store before and after."""
        deadline = deadline_after(request["wait_s"] if operation == "wait" else 0)
        is_overdue = False
        while (status := self._status(scope, request["id"]))["state"] != "finished":
            has_started = "pid" in status
            if is_overdue and operation != "wait":
                message = f"the node that runs {status['run_id']} does not answer"
                raise TargetUnreachableError(message, "If it has died, the task will read lost.")
            if is_overdue or (not has_started and has_passed(deadline)):
                break
            patience = deadline
            if has_started:
                # Input is not hurried: the node gives up by itself on a program that reads none.
                patience = None if operation == "send" else deadline and deadline + _PROMPT_S
                asking = self._ask_node(round, status, operation, request, deadline)
                if reply := await _within(patience, asking):
                    return dict(reply)
                # It may have ended there a moment ago, and be on its way to the store.
                patience = patience if has_passed(patience) else _at_least_prompt(deadline)
            round = await self._round(request["id"].partition("/")[0]) or round
            moved = round.call("until_moved", status["index"], status["attempt"], has_started)
            await _within(patience, moved)
            is_overdue = has_started and has_passed(patience)
        return await self._ask_store(operation, scope, request)

    async def _ask_node(
        self,
        round: Round,
        status: Json,
        operation: str,
        request: Json,
        deadline: float | None,
    ) -> Json | None:
        """The node's reply in the batch's own terms. None if the task is no longer live there."""
        attempt = status["attempt"]
        if (where := await round.call("locate", status["index"], attempt)) is None:
            return None
        node_id, local_id = where
        if node_id not in self._nodes:
            self._nodes[node_id] = remote_node(node_id)
        node = self._nodes[node_id]
        request = {**request, "id": local_id}
        if operation == "wait" and deadline:
            request["wait_s"] = max(deadline - time.monotonic(), 0)
        # A cursor begins with its attempt, and to its node every attempt is the first.
        cursor_attempt, _, positions = request.get("cursor", "").partition(".")
        if cursor_attempt.isdecimal():
            request["cursor"] = f"{max(int(cursor_attempt) - attempt + 1, 0)}.{positions}"
        try:
            # An actor that we knew may have left since, and input cannot be sent twice.
            with contextlib.suppress(actors.Gone):
                await node.call("ping")
            reply: Json | None = await node.call("ask", operation, request)
        except actors.Gone:
            if operation == "send":
                raise
            return None
        except Error as error:
            raise type(error)(
                error.message.replace(local_id, status["run_id"]), error.hint
            ) from None
        if reply is None or reply.get("status", status)["state"] == "finished":
            return None
        if "status" in reply:
            own = ("run_id", "name", "index", "attempt", "workspace", "account", "created_us")
            reply["status"] |= {name: status[name] for name in own if name in status}
        if "cursor" in reply:
            reply["cursor"] = f"{attempt}.{reply['cursor'].partition('.')[2]}"
        if "id" in reply:
            reply["id"] = status["run_id"]
        return reply


def _without_defaults(options: Json) -> Json:
    """So that saying `retries=0` and saying nothing are the same request."""
    return {name: value for name, value in options.items() if value}
