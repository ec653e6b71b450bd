"""One round of a batch: which task runs next, and who holds which. It does no I/O.

Each decision is put into `unwritten` as a line of the journal, and replaying those lines gives
the same state again. Beside the core's events, which it ignores, there are two of our own:
`handed` comes before a chunk leaves for its node, and `returned` takes unstarted tasks back.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from runward._fields import TALLIES
from runward._ops import Json
from runward._requests import new_id
from runward.targets.ray import store
from runward.targets.ray.plan import Plan


@dataclass(eq=False)
class Chunk:
    """Tasks that one node runs as a local batch, `width` at a time."""

    id: str
    node_id: str
    width: int
    tasks: list[int]
    #: These four are what an `Inquiry` carries.
    held: set[int] = field(default_factory=set)
    started: set[int] = field(default_factory=set)
    stops: set[tuple[int | None, float | None]] = field(default_factory=set)
    drain: bool = False

    @property
    def slots(self) -> int:
        """The most of the batch's concurrency that it can still use."""
        return min(self.width, len(self.held))


def unstarted(outcome: str, error: str | None, *, tree_clean: bool = True) -> str:
    """The members of an `ended` event that no runner wrote."""
    ended = {"outcome": outcome, "tree_clean": tree_clean, "at_us": store.now_us(), "error": error}
    return store.encode(ended)[1:-1]


