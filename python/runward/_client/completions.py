"""A batch's tasks as they finish, with their output, and forgetting those that have been taken."""

from __future__ import annotations

import time
from collections import deque
from typing import TYPE_CHECKING

from runward._base.errors import ConflictError
from runward._base.ops import Op, deadline_after, earliest, has_passed, time_until, together
from runward._client.exact import with_output
from runward._client.listing import page_of_tasks
from runward._client.routing import Client, Ref, expect
from runward._client.waiting import status_of, wait_for_progress
from runward._model import operations
from runward._model.fields import Field
from runward._model.results import BatchStatus, State, Status

if TYPE_CHECKING:
    from runward._model import wire

_TIMEOUT = Field("timeout_s", "number", "")
#: Outputs are read side by side up to these, since each read over SSH takes a round trip.
_TASKS_AT_ONCE = 32
_BYTES_AT_ONCE = 4 << 20
#: Forgetting costs a sync, so tasks gather until one of these is reached.
_FORGET_AFTER_S = 1.0
_FORGET_AT_TASKS = 1000
_FORGET_AT_BYTES = 32 << 20


class Taken:
    """The tasks that a caller has been given, and that are yet to be forgotten.

    A batch's handle keeps this from loop to loop, so a loop that is left early loses none.
    """

    def __init__(self) -> None:
        self._attempts: list[list[int]] = []
        self._bytes = 0
        #: When they are to be forgotten, as a time of `time.monotonic()`.
        self.due: float | None = None

    def add(self, task: Status) -> None:
        assert task.index is not None
        self._attempts.append([task.index, task.attempt])
        self._bytes += task.stdout_bytes + task.stderr_bytes
        if len(self._attempts) >= _FORGET_AT_TASKS or self._bytes >= _FORGET_AT_BYTES:
            self.due = time.monotonic()
        elif self.due is None:
            self.due = deadline_after(_FORGET_AFTER_S)

    def forget(self, client: Client, batch: Ref) -> Op[None]:
        request: wire.Forget = {"id": batch.id, "attempts": self._attempts[:]}
        yield from client.ask(batch, operations.FORGET, request)
        del self._attempts[: len(request["attempts"])]
        self._bytes, self.due = 0, None


class Completions:
    """One loop of `as_completed`. With `taken`, it forgets each task that it has given."""

    def __init__(
        self,
        client: Client,
        batch: Ref,
        timeout_s: float | None,
        *,
        output: bool,
        taken: Taken | None,
    ) -> None:
        self._client, self._batch, self._output, self._taken = client, batch, output, taken
        self._timeout_s = None if timeout_s is None else _TIMEOUT.check(timeout_s)
        self._deadline = deadline_after(self._timeout_s)
        self._status: BatchStatus | None = None
        #: Counts of tasks in the order of finishing: those listed, and those that were in time.
        self._listed = 0
        self._in_time: int | None = None
        self._unread: deque[Status] = deque()
        self._ready: deque[Status] = deque()

    def next(self) -> Op[Status | None]:
        """None once the batch has finished, and all of its tasks have been given."""
        # The first time, this also shows whether the target can forget, before any task is given.
        if self._taken and (self._status is None or has_passed(self._taken.due)):
            yield from self._taken.forget(self._client, self._batch)

        if not self._ready:
            if not self._unread:
                yield from self._list_more()
            if not self._unread:
                yield from self._conclude()
                return None
            yield from self._read_some()

        task = self._ready.popleft()
        if self._taken:
            self._taken.add(task)
        return task

    def _list_more(self) -> Op[None]:
        """Waits until tasks have finished, the batch has, or the time is up."""
        while self._in_time is None or self._listed < self._in_time:
            is_late = has_passed(self._deadline)
            page = yield from page_of_tasks(
                self._client,
                self._batch,
                start=self._listed,
                as_finished=True,
                remembered=self._taken is not None,
            )
            self._status, self._listed = page.status, page.next
            if is_late and self._in_time is None:
                self._in_time = page.status.total - page.status.queued - page.status.running
            self._unread.extend(page.tasks)
            if page.tasks or page.status.state is State.FINISHED or is_late:
                return

            until = earliest(self._deadline, self._taken.due if self._taken else None)
            yield from wait_for_progress(self._client, self._batch, page.next, time_until(until))
            if self._taken and has_passed(self._taken.due):
                yield from self._taken.forget(self._client, self._batch)

    def _read_some(self) -> Op[None]:
        if not self._output:
            self._ready, self._unread = self._unread, self._ready
            return

        tasks, size = list[Status](), 0
        while self._unread and len(tasks) < _TASKS_AT_ONCE and size < _BYTES_AT_ONCE:
            tasks.append(task := self._unread.popleft())
            size += task.stdout_bytes + task.stderr_bytes
        results = yield from together([with_output(self._client, task) for task in tasks])
        if size and not all(task.success for task in tasks):
            yield from self._require_same_round()
        self._ready.extend(results[place] for place in range(len(tasks)))

    def _require_same_round(self) -> Op[None]:
        """After a retry, what was just read may be the output of another attempt."""
        now = expect(BatchStatus, (yield from status_of(self._client, self._batch)))
        if self._status and now.round != self._status.round:
            message = f"{now.id} was retried while its output was being read"
            raise ConflictError(message, "Call as_completed again.")

    def _conclude(self) -> Op[None]:
        if self._taken and self._taken.due is not None:
            yield from self._taken.forget(self._client, self._batch)

        status = self._status
        if status and status.state is not State.FINISHED:
            left = f"{status.running} running, {status.queued} queued"
            raise TimeoutError(
                f"{status.id} has not finished after {self._timeout_s:g} s"
                f" ({left}{', and it is open' if status.open else ''}). It goes on."
            )
