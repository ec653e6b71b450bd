"""`also_ended`: each host's unfinished work, and the endings that no reply has told it of."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple, cast

from runward._base.errors import Error, NotFoundError, TargetUnreachableError
from runward._base.ops import Op, deadline_after, wait_for_future
from runward._client.hints import LastReads
from runward._client.output import last_words
from runward._client.routing import Client, Ref, Wrapper, expect
from runward._client.stacks.manifest import Manifest
from runward._client.waiting import status_of
from runward._model import operations
from runward._model.operations import Operation, Reply, Request
from runward._model.results import BatchStatus, Outcome, State, Status, id_of
from runward._targets.base import Target
from runward._targets.local.changes import Changes
from runward.mcp.background import in_background
from runward.mcp.budget import clip, size_of

if TYPE_CHECKING:
    from runward._model import wire

#: Past this, the longest unseen is let go.
_MAX_WATCHED = 512
_MAX_ROWS = 5
_LINE_BYTES = 160
#: How long a reply waits for another machine. A later answer goes with a later reply.
_PATIENCE_S = 0.05

Row = dict[str, object]


class Sighting(NamedTuple):
    target: str
    attempt: int = 1


class Sightings(Wrapper):
    """Notes the work that one call started, or found unfinished."""

    def __init__(self, watcher: Watcher) -> None:
        #: That of the host which made the call.
        self.watcher = watcher
        self.work: dict[str, Sighting] = {}
        #: What a start returned in place of new work.
        self.reused: set[str] = set()
        self.stopped: set[str] = set()
        self.finished: set[str] = set()
        #: The run that has taken over each finished one's leftovers.
        self.kept: dict[str, tuple[str, Sighting]] = {}

    def dispatch(
        self,
        client: Client,
        target: Target,
        operation: Operation[Request, Reply],
        request: Request,
        proceed: Callable[[Request], Op[Reply]],
    ) -> Op[Reply]:
        asked_id = str(request.get("id"))
        if operation.makes_work:
            # Beforehand, since the call may be cancelled with the work under way.
            self.work[asked_id] = Sighting(target.name)

        try:
            reply = yield from proceed(request)
        except Error as error:
            if operation.makes_work and not isinstance(error, TargetUnreachableError):
                del self.work[asked_id]
            raise

        if status := reply.get("status"):
            if operation.makes_work and id_of(status) != asked_id:
                del self.work[asked_id]
                self.reused.add(id_of(status))
            if operation is operations.STOP:
                self.stopped.add(id_of(status))
            self._saw(status, target.name)
        elif operation is operations.LIST:
            for row in cast("wire.ListReply", reply)["items"]:
                self._listed(row, target.name)
        return reply

    def _saw(self, status: wire.Status, target: str) -> None:
        attempt = 1 if "batch_id" in status else status.get("attempt", 1)
        if status.get("state") != "finished":
            self.work[id_of(status)] = Sighting(target, attempt)
            return
        self.finished.add(id_of(status))
        self._listed(status, target)

    def _listed(self, status: wire.Status, target: str) -> None:
        if kept := status.get("leftovers_run_id"):
            self.kept[id_of(status)] = str(kept), Sighting(target)


class _Ending(NamedTuple):
    row: Row
    #: What is to be watched from here on: its next attempt, or its kept leftovers.
    successors: dict[str, Sighting]


class Watcher:
    """What one MCP host has been shown. It lasts as long as the server."""

    def __init__(self, stack_workspace: str | None = None) -> None:
        self.last_reads = LastReads()
        self._stack_workspace = stack_workspace
        #: The runs of that workspace's stack, as of the manifest with this stamp.
        self._services: set[str] = set()
        self._stamp: object = None
        #: Those of them that have not yet been considered for watching.
        self._new_services: list[str] = []
        self._watched: dict[str, Sighting] = {}
        #: Leftovers that have been watched. Another look at their origin must not begin that again.
        self._followed: deque[str] = deque(maxlen=_MAX_WATCHED)
        #: Spares each reply a look at the local work that has not changed.
        self._changes = Changes()
        self._remote: dict[tuple[str, Sighting], Future[_Ending | None]] = {}

    def note(self, sightings: Sightings, reply: Mapping[str, object]) -> None:
        """Watches what a call saw, except what its reply shows to be over."""
        shown = dict(_statuses_in(reply))
        for work_id, sighting in sightings.work.items():
            earlier = self._watched.pop(work_id, sighting)
            self._watched[work_id] = sighting if work_id in shown else earlier

        for origin, (work_id, sighting) in sightings.kept.items():
            is_ours = origin in sightings.finished or origin in self._watched
            if is_ours and work_id not in self._followed:
                self._followed.append(work_id)
                self._watched.setdefault(work_id, sighting)

        # A reply may only count what the call stopped, and a batch's end is that of its tasks.
        over = {work_id for work_id, status in shown.items() if status["state"] == "finished"}
        if reply:
            over |= sightings.stopped & sightings.finished
        tasks = [each for each in self._watched if "/" in each and each.partition("/")[0] in over]
        for work_id in (*over, *tasks):
            self._watched.pop(work_id, None)
        for work_id in list(self._watched)[:-_MAX_WATCHED]:
            del self._watched[work_id]

    def also_ended(self, client: Client, room: int, known: Collection[str]) -> Op[Row]:
        """Fields for a reply. Endings that do not fit in `room` bytes are kept for the next.

        `known` is the work that the call itself has found finished.
        """
        # A stack that cannot be seen at present is no fault of the call being answered.
        with contextlib.suppress(Error):
            yield from self._watch_stack(client, known)
        if room < 0:
            return {}

        found = yield from self._look(client)
        rows: list[Row] = []
        # Another call may have told of one while this one looked.
        news = [each for each in found if self._watched.get(each[0]) == each[1]]
        for work_id, _, ending in news[:_MAX_ROWS]:
            if (room := room - size_of(ending.row) - 2) < 0:
                break
            rows.append(ending.row)
            del self._watched[work_id]
            self._watched |= ending.successors
            self._followed.extend(ending.successors.keys() - {work_id})

        fields = {"also_ended": rows, "also_ended_more": len(news) - len(rows)}
        return {name: value for name, value in fields.items() if value}

    def _watch_stack(self, client: Client, known: Collection[str]) -> Op[None]:
        """Watches the services of the project's stack, whoever has brought it up."""
        manifest = Manifest(client.within(self._stack_workspace))
        if (stamp := manifest.stamp()) != self._stamp:
            run_ids = [each.run_ids[-1] for each in manifest.read_up().values() if each.run_ids]
            considered = self._services.difference(self._new_services)
            self._new_services = [run_id for run_id in run_ids if run_id not in considered]
            self._services, self._stamp = set(run_ids), stamp

        for run_id in tuple(self._new_services):
            # `up` notes a run before it starts it, so one that is not found is tried again.
            with contextlib.suppress(NotFoundError):
                if run_id not in self._watched and run_id not in known:
                    status = expect(Status, (yield from status_of(client, Ref(run_id, "local"))))
                    if run_id in self._new_services and (sighting := _first_sighting(status)):
                        self._watched.setdefault(run_id, sighting)
                self._new_services = [each for each in self._new_services if each != run_id]

    def _look(self, client: Client) -> Op[list[tuple[str, Sighting, _Ending]]]:
        unchanged = self._changes.unchanged()
        for work_id in unchanged - self._watched.keys():
            self._changes.forget(work_id)
        watched = [each for each in self._watched.items() if each[0] not in unchanged]

        self._remote = {
            (work_id, seen): self._remote.get((work_id, seen))
            or in_background(_ending_of(client, work_id, seen))
            for work_id, seen in watched
            if seen.target != "local"
        }
        found, until = [], deadline_after(_PATIENCE_S)
        for work_id, seen in watched:
            try:
                ending = None
                if seen.target == "local":
                    ending = yield from self._look_here(client, work_id, seen)
                elif (asked := self._remote.get((work_id, seen))) and (
                    yield from wait_for_future(asked, until)
                ):
                    self._remote.pop((work_id, seen), None)
                    ending = asked.result()
            except NotFoundError:
                self._watched.pop(work_id, None)
            except Error:
                # It cannot be seen at present, which is no fault of the call being answered.
                continue
            if ending is not None:
                found.append((work_id, seen, ending))
        return found

    def _look_here(self, client: Client, work_id: str, seen: Sighting) -> Op[_Ending | None]:
        """Stays subscribed only to work that has no news, so that untold news is found again."""
        has_no_news = False
        try:
            self._changes.subscribe(client.registry.local.core, client.scope, work_id)
            ending = yield from _ending_of(client, work_id, seen)
            has_no_news = ending is None
            return ending
        finally:
            if not has_no_news:
                self._changes.forget(work_id)


