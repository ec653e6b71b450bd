"""`--stream`: adding tasks to an open batch as its input arrives, and no faster than it runs."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from runward import _native
from runward._base.errors import ConflictError, Error, InvalidArgumentError
from runward._base.ops import run_blocking
from runward._client import batches
from runward._client.routing import Client, Ref, expect
from runward._client.stopping import stop_work
from runward._client.waiting import status_of, wait_for
from runward._model import requests
from runward._model.results import BatchStatus, State
from runward.cli import common
from runward.cli.render import wording

if TYPE_CHECKING:
    from runward._model import wire

#: Tasks that are added at once at most. The first add is of one, and each is twice the last.
_MAX_AT_ONCE = 1024
#: Past this many in the queue, or four for each slot, the input waits.
_LEAST_QUEUE = 2048
#: Tasks with a large `input` are added, and queued, by their bytes and not by their number.
_MAX_BYTES_AT_ONCE = 4 << 20
_LEAST_QUEUED_BYTES = 64 << 20
_LOOK_AGAIN_S = 0.1
_HINT_AFTER_S = 2.0


class OpenPipeHint:
    """For input that is read to its end first. It is a source's `waiting`."""

    def __init__(self) -> None:
        self._due: float | None = time.monotonic() + _HINT_AFTER_S

    def __call__(self) -> float | None:
        if self._due is not None and (left_s := self._due - time.monotonic()) > 0:
            return left_s
        if self._due is not None:
            common.note("nothing starts until the input ends; --stream starts tasks as they arrive")
        self._due = None
        return None


class Feeder:
    def __init__(
        self, client: Client, on_added: Callable[[batches.Added], None] | None = None
    ) -> None:
        self._client, self._on_added = client, on_added
        self._batch: BatchStatus | None = None
        self._pending: list[wire.Spec] = []
        self._pending_bytes = 0
        self.added = 0
        #: Why it ended before its input did.
        self.failure: BaseException | None = None
        self._is_done = False

    def waiting(self) -> None:
        """For the source: what has arrived need not wait for what has not."""
        if self._pending:
            self._add(close=False)

    def feed(self, batch: BatchStatus, specs: Iterator[wire.Spec], *, close: bool) -> None:
        """What came before a mistake in the input is added. The batch is then left open."""
        self._batch, size = batch, 1
        try:
            for spec in specs:
                if self._batch.total + len(self._pending) >= _native.MAX_TASKS:
                    raise requests.too_many_tasks()
                self._pending.append(spec)
                self._pending_bytes += len(spec.get("input", ""))
                if len(self._pending) >= size or self._pending_bytes >= _MAX_BYTES_AT_ONCE:
                    self._add(close=False)
                    size = min(2 * size, _MAX_AT_ONCE)
        except Error:
            self.waiting()
            raise
        self._is_done = not self._pending
        if self._pending or close:
            self._add(close=close, is_last=True)

    def feed_beside(self, batch: BatchStatus, specs: Iterator[wire.Spec], *, close: bool) -> None:
        """In a thread, which may be left waiting for input. A failure ends the batch."""

        def feed() -> None:
            try:
                self.feed(batch, specs, close=close)
            except BaseException as error:
                self.failure = error
                with contextlib.suppress(Error):
                    self._stop_once_empty(Ref.of(batch))

        threading.Thread(target=feed, daemon=True).start()

    def _stop_once_empty(self, ref: Ref) -> None:
        """Closed, a batch that lacks part of its input would read as completed."""
        status = expect(BatchStatus, run_blocking(status_of(self._client, ref)))
        while status.state is not State.FINISHED and status.queued + status.running:
            status = self._look_again(ref)
        if status.open:
            run_blocking(stop_work(self._client, ref, {}))

    def _look_again(self, ref: Ref) -> BatchStatus:
        # A wait on progress would wake with each task, and take the CPU from short ones.
        return expect(
            BatchStatus, run_blocking(wait_for(self._client, ref, {"wait_s": _LOOK_AGAIN_S}))
        )

    def note_any_cut(self) -> None:
        if self._batch and (self.failure is not None or not self._is_done):
            taken = wording.counted(self.added, "task")
            resuming = f"`runward batch --resume {self._batch.id}`, given all of it, runs the rest"
            common.note(f"the input was not taken beyond its first {taken}; {resuming}")

    def conclude(self) -> None:
        """Once the batch has finished. It raises what was wrong with the input, if anything was."""
        self.note_any_cut()
        # A batch that was stopped or has reached a maximum takes no more, as was asked.
        if self.failure is not None and not isinstance(self.failure, ConflictError):
            raise self.failure

    def _add(self, *, close: bool, is_last: bool = False) -> None:
        assert self._batch is not None
        ref, specs = Ref.of(self._batch), self._pending
        bytes_each = self._pending_bytes // max(len(specs), 1)
        least_queue = min(_LEAST_QUEUE, _LEAST_QUEUED_BYTES // max(bytes_each, 1))
        self._pending, self._pending_bytes = [], 0
        self._is_done |= is_last
        self._send(ref, specs, close=close)

        while not is_last and self._batch.state is not State.FINISHED:
            if self._batch.queued <= max(least_queue, 4 * self._batch.concurrency):
                break
            self._batch = self._look_again(ref)

    def _send(self, ref: Ref, specs: list[wire.Spec], *, close: bool) -> None:
        try:
            added = run_blocking(batches.add_checked(self._client, ref, specs, close=close))
        except InvalidArgumentError:
            if len(specs) < 2:
                raise
            # An add is all or nothing, and the tasks before the bad one are to run.
            self._send(ref, specs[: len(specs) // 2], close=False)
            self._send(ref, specs[len(specs) // 2 :], close=close)
            return

        self._batch, self.added = added.status, self.added + len(specs)
        if self._on_added:
            self._on_added(added)
