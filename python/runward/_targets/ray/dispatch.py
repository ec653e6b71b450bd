"""A coordinator's work on one round of a batch: placing chunks, and carrying what comes back.

The core decides what runs next, and stores it all. Nothing leaves for a node before the journal
says so. A coordinator that is killed therefore comes back knowing every chunk that may exist, and
asks their nodes what has become of them.
"""

from __future__ import annotations

import asyncio
import itertools
import math
import os
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from runward import _native
from runward._base.errors import Error
from runward._targets.ray import actors
from runward._targets.ray.fleet import Fleet, Member
from runward._targets.ray.messages import Inquiry, Report

_AGAIN_S = 0.2
#: A node that Ray calls alive may fail this often in a row, two minutes or so, before it is lost.
_FAILED_CALLS, _MAX_PAUSE_S = 120, 1.0
_FAREWELL_S = 5.0


class Dispatcher:
    """A chunk is known by the number that the core gave it."""

    def __init__(
        self, store: _native.Store, batch_id: str, core: _native.Coordinator, extras: str
    ) -> None:
        self._core, self._extras, self._put = core, extras, partial(store.put, batch_id)
        #: One advance serves all the reports that came before it, so under load chunks get wider.
        self._due = asyncio.Event()
        self._fleet = Fleet(core.concurrency(), self._unfinished, self._due.set)
        self._is_over, self._is_recorded = False, True
        self._next_try: asyncio.TimerHandle | None = None
        self._next_sync: asyncio.TimerHandle | None = None
        self._members: dict[int, Member] = {}
        self._followers: dict[int, asyncio.Task[None]] = {}
        self._spent: list[tuple[Member, str]] = []
        self._changed = asyncio.Event()

    async def run(self) -> None:
        for chunk, node_id in self._core.chunks():
            self._place(chunk, self._fleet.member(node_id))
        survey = asyncio.create_task(self._fleet.survey())
        survey.add_done_callback(restart_if_failed)
        while not self._is_over:
            await self._due.wait()
            self._due.clear()
            if not self._is_over:
                self._advance()

        survey.cancel()
        await self._fleet.disband(_FAREWELL_S)

    def _unfinished(self) -> int:
        _, held, waiting = self._core.progress()
        return held + waiting

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Waits until the round is over, or the condition holds and the disk is not full."""
        while not self._is_over and not (self._is_recorded and condition()):
            await self._changed.wait()

    async def until_progress(self, beyond: float) -> None:
        await self._until(lambda: self._core.progress()[0] > beyond)

    async def until_moved(self, task: int, attempt: int, has_started: bool) -> None:
        """Waits for an attempt to end, or to start if it has not."""
        core = self._core
        await self._until(
            lambda: core.attempt(task) != attempt or (not has_started and bool(core.locate(task)))
        )

    async def locate(self, task: int, attempt: int) -> tuple[str, str] | None:
        """The node of an attempt that is running, and its id there."""
        return self._core.locate(task) if self._core.attempt(task) == attempt else None

    async def stop(
        self, task: tuple[int, int] | None, kill_after_s: float | None, signal: str | None
    ) -> None:
        """A task at an attempt, or with None the whole batch."""
        if not self._is_over:
            self._core.stop(task, kill_after_s, signal)
            self._due.set()

    async def amend(self, request: str, task: int | None) -> int | None:
        """Carries out a change, and returns the index of its first task. None if it is too late."""
        if self._is_over:
            return None
        first = self._core.amend(request, task)
        self._fleet.resize(self._core.concurrency())
        # The caller's next look is at the summary.
        self._advance()
        self._due.set()
        return first

    def _advance(self) -> None:
        """Decides what follows from the state, records it, and only then acts on it."""
        self._fill_slots()
        self._is_recorded = self._core.flush()
        if self._next_sync is None:
            self._sync_if_due()
        # A stop is the exception: it may be what frees the disk.
        for chunk in self._core.take_redirected() & self._followers.keys():
            self._followers[chunk].cancel()
            self._begin_following(chunk)

        if self._is_recorded:
            while self._spent:
                member, chunk_id = self._spent.pop()
                member.spent.append(chunk_id)
            for chunk in self._members.keys() - self._followers.keys():
                self._begin_following(chunk)
            if self._core.is_over() and not self._followers:
                self._is_over = self._is_recorded = self._core.close()

        if not self._is_recorded:
            if self._next_try:
                self._next_try.cancel()
            self._next_try = asyncio.get_running_loop().call_later(_AGAIN_S, self._due.set)
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    def _sync_if_due(self) -> None:
        self._next_sync = None
        if (delay_s := self._core.sync_if_due()) is not None:
            self._next_sync = asyncio.get_running_loop().call_later(delay_s, self._sync_if_due)

    def _fill_slots(self) -> None:
        core, fleet = self._core, self._fleet
        while (waiting := core.progress()[2]) and (room := fleet.next_with_room()):
            member, slots = room
            # Towards the end, no slot gets more than its share of what is left.
            depth = min(member.depth, math.ceil(waiting / fleet.concurrency))
            if (chunk := core.hand_out(member.id, slots, slots * depth)) is None:
                return
            self._place(chunk, member)
        if waiting and not fleet.slots_used and (why := fleet.why_hopeless):
            core.give_up(f"no node can run its tasks: {why}")

    def _place(self, chunk: int, member: Member) -> None:
        self._members[chunk] = member
        self._fleet.use(member, self._core.slots(chunk))

    def _begin_following(self, chunk: int) -> None:
        self._followers[chunk] = follower = asyncio.create_task(self._follow(chunk))
        follower.add_done_callback(restart_if_failed)

    async def _follow(self, chunk: int) -> None:
        """It may be cancelled at any await and begun again, since a report can be repeated."""
        core, member = self._core, self._members[chunk]
        while chunk in self._followers:
            inquiry = Inquiry(*core.inquiry(chunk), core.order(chunk), self._extras)
            slots, loss = core.slots(chunk), None
            try:
                report: Report = await self._call(member, "follow", inquiry, member.take_spent())
            except (actors.Gone, Error) as problem:
                loss = f"its node {member.id[:12]} was lost: {problem}"
                report = Report(refusal=loss)

            failure = await self._fetch(member, inquiry.chunk_id, report)
            core.take_in(chunk, report.results, failure)
            if report.is_last:
                core.retire(chunk, loss)
                del self._followers[chunk], self._members[chunk]
                self._spent.append((member, inquiry.chunk_id))

            self._fleet.use(member, core.slots(chunk) - slots)
            if report.seconds_each:
                member.learn(report.seconds_each, report.imports_s)
            if report.refusal:
                self._fleet.dismiss(member, report.refusal)
            self._due.set()

    async def _fetch(self, member: Member, chunk_id: str, report: Report) -> str | None:
        """Brings a report's pieces to the head. Returns why it could not, if it could not."""
        try:
            for source, offset, size, destination, at in report.pieces:
                piece = await self._call(member, "read", chunk_id, source, offset, size)
                if len(piece) < size:
                    return "its node no longer has it"
                self._put(destination, at, piece)
        except actors.Gone:
            return "its node died"
        except Error as error:
            return error.message
        return None

    async def _call(self, member: Member, method: str, *arguments: object) -> Any:
        """Outlasts the death of the node's actor, but not that of the node."""
        for failures in itertools.count():
            if member.is_dead:
                break
            try:
                return await member.actor.call(method, *arguments)
            except actors.Gone:
                if failures == _FAILED_CALLS:
                    raise
                self._fleet.worry()
                await asyncio.sleep(min(failures * _AGAIN_S, _MAX_PAUSE_S))
        raise actors.Gone("it died")


def restart_if_failed(task: asyncio.Task[None]) -> None:
    """After a fault of our own, the journal is more to be trusted than what is in memory."""
    if not task.cancelled() and (error := task.exception()):
        traceback.print_exception(error)
        os._exit(1)
