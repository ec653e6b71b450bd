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

from runward._async_driver import run_async
from runward._errors import Error, NotFoundError, StorageError
from runward._ops import Json, Op
from runward.targets.local import LocalTarget
from runward.targets.local_steps import until
from runward.targets.ray import actors, store
from runward.targets.ray.chunk import ChunkLog
from runward.targets.ray.messages import Inquiry, Order, Report

#: A chunk that ends within this time costs one message.
_GATHER_S = 0.025
#: Past this age, a chunk gives back what it has not started: its tasks are slower than was thought.
_DRAIN_AFTER_S = 1.0
_REMEMBERED_CHUNKS = 10_000
_SCOPE: Json = {"workspace": "default", "account": None, "strict": False}
_SCOPE_TEXT = json.dumps(_SCOPE)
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
        self._local = LocalTarget(str(self._home))
        self._logs: dict[str, ChunkLog] = {}
        self._starts: dict[str, asyncio.Task[str | None]] = {}
        #: Chunks that are done with, so that an order which arrives late starts nothing.
        self._spent: OrderedDict[str, None] = OrderedDict()

    def is_busy(self) -> bool:
        unfinished = json.dumps({"batches": True, "states": ["running", "stopping"], "limit": 1})
        return super().is_busy() or bool(
            json.loads(self._local.client.list(_SCOPE_TEXT, unfinished))["items"]
        )

    async def follow(self, inquiry: Inquiry, spent: list[str]) -> Report:
        """Starts the chunk if it is new, and returns as soon as there is something to tell."""
        await self.forget(spent)
        chunk_id = inquiry.chunk_id
        untouched = Report([], [], sorted(inquiry.held), is_last=True)
        if chunk_id in self._spent:
            return untouched
        log = self._logs.setdefault(chunk_id, ChunkLog(self._home, chunk_id))
        if chunk_id not in self._starts and not log.directory.journal.exists():
            if inquiry.order is None:
                raise StorageError(f"its files in {self._home} have been removed")
            if inquiry.drain or inquiry.stops:
                await self.forget([chunk_id])
                return untouched
            self._starts[chunk_id] = self.spawn(self._start(log, inquiry.order))
        if (start := self._starts.get(chunk_id)) and (refusal := await asyncio.shield(start)):
            return untouched._replace(refusal=refusal)
        for position, kill_after_s in inquiry.stops:
            work_id = chunk_id if position is None else f"{chunk_id}/{position}"
            stop = {"id": work_id, "grace_s": 0, "kill_after_s": kill_after_s}
            await run_async(self._local.call_decoded("stop", _SCOPE, stop))
        return await run_async(self._news(log, inquiry))

    async def _start(self, log: ChunkLog, order: Order) -> str | None:
        """Returns why the chunk cannot run here, if it cannot."""
        tasks = json.loads(b"[%s]" % order.tasks.rstrip().replace(b"\n", b","))
        for task in tasks:
            if len(task) > 1:
                for name in _NOT_FOR_A_CHUNK:
                    task.pop(name, None)
        request = {**order.request, "id": log.directory.id, "tasks": tasks}
        request["options"]["defaults"]["lifetime"] = "owner"
        try:
            await run_async(self._local.call_decoded("start_batch", _SCOPE, request))
        except Error as error:
            if not log.directory.journal.exists():
                return error.message
        return None

    def _news(self, log: ChunkLog, inquiry: Inquiry) -> Op[Report]:
        client, chunk_id = self._local.client, inquiry.chunk_id
        wait = {"id": chunk_id, "wait_s": 0 if inquiry.drain else _GATHER_S}
        drain_at = 0 if inquiry.drain else log.began + _DRAIN_AFTER_S
        # While tasks are queued every slot is in use, and the coordinator has nothing to decide.
        while (status := (yield from self._local.call_decoded("wait", _SCOPE, wait))["status"])[
            "queued"
        ]:
            if (now := time.monotonic()) >= drain_at:
                client.drain(_SCOPE_TEXT, chunk_id)
            # Look again when the queue should be empty, and not at every task.
            left_s = (
                (now - log.began) * status["queued"] / max(status["total"] - status["queued"], 1)
            )
            wait["wait_s"] = max(min(left_s, drain_at - now), _GATHER_S)
        if status["state"] == "finished":
            return log.report(inquiry, status)
        reports: list[Report] = []

        def has_news() -> bool:
            news = log.report(inquiry, json.loads(client.status(_SCOPE_TEXT, chunk_id)))
            if news.is_last or news.started or news.ended or news.returned:
                reports.append(news)
            return bool(reports)

        while not reports and not has_news():
            yield from until(client, _SCOPE_TEXT, chunk_id, has_news)
        return reports[0]

    async def forget(self, chunk_ids: list[str]) -> None:
        """Removes chunks that the coordinator has stored all of."""
        for chunk_id in chunk_ids:
            self._logs.pop(chunk_id, None)
            self._starts.pop(chunk_id, None)
            self._spent[chunk_id] = None
            shutil.rmtree(store.BatchDirectory(self._home, chunk_id).path, ignore_errors=True)
        while len(self._spent) > _REMEMBERED_CHUNKS:
            self._spent.popitem(last=False)

    async def read(self, chunk_id: str, file: str, offset: int, size: int) -> bytes:
        path = store.BatchDirectory(self._home, chunk_id).path / file
        try:
            return await asyncio.to_thread(store.read_range, path, offset, size)
        except FileNotFoundError:
            return b""

    async def ask(self, operation: str, request: Json) -> Json | None:
        """Carries out a call about a task of a chunk. None means that the chunk is gone."""
        try:
            return await run_async(self._local.call_decoded(operation, _SCOPE, request))
        except (NotFoundError, StorageError):
            if request["id"].partition("/")[0] in self._spent:
                return None
            raise