class Schedule:
    def __init__(self, plan: Plan, journal: Iterable[Json]) -> None:
        self._plan = plan
        self.unwritten: list[str] = []
        #: Chunks whose nodes have something new to be told.
        self.redirected: set[Chunk] = set()
        #: Each task's final count, or None.
        self.tallies: list[str | None] = [None] * plan.total
        self.attempts = [1] * plan.total
        self.round = 0
        #: What the round's starter asked for that is not in the plan.
        self.extras: Json = {}
        self._begin_round(0)
        self._dependants: dict[int, list[int]] = defaultdict(list)
        self._unmet: dict[int, int] = {}
        #: Before this point, only tasks in `_released` can be ready.
        self._frontier = 0
        self._released: list[int] = []
        for line in journal:
            self._replay(line)
        if not self.is_closed:
            self._link()
            self._heed_failures()

    def _begin_round(self, number: int) -> None:
        for task, tally in enumerate(self.tallies if self.round else ()):
            if tally != "succeeded":
                self.tallies[task] = None
                self.attempts[task] += 1
        self.round, self.is_closed = number, False
        self._first_attempts = list(self.attempts)
        self.counts = Counter(filter(None, self.tallies))
        self.holders: dict[int, tuple[Chunk, int]] = {}
        self._running: set[int] = set()
        self._doomed: set[int] = set()
        self._halted_as: str | None = None
        self._error: str | None = None

    def _replay(self, line: Json) -> None:
        task: int = line.get("task", -1)
        match line["event"]:
            case {"opened": opened}:
                self._begin_round(line["attempt"])
                self.extras = opened["extras"]
            case {"handed": chunk}:
                self._hold(Chunk(**chunk))
            case {"returned": {"tasks": tasks}}:
                for each in tasks:
                    self._let_go(each)
            case {"started": _}:
                self._mark_started(task)
            case "stopping":
                self._doom(task, None)
            case {"ended": ended}:
                self._conclude(task, store.tally_of(ended), again=ended.get("again", False))
            case {"halted": halted}:
                self._apply_halt(halted["tally"], set(halted["except"]), halted["error"], None)
            case {"closed": _}:
                self.is_closed = True

    def _link(self) -> None:
        for task, needs in self._plan.dependencies.items():
            unmet = [each for each in needs if self.tallies[each] != "succeeded"]
            if unmet:
                self._unmet[task] = len(unmet)
            for each in unmet:
                self._dependants[each].append(task)
        # A crash may have come between a failure and the skips that follow from it.
        for task in [each for each in self._dependants if self.tallies[each]]:
            self._pass_on(task)

    @property
    def finished(self) -> int:
        return self.counts.total()

    @property
    def waiting(self) -> int:
        """Tasks that are neither over nor with a node."""
        return self._plan.total - self.finished - len(self.holders)

    @property
    def failures_left(self) -> int | None:
        """How many more failures halt the batch, if any number does."""
        limit: int | None = self._plan.options.get("max_failures")
        if limit is None or self._halted_as:
            return None
        return limit - self.counts["failed"] - self.counts["lost"]

    def summary(self) -> Json:
        counts = {tally: self.counts[tally] for tally in TALLIES}
        counts["running"] = len(self._running)
        counts["queued"] = self._plan.total - self.finished - len(self._running)
        stopped = self._halted_as == "stopped"
        return {"counts": counts, "stop_requested": stopped, "error": self._error}

    def chunks(self) -> set[Chunk]:
        return {chunk for chunk, _ in self.holders.values()}

    def _is_waiting(self, task: int) -> bool:
        return self.tallies[task] is None and task not in self.holders

    def hand_out(self, node_id: str, slots: int, most: int) -> Chunk | None:
        """A chunk of the earliest tasks whose dependencies have all succeeded."""
        tasks: list[int] = []
        while len(tasks) < most and (self._released or self._frontier < self._plan.total):
            if self._released:
                task = heapq.heappop(self._released)
            else:
                task, self._frontier = self._frontier, self._frontier + 1
            if self._is_waiting(task) and task not in self._unmet:
                tasks.append(task)
        if not tasks:
            return None
        width = min(slots, len(tasks))
        handed: Json = {"id": new_id("b"), "node_id": node_id, "width": width, "tasks": tasks}
        self.unwritten.append(store.batch_line(self.round, "handed", handed))
        return self._hold(Chunk(**handed))

    def _hold(self, chunk: Chunk) -> Chunk:
        chunk.held.update(range(len(chunk.tasks)))
        self.holders.update((task, (chunk, at)) for at, task in enumerate(chunk.tasks))
        return chunk

    def _let_go(self, task: int) -> None:
        if holder := self.holders.pop(task, None):
            chunk, position = holder
            chunk.held.discard(position)
            chunk.started.discard(position)
            self._running.discard(task)

    def _release(self, task: int) -> None:
        if task < self._frontier:
            heapq.heappush(self._released, task)

    def _note(self, task: int, event: str) -> None:
        self.unwritten.append(
            f'{{"task":{task},"attempt":{self.attempts[task]},"event":{event}}}\n'
        )

    def start(self, task: int, members: str) -> None:
        """A task that a chunk holds has started. Saying so again replaces what was said."""
        self._note(task, f'{{"started":{{{members}}}}}')
        self._mark_started(task)

    def _mark_started(self, task: int) -> None:
        chunk, position = self.holders[task]
        chunk.started.add(position)
        self._running.add(task)

    def end(self, task: int, tally: str, members: str) -> None:
        again = tally != "succeeded" and self._deserves_another_attempt(task, tally)
        if again:
            members += ',"again":true'
        self._note(task, f'{{"ended":{{{members}}}}}')
        self._conclude(task, tally, again=again)
        if not again:
            if task in self._dependants:
                self._pass_on(task)
            if tally != "succeeded":
                self._heed_failures()

    def _deserves_another_attempt(self, task: int, tally: str) -> bool:
        options = self._plan.options
        allowed: int = options.get("retries", 0)
        if tally == "lost" and options.get("retry_lost"):
            allowed = max(allowed, 1)
        elif tally != "failed":
            return False
        used = self.attempts[task] - self._first_attempts[task]
        return used < allowed and not self._is_stopped(task)

    def _is_stopped(self, task: int) -> bool:
        return self._halted_as == "stopped" or task in self._doomed

    def _is_between_attempts(self, task: int) -> bool:
        return self.attempts[task] > self._first_attempts[task]

    def _conclude(self, task: int, tally: str, *, again: bool = False) -> None:
        self._let_go(task)
        if again:
            self.attempts[task] += 1
            self._release(task)
        else:
            self.tallies[task] = tally
            self.counts[tally] += 1

    def _pass_on(self, ended: int) -> None:
        """Releases the tasks that waited for one, or skips them and theirs."""
        causes = [ended]
        for cause in causes:
            for task in filter(self._is_waiting, self._dependants.pop(cause, ())):
                if self.tallies[cause] != "succeeded":
                    reason = f'its dependency "{self._plan.name(cause)}" did not succeed'
                    self._note(task, f'{{"ended":{{{unstarted("skipped", reason)}}}}}')
                    self._conclude(task, "skipped")
                    causes.append(task)
                elif self._unmet[task] > 1:
                    self._unmet[task] -= 1
                else:
                    del self._unmet[task]
                    self._release(task)

    def take_back(self, tasks: Iterable[int]) -> None:
        """Tasks that have certainly not started go back into the queue, unless it has closed."""
        returned = []
        for task in tasks:
            if self._is_stopped(task):
                self.end(task, "stopped", unstarted("stopped", self._error))
            elif self._halted_as and not self._is_between_attempts(task):
                self.end(task, "skipped", unstarted("skipped", self._error))
            else:
                returned.append(task)
        if returned:
            self.unwritten.append(store.batch_line(self.round, "returned", {"tasks": returned}))
        for task in returned:
            self._let_go(task)
            self._release(task)

    def stop_task(self, task: int, kill_after_s: float | None) -> None:
        if task in self.holders:
            if task not in self._doomed:
                self._note(task, '"stopping"')
            self._doom(task, kill_after_s)
        elif self.tallies[task] is None:
            self.end(task, "stopped", unstarted("stopped", None))

    def _doom(self, task: int, kill_after_s: float | None) -> None:
        self._doomed.add(task)
        self._tell(*self.holders[task], kill_after_s)

    def _tell(self, chunk: Chunk, position: int | None, kill_after_s: float | None) -> None:
        if (position, kill_after_s) not in chunk.stops:
            chunk.stops.add((position, kill_after_s))
            self.redirected.add(chunk)

    def stop(self, kill_after_s: float | None, error: str | None = None) -> None:
        if self._halted_as != "stopped":
            self._halt("stopped", set(self.holders), error, kill_after_s)
        for chunk in self.chunks():
            self._tell(chunk, None, kill_after_s)

    def _heed_failures(self) -> None:
        if (left := self.failures_left) is not None and left <= 0:
            retrying = filter(self._is_between_attempts, range(self._plan.total))
            spared = {*self.holders, *filter(self._is_waiting, retrying)}
            reason = f"the batch reached max_failures ({self._plan.options['max_failures']})"
            self._halt("skipped", spared, reason, None)

    def _halt(
        self, tally: str, spared: set[int], error: str | None, kill_after_s: float | None
    ) -> None:
        halted = {"at_us": store.now_us(), "tally": tally, "except": [*spared], "error": error}
        self.unwritten.append(store.batch_line(self.round, "halted", halted))
        self._apply_halt(tally, spared, error, kill_after_s)

    def _apply_halt(
        self, tally: str, spared: set[int], error: str | None, kill_after_s: float | None
    ) -> None:
        self._halted_as, self._error = tally, self._error or error
        for task, final in enumerate(self.tallies):
            if final is None and task not in spared:
                self.tallies[task] = tally
                self.counts[tally] += 1
        for chunk in self.chunks():
            chunk.drain = True
            self.redirected.add(chunk)
            if tally == "stopped":
                self._tell(chunk, None, kill_after_s)
