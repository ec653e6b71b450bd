"""A coordinator's work on one round of a batch: handing out chunks, and storing what comes back.

Nothing leaves for a node before the journal says so. A coordinator that is killed therefore
comes back knowing every chunk that may exist, and asks their nodes what has become of them.
"""

from __future__ import annotations

import asyncio
import itertools
import json
import math
import os
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from runward._errors import Error
from runward.targets.ray import actors, store
from runward.targets.ray.fleet import Fleet, Member
from runward.targets.ray.messages import Ending, Inquiry, Order, Report
from runward.targets.ray.plan import Plan
from runward.targets.ray.schedule import Chunk, Schedule, unstarted
from runward.targets.ray.volumes import Volumes

_AGAIN_S = 0.2
#: A node that Ray calls alive may fail this often in a row, two minutes or so, before it is lost.
_FAILED_CALLS, _LONGEST_PAUSE_S = 120, 1.0
_FAREWELL_S = 5.0


class Dispatcher:
    def __init__(self, directory: store.BatchDirectory, round: int) -> None:
        self._directory = directory
        self._plan = plan = Plan(self._directory)
        journal = store.lines_of(directory.journal.read_bytes())
        self._schedule = schedule = Schedule(plan, (line for line, _ in journal))
        self._is_over = schedule.is_closed or schedule.round != round
        self._volumes = Volumes(self._directory, round)
        #: One advance serves all the reports that came before it, so under load chunks get wider.
        self._due = asyncio.Event()
        self._fleet = Fleet(
            plan.header["concurrency"], lambda: plan.total - schedule.finished, self._due.set
        )
        self._journal = store.open_private(self._directory.journal, os.O_APPEND)
        #: What a full disk has not taken yet. The line break seals off a predecessor's torn line.
        self._backlog = b"\n"
        self._next_try: asyncio.TimerHandle | None = None
        self._followers: dict[Chunk, asyncio.Task[None]] = {}
        self._unsent: list[Chunk] = []
        self._spent: list[Chunk] = []
        self._changed = asyncio.Event()

    async def run(self) -> None:
        if not self._is_over:
            for chunk in self._schedule.chunks():
                self._fleet.use(self._fleet.member(chunk.node_id), chunk.slots)
                self._unsent.append(chunk)
            survey = asyncio.create_task(self._fleet.survey())
            survey.add_done_callback(restart_if_failed)
            while not self._is_over:
                await self._due.wait()
                self._due.clear()
                self._advance()
            survey.cancel()
            await self._fleet.disband(_FAREWELL_S)
        self._volumes.close()
        os.close(self._journal)

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Waits until the round is over, or the condition holds and the disk is not full."""
        while not self._is_over and (self._backlog or not condition()):
            await self._changed.wait()

    async def until_progress(self, beyond: float) -> None:
        await self._until(lambda: self._schedule.finished > beyond)

    async def until_moved(self, task: int, attempt: int, has_started: bool) -> None:
        """Waits for an attempt to end, or to start if it has not."""
        schedule = self._schedule
        await self._until(
            lambda: (
                schedule.tallies[task] is not None
                or schedule.attempts[task] != attempt
                or (not has_started and self._locate(task) is not None)
            )
        )

    def _locate(self, task: int) -> tuple[str, str] | None:
        chunk, position = self._schedule.holders.get(task, (None, 0))
        if chunk is None or position not in chunk.started:
            return None
        return chunk.node_id, f"{chunk.id}/{position}"

    async def locate(self, task: int, attempt: int) -> tuple[str, str] | None:
        """The node of an attempt that is running, and its id there."""
        return self._locate(task) if self._schedule.attempts[task] == attempt else None

    async def stop(self, task: int | None, kill_after_s: float | None) -> None:
        if self._is_over:
            return
        if task is None:
            self._schedule.stop(kill_after_s)
        else:
            self._schedule.stop_task(task, kill_after_s)
        self._due.set()

    def _advance(self) -> None:
        """Decides what follows from the state, records it, and only then acts on it."""
        schedule = self._schedule
        self._fill_slots()
        is_recorded = self._flush()
        # A stop is the exception: it may be what frees the disk.
        for chunk in schedule.redirected & self._followers.keys():
            self._followers[chunk].cancel()
            self._begin_following(chunk)
        schedule.redirected.clear()
        if is_recorded:
            while self._spent:
                chunk = self._spent.pop()
                self._fleet.member(chunk.node_id).spent.append(chunk.id)
            while self._unsent:
                self._begin_following(self._unsent.pop())
            if schedule.finished == self._plan.total and not self._followers:
                is_recorded = self._close()
        if not is_recorded:
            if self._next_try:
                self._next_try.cancel()
            self._next_try = asyncio.get_running_loop().call_later(_AGAIN_S, self._due.set)
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    def _fill_slots(self) -> None:
        schedule, fleet = self._schedule, self._fleet
        while schedule.waiting and (room := fleet.next_with_room()):
            member, slots = room
            # Towards the end, no slot gets more than its share of what is left.
            depth = min(member.depth, math.ceil(schedule.waiting / fleet.concurrency))
            if (chunk := schedule.hand_out(member.id, slots, slots * depth)) is None:
                return
            fleet.use(member, chunk.slots)
            self._unsent.append(chunk)
        if schedule.waiting and not fleet.slots_used and (why := fleet.why_hopeless):
            schedule.stop(None, f"no node can run its tasks: {why}")

    def _flush(self) -> bool:
        self._backlog += "".join(self._schedule.unwritten).encode()
        self._schedule.unwritten.clear()
        try:
            while self._backlog:
                self._backlog = self._backlog[os.write(self._journal, self._backlog) :]
            self._directory.summarise(self._schedule.round, self._schedule.summary())
        except OSError:
            return False
        return True

    def _close(self) -> bool:
        try:
            self._directory.close_round(self._schedule.round, self._schedule.summary())
        except OSError:
            return False
        self._is_over = True
        return True

    def _begin_following(self, chunk: Chunk) -> None:
        self._followers[chunk] = follower = asyncio.create_task(self._follow(chunk))
        follower.add_done_callback(restart_if_failed)

    async def _follow(self, chunk: Chunk) -> None:
        """It may be cancelled at any await and begun again, since a report can be repeated."""
        member = self._fleet.member(chunk.node_id)
        while chunk in self._followers:
            try:
                report = await self._call(
                    member, "follow", self._inquiry(chunk), member.take_spent()
                )
                endings = [await self._with_output(member, chunk, each) for each in report.ended]
            except (actors.Gone, Error) as problem:
                self._lose(member, chunk, str(problem))
            else:
                self._take_in(member, chunk, report, endings)
            self._due.set()

    def _inquiry(self, chunk: Chunk) -> Inquiry:
        order = None
        is_heard_of = chunk.started or len(chunk.held) < len(chunk.tasks)
        if not is_heard_of:
            options = {"defaults": self._plan.options["defaults"], "concurrency": chunk.width}
            if left := self._schedule.failures_left:
                # Its share of them, after which it gives the rest of its tasks back.
                options["max_failures"] = max(left * chunk.width // self._fleet.concurrency, 1)
            order = Order(
                self._plan.lines(chunk.tasks), {**self._schedule.extras, "options": options}
            )
        return Inquiry(chunk.id, order, chunk.held, chunk.started, chunk.stops, chunk.drain)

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
                await asyncio.sleep(min(failures * _AGAIN_S, _LONGEST_PAUSE_S))
        raise actors.Gone("it died")

    async def _with_output(self, member: Member, chunk: Chunk, ending: Ending) -> Ending:
        """Stores an ending's output, and completes its start with where that is."""
        if ending.started is None:
            return ending
        place = self._volumes.nowhere
        if ending.streams:
            task, read = chunk.tasks[ending.position], partial(self._call, member, "read", chunk.id)
            try:
                place = await self._volumes.keep(task, self._schedule.attempts[task], ending, read)
            except (OSError, actors.Gone) as error:
                ending = _without_output(ending, getattr(error, "strerror", "its node died"))
        return ending._replace(started=f"{ending.started},{place}")

    def _take_in(self, member: Member, chunk: Chunk, report: Report, endings: list[Ending]) -> None:
        schedule, slots = self._schedule, chunk.slots
        for position, members in report.started:
            schedule.start(chunk.tasks[position], f"{members},{self._volumes.nowhere}")
        for ending in endings:
            task = chunk.tasks[ending.position]
            if ending.started:
                schedule.start(task, ending.started)
            schedule.end(task, ending.tally, ending.ended)
        schedule.take_back([chunk.tasks[position] for position in report.returned])
        self._fleet.use(member, chunk.slots - slots)
        if report.seconds_each:
            member.learn(report.seconds_each)
        if report.refusal:
            self._fleet.dismiss(member, report.refusal)
        if report.is_last:
            del self._followers[chunk]
            self._spent.append(chunk)

    def _lose(self, member: Member, chunk: Chunk, cause: str) -> None:
        """Any task that the chunk still holds may have run, and nobody can say."""
        error = f"its node {member.id[:12]} was lost: {cause}"
        lost = unstarted("lost", error, tree_clean=False)
        endings = [Ending(position, "lost", None, lost) for position in sorted(chunk.held)]
        self._take_in(member, chunk, Report([], [], [], is_last=True, refusal=error), endings)


def _without_output(ending: Ending, cause: str) -> Ending:
    ended = json.loads(f"{{{ending.ended}}}")
    if "usage" in ended:
        ended["usage"] |= {"kept": [0, 0], "output_error": f"cannot store it on the head: {cause}"}
    return ending._replace(ended=store.encode(ended)[1:-1])


def restart_if_failed(task: asyncio.Task[None]) -> None:
    """After a fault of our own, the journal is more to be trusted than what is in memory."""
    if not task.cancelled() and (error := task.exception()):
        traceback.print_exception(error)
        os._exit(1)
