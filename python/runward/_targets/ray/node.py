"""The actor of one node. It runs each chunk as a local batch, and says what has come of it.

It owns those batches, so if it is killed their keepers end every tree. Its successor then reads
from the disk which tasks had started, and which are free to run elsewhere.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import shutil
import time
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

from runward import _native
from runward._base.async_driver import run_async
from runward._base.errors import Error, NotFoundError, StorageError
from runward._base.ops import Op, run_blocking
from runward._model import operations
from runward._targets.local.steps import until
from runward._targets.local.target import LocalTarget
from runward._targets.ray import actors
from runward._targets.ray.messages import JOURNAL, Inquiry, Report

if TYPE_CHECKING:
    from runward._model import wire

#: A chunk that ends within this time costs one message.
_GATHER_S = 0.025
#: Past this age, a chunk gives back what it has not started: its tasks are slower than was thought.
_DRAIN_AFTER_S = 1.0
#: A warm chunk gets this many times what its imports took, if that is longer.
_DRAIN_AFTER_IMPORTS = 20
_REMEMBERED_CHUNKS = 10_000
OWNER: wire.Scope = {"workspace": "default", "account": None, "strict": False}
_OWNER_TEXT = json.dumps(OWNER)
#: What the coordinator sees to, and a chunk must not.
_NOT_FOR_A_CHUNK = ("name", "depends_on", "lifetime")
#: What Ray sets for its own worker. It would mislead a task, above all one that uses Ray.
_WORKER_VARIABLES = ("RAY_JOB_ID", "RAY_RAYLET_PID", "PYTHONBREAKPOINT", "SPT_NOENV")


def remote_node(node_id: str) -> actors.Remote:
    return actors.Remote(Node, f"node {node_id}", node_id)


class Node(actors.Actor):
    def __init__(self) -> None:
        super().__init__()
        with contextlib.suppress(OSError):
            os.chdir(os.path.expanduser("~"))
        for name in _WORKER_VARIABLES:
            os.environ.pop(name, None)
        self._home = actors.state_directory(actors.this_node())
        self._local, self._store = LocalTarget(self._home), _native.Store(self._home)
        #: Each with the time that its chunk arrived.
        self._logs: dict[str, tuple[_native.ChunkLog, float]] = {}
        self._starts: dict[str, asyncio.Task[str | None]] = {}
        #: How long each warm chunk took to start, which is the time of its imports.
        self._imports_s: dict[str, float] = {}
        #: Chunks that are done with, so that an order which arrives late starts nothing.
        self._spent: OrderedDict[str, None] = OrderedDict()

    def is_busy(self) -> bool:
        query: wire.List = {"batches": True, "states": ["running", "stopping"], "limit": 1}
        unfinished = self._local.call(operations.LIST, OWNER, query)
        return super().is_busy() or bool(run_blocking(unfinished)["items"])

    async def follow(self, inquiry: Inquiry, spent: list[str]) -> Report:
        """Starts the chunk if it is new, and returns as soon as there is something to tell."""
        await self.forget(spent)
        chunk_id = inquiry.chunk_id
        if chunk_id in self._spent:
            return Report()
        if chunk_id not in self._logs:
            self._logs[chunk_id] = _native.ChunkLog(self._store, chunk_id), time.monotonic()
        log, began = self._logs[chunk_id]

        if chunk_id not in self._starts and not self._store.size(chunk_id, JOURNAL):
            if inquiry.order is None:
                raise StorageError(f"its files in {self._home} have been removed")
            if inquiry.drain or inquiry.stops:
                await self.forget([chunk_id])
                return Report()
            self._starts[chunk_id] = self.spawn(self._start(inquiry, *inquiry.order))
        if (start := self._starts.get(chunk_id)) and (refusal := await asyncio.shield(start)):
            return Report(refusal=refusal)

        for position, kill_after_s, signal in inquiry.stops:
            work_id = chunk_id if position is None else f"{chunk_id}/{position}"
            stop: wire.Stop = {"id": work_id, "grace_s": 0, "kill_after_s": kill_after_s}
            if signal:
                stop["signal"] = signal
            await run_async(self._local.call(operations.STOP, OWNER, stop))
        return await run_async(self._news(inquiry, log, began))

    async def _start(self, inquiry: Inquiry, lines: bytes, options: str) -> str | None:
        """Returns why the chunk cannot run here, if it cannot."""
        tasks = json.loads(b"[%s]" % lines.rstrip().replace(b"\n", b","))
        for task in tasks:
            if len(task) > 1:
                for name in _NOT_FOR_A_CHUNK:
                    task.pop(name, None)
        request = json.loads(inquiry.extras)
        request.update(id=inquiry.chunk_id, tasks=tasks, options=json.loads(options))
        request["options"]["defaults"]["lifetime"] = "owner"
        _choose_leftovers(request["options"]["defaults"], tasks)
        asked = time.monotonic()
        try:
            await run_async(self._local.call(operations.START_BATCH, OWNER, request))
        except Error as error:
            if not self._store.size(inquiry.chunk_id, JOURNAL):
                return error.message
        if request["options"].get("warm") or request["options"].get("preload"):
            self._imports_s[inquiry.chunk_id] = time.monotonic() - asked
        return None

    def _status(self, chunk_id: str) -> wire.BatchStatus:
        status: wire.BatchStatus = json.loads(self._local.core.status(_OWNER_TEXT, chunk_id))
        return status

    def _news(self, inquiry: Inquiry, log: _native.ChunkLog, began: float) -> Op[Report]:
        imports_s = self._imports_s.get(inquiry.chunk_id, 0.0)
        began += imports_s
        patience_s = max(_DRAIN_AFTER_S, imports_s * _DRAIN_AFTER_IMPORTS)
        yield from self._await_empty_queue(inquiry, began, patience_s)
        positions = [position for position, *_ in inquiry.stops]
        stopped = inquiry.held if None in positions else inquiry.held.intersection(positions)
        reports: list[Report] = []

        def has_news() -> bool:
            status = self._status(inquiry.chunk_id)
            is_finished = status["state"] == "finished"
            results, pieces, is_last = log.report(
                inquiry.held, inquiry.started, stopped, is_finished
            )
            busy_s = (time.monotonic() - began) * status["concurrency"]
            seconds_each = busy_s / max(status["succeeded"] + status["failed"], 1)
            is_timed = is_finished or status["skipped"]
            if results or is_last:
                timing = seconds_each if is_timed else None
                reports.append(Report(results, pieces, is_last, timing, log.fault(), imports_s))
            return bool(reports)

        while not reports and not has_news():
            yield from until(self._local.core, _OWNER_TEXT, inquiry.chunk_id, has_news)
        return reports[0]

    def _await_empty_queue(self, inquiry: Inquiry, began: float, patience_s: float) -> Op[None]:
        """While tasks are queued every slot is in use, so there is nothing to report yet."""
        wait: wire.Wait = {"id": inquiry.chunk_id, "wait_s": 0 if inquiry.drain else _GATHER_S}
        drain_at = 0 if inquiry.drain else began + patience_s
        while True:
            status = (yield from self._local.call(operations.WAIT, OWNER, wait))["status"]
            if "run_id" in status or not (queued := status["queued"]):
                return
            if (now := time.monotonic()) >= drain_at:
                self._local.core.drain(_OWNER_TEXT, inquiry.chunk_id)
            # Look again when the queue should be empty, and not at every task.
            left_s = (now - began) * queued / max(status["total"] - queued, 1)
            wait["wait_s"] = max(min(left_s, drain_at - now), _GATHER_S)

    async def forget(self, chunk_ids: list[str]) -> None:
        """Removes chunks that the coordinator has stored all of."""
        for chunk_id in chunk_ids:
            self._logs.pop(chunk_id, None)
            self._starts.pop(chunk_id, None)
            self._imports_s.pop(chunk_id, None)
            self._spent[chunk_id] = None
            shutil.rmtree(os.path.join(self._home, "batches", chunk_id), ignore_errors=True)
        while len(self._spent) > _REMEMBERED_CHUNKS:
            self._spent.popitem(last=False)

    async def read(self, chunk_id: str, file: str, offset: int, size: int) -> bytes:
        return await asyncio.to_thread(self._store.read, chunk_id, file, offset, size)

    async def ask(self, name: str, request: wire.About) -> Any:
        """Carries out an operation on a task of a chunk. None means that the chunk is gone."""
        try:
            return await run_async(self._local.call(operations.OPERATIONS[name], OWNER, request))
        except (NotFoundError, StorageError):
            if request["id"].partition("/")[0] in self._spent:
                return None
            raise


def _choose_leftovers(defaults: wire.Spec, tasks: list[wire.Spec]) -> None:
    """Ray has no single runs to keep leftovers as, so a task waits for those it would keep."""
    if "leftovers" in defaults:
        return
    for spec in (defaults, *(task for task in tasks if "scratch" in task)):
        spec.setdefault("leftovers", "kill" if spec.get("scratch") else "wait")