def _first_sighting(service: Status) -> Sighting | None:
    """From where to watch it. If its latest ending was a crash, that is still news to the host."""
    if service.state is State.FINISHED:
        has_crashed = not service.success and service.outcome is not Outcome.STOPPED
        return Sighting("local", service.attempt) if has_crashed else None

    was_stopped = service.previous_outcome in (None, Outcome.STOPPED)
    has_crashed = not was_stopped and service.previous_exit_code != 0
    return Sighting("local", service.attempt - 1 if has_crashed else service.attempt)


def _statuses_in(reply: Mapping[str, object]) -> Iterator[tuple[str, Mapping[str, object]]]:
    rows = (value for value in reply.values() if isinstance(value, list))
    for each in (reply, *itertools.chain.from_iterable(rows)):
        if isinstance(each, Mapping) and (work_id := each.get("run_id") or each.get("batch_id")):
            # The `execute` set has its own word for a state.
            is_over = each.get("status") in ("completed", "failed", "cancelled")
            if is_over or "state" in each:
                yield str(work_id), {"state": "finished"} if is_over else each


def _ending_of(client: Client, work_id: str, seen: Sighting) -> Op[_Ending | None]:
    status = yield from status_of(client, Ref(work_id, seen.target))
    is_over = status.state is State.FINISHED
    if isinstance(status, BatchStatus):
        names = ("batch_id", "name", "outcome", "succeeded", "failed")
        return _Ending(_pick(status, *names), {}) if is_over else None
    if not is_over and status.attempt <= seen.attempt:
        return None

    successors = {}
    if is_over:
        row = _pick(status, "run_id", "name", "outcome", "exit_code", "signal", "leftovers_run_id")
        if status.leftovers_run_id:
            successors[status.leftovers_run_id] = Sighting(seen.target)
    else:
        row = _pick(status, "run_id", "name", "state", "attempt", "changed", "awaits_change")
        successors[work_id] = Sighting(seen.target, status.attempt)
        # A restart for an edit is no failure, and the attempt before it had no last words.
        if status.changed and status.previous_outcome == "stopped":
            return _Ending(row, successors)
        row |= {"outcome": status.previous_outcome, "exit_code": status.previous_exit_code}
    line = yield from last_words(client, status)
    row["last_line"] = line and clip(line, _LINE_BYTES)
    row["error"] = status.error and clip(status.error, _LINE_BYTES)
    return _Ending({name: value for name, value in row.items() if value is not None}, successors)


def _pick(status: Status | BatchStatus, *names: str) -> Row:
    whole = status.to_json()
    return {name: whole[name] for name in names if name in whole}
