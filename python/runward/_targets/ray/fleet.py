"""The nodes that one batch uses: which are alive, and how much of its concurrency each has."""

from __future__ import annotations

import asyncio
import contextlib
import math
import random
from collections.abc import Callable

from runward._base.errors import Error
from runward._targets.ray import actors
from runward._targets.ray.node import remote_node

#: How long a chunk of quick tasks should take. All of it is in doubt if its node dies.
_CHUNK_S = 0.5
#: Slower tasks go one to a slot, so that a dead node loses only what it was running.
_QUICK_TASK_S = 0.04
#: Each chunk of a warm batch does the imports anew, so it should take this many times as long.
_CHUNK_PER_IMPORTS = 10
_MAX_DEPTH, _MAX_GROWTH = 1000, 16
_SURVEY_S, _ANXIOUS_SURVEY_S = 5.0, 0.5
#: A call stays open to every node, so that its death is heard of before it is given more work.
_VIGIL_S = 20.0
_FALSE_STARTS = 4


class Member:
    def __init__(self, node_id: str) -> None:
        self.id = node_id
        self.actor = remote_node(node_id)
        self.share = 0
        self.slots_used = 0
        #: How many tasks a chunk has for each of its slots.
        self.depth = 1
        self.is_ready = False
        self.is_dead = False
        #: Why it is given no more work.
        self.fault: str | None = None
        #: Chunks that it is yet to be told to forget.
        self.spent: list[str] = []
        self.vigil: asyncio.Task[None] | None = None

    def learn(self, seconds_each: float, imports_s: float) -> None:
        chunk_s = max(_CHUNK_S, imports_s * _CHUNK_PER_IMPORTS)
        is_quick = seconds_each < max(_QUICK_TASK_S, imports_s * _CHUNK_PER_IMPORTS / 2)
        depth = int(chunk_s / seconds_each) if is_quick else 1
        self.depth = min(depth, self.depth * _MAX_GROWTH, _MAX_DEPTH)

    def take_spent(self) -> list[str]:
        spent, self.spent = self.spent, []
        return spent


class Fleet:
    def __init__(
        self, concurrency: int, unfinished: Callable[[], int], on_change: Callable[[], None]
    ) -> None:
        self.concurrency = concurrency
        self.slots_used = 0
        self._unfinished, self._on_change = unfinished, on_change
        self._members: dict[str, Member] = {}
        self._cpus: dict[str, float] = {}
        #: Those with room, the longest idle first, so that no report costs a look at every node.
        self._hungry: dict[Member, None] = {}
        self._worried = asyncio.Event()

    def member(self, node_id: str) -> Member:
        if node_id not in self._members:
            self._members[node_id] = Member(node_id)
        return self._members[node_id]

    def next_with_room(self) -> tuple[Member, int] | None:
        """A node and the slots that it can be given."""
        while self._hungry and self.slots_used < self.concurrency:
            member = next(iter(self._hungry))
            if member.is_ready and member.slots_used < member.share:
                free = min(member.share - member.slots_used, self.concurrency - self.slots_used)
                return member, free
            del self._hungry[member]
        return None

    def use(self, member: Member, slots: int) -> None:
        """Takes slots, or with a negative number, frees them."""
        member.slots_used += slots
        self.slots_used += slots
        self._hungry.pop(member, None)
        self._hungry[member] = None

    def resize(self, concurrency: int) -> None:
        """After a change of the concurrency, or of how many tasks there are to share out."""
        self.concurrency = concurrency
        self._apportion()

    def worry(self) -> None:
        """After a failed call: has Ray asked soon which nodes are dead."""
        self._worried.set()

    def dismiss(self, member: Member, fault: str) -> None:
        member.fault = fault
        self._apportion()

    @property
    def why_hopeless(self) -> str | None:
        """Set if there are nodes and none will do. While there are none, some may yet join."""
        if any(self._cpus.values()) and not self._usable():
            return next(self._members[node].fault for node, cpus in self._cpus.items() if cpus)
        return None

    def _usable(self) -> list[Member]:
        members = (self.member(node_id) for node_id, cpus in self._cpus.items() if cpus)
        return [member for member in members if not member.fault]

    def _apportion(self) -> None:
        usable = self._usable()
        cpus = sum(self._cpus[member.id] for member in usable)
        for member in self._members.values():
            member.share = 0
        # A small batch starts actors on only as many nodes as it can use, and not always the same.
        usable.sort(key=lambda member: (member.vigil is None, random.random()))
        wanted = min(self.concurrency, self._unfinished())
        for member in usable:
            if wanted <= 0:
                break
            member.share = math.ceil(self.concurrency * self._cpus[member.id] / cpus)
            wanted -= member.share
            self._hungry.setdefault(member)
            member.vigil = member.vigil or asyncio.create_task(self._keep_vigil(member))

    async def survey(self) -> None:
        """Follows the cluster's membership, for as long as the batch runs."""
        while True:
            known = list(self._members.values())
            self._cpus = await actors.cpus_by_node()
            for member in known:
                member.is_dead |= member.id not in self._cpus
            self._apportion()
            self._on_change()
            await asyncio.sleep(_ANXIOUS_SURVEY_S)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._worried.wait(), _SURVEY_S)
            self._worried.clear()

    async def _keep_vigil(self, member: Member) -> None:
        false_starts = 0
        while not member.is_dead and not member.fault:
            try:
                await member.actor.call("ping", _VIGIL_S if member.is_ready else 0)
            except (actors.Gone, Error) as problem:
                member.is_ready = False
                self._worried.set()
                await asyncio.sleep(false_starts * _ANXIOUS_SURVEY_S)
                false_starts += 1
                if false_starts > _FALSE_STARTS and not member.is_dead:
                    self.dismiss(member, f"runward does not start there ({problem})")
            else:
                member.is_ready, false_starts = True, 0
                self._hungry.setdefault(member)
            self._on_change()

    async def disband(self, patience_s: float) -> None:
        members = list(self._members.values())
        for member in members:
            if member.vigil:
                member.vigil.cancel()
        farewells = [
            member.actor.call("forget", member.take_spent())
            for member in members
            if member.spent and not member.is_dead
        ]
        # A node that misses this prunes those chunks in time.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*farewells, return_exceptions=True), patience_s)
