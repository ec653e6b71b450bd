"""Lists of runs and batches, of a batch's tasks, and of a run's processes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from runward._base.errors import InvalidArgumentError
from runward._base.ops import Op
from runward._client.routing import Client, Ref, S, expect
from runward._client.waiting import status_of
from runward._model import operations
from runward._model.fields import LIST, TASK_FILTER, UNFINISHED
from runward._model.results import (
    BatchStatus,
    Page,
    Process,
    Status,
    TaskPage,
    from_wire,
    status_from_wire,
)

if TYPE_CHECKING:
    from runward._model import shapes, wire


Work: TypeAlias = Status | BatchStatus
W = TypeVar("W", bound=Work)

#: How many a list shows of finished work, unless its caller gives a limit.
RECENT = 50
_PAGE = 1000


def page_of_work(
    client: Client,
    kind: type[S],
    given: shapes.List,
    target: str | None = None,
    *,
    finished_commands: int | None = None,
) -> Op[Page[S]]:
    """A page of the workspace's runs (`Status`) or batches on one target, newest first.

    With `finished_commands`, the page has that many finished commands of `runward-shell` beside
    its limit, and leaves out the rest of them.
    """
    checked = LIST.check(given)
    state = checked.get("state")
    states = UNFINISHED if state == "unfinished" else [state] if state else []
    chosen = client.target(target)
    limit = checked.get("limit", RECENT)
    request: wire.List = {"batches": kind is BatchStatus, "states": states, "limit": limit}
    if "name" in checked:
        request["name"] = checked["name"]
    if "cursor" in checked:
        request["cursor"] = checked["cursor"]
    if finished_commands is not None:
        request["finished_commands"] = finished_commands

    reply = yield from client.dispatch(chosen, operations.LIST, request)
    items = [expect(kind, status_from_wire(item, chosen.name)) for item in reply["items"]]
    return Page(items, reply["cursor"])


def page_of_tasks(
    client: Client,
    ref: Ref,
    *,
    start: int | None = None,
    limit: int = 1000,
    tallies: Sequence[str] = (),
    as_finished: bool = False,
    attempted: bool = False,
    printed: bool = False,
    remembered: bool = False,
    with_output: bool = False,
) -> Op[TaskPage]:
    """A page of a batch's tasks, in input order.

    With `as_finished` it has only finished tasks, in the order in which they finished. Tasks that
    succeeded before a retry then come first, and a `start` of None skips them.

    With `attempted`, a target may leave out the tasks that ended in the queue. With `printed`, it
    may leave out the tasks that ended with no output. With `remembered`, it leaves out those that
    have been forgotten. With `with_output`, the page may have the short outputs.
    """
    request: wire.Tasks = {
        "id": ref.id,
        "start": start,
        "limit": limit,
        "tallies": [TASK_FILTER.check(tally) for tally in tallies],
        "as_finished": as_finished,
        "attempted": attempted,
        "printed": printed,
        "remembered": remembered,
        "with_output": with_output,
    }
    reply, target = yield from client.ask(ref, operations.TASKS, request)
    status = expect(BatchStatus, status_from_wire(reply["status"], target))
    tasks = [from_wire(Status, task, target=target) for task in reply["tasks"]]
    outputs = {
        task_id: [text.encode("utf-8", "surrogateescape") for text in texts]
        for task_id, texts in reply.get("outputs", {}).items()
    }
    return TaskPage(status, tasks, reply["next"], reply["more"], outputs)


def list_processes(client: Client, ref: Ref) -> Op[list[Process]]:
    status = expect(Status, (yield from status_of(client, ref)))
    request: wire.About = {"id": status.id}
    reply, _ = yield from client.ask(Ref.of(status), operations.PROCESSES, request)
    return [from_wire(Process, each, run_id=status.run_id) for each in reply["processes"]]


def is_shell_command(work: Work) -> bool:
    return isinstance(work, Status) and work.shell_host is not None


def newest_first(work: Iterable[W]) -> list[W]:
    return sorted(work, key=lambda each: each.created_at, reverse=True)


def list_kind(
    client: Client,
    kind: type[S],
    target: str | None,
    state: str | None,
    limit: int | None = None,
) -> Op[list[S]]:
    """The workspace's runs (`Status`) or batches, newest first. With no limit, all of them."""
    found: list[S] = []
    query = LIST.pick({"state": state, "limit": _PAGE if limit is None else limit})
    while True:
        page = yield from page_of_work(client, kind, query, target)
        found += page.items
        if page.cursor is None or (limit is not None and len(found) >= limit):
            return found[:limit]
        query["cursor"] = page.cursor


def list_work(
    client: Client, target: str | None, state: str | None, limit: int | None = None
) -> Op[list[Work]]:
    """Runs and batches together, newest first."""
    runs = yield from list_kind(client, Status, target, state, limit)
    batches = yield from list_kind(client, BatchStatus, target, state, limit)
    work: list[Work] = [*runs, *batches]
    return newest_first(work)[:limit]


def list_current(
    client: Client, kind: type[S], target: str | None, state: str | None, recent: int = RECENT
) -> Op[list[S]]:
    """The `recent` newest, and all that are unfinished.

    A server that has run for a week must not be pushed out of sight by short jobs. Commands of
    `runward-shell` are counted apart, since an agent runs hundreds.
    """
    if state not in (None, "finished"):
        return (yield from list_kind(client, kind, target, state))

    query = LIST.pick({"state": state, "limit": recent})
    page = yield from page_of_work(client, kind, query, target, finished_commands=recent)
    found = list(page.items)
    if state is None and page.cursor is not None:
        listed = {each.id for each in found}
        unfinished = yield from list_kind(client, kind, target, "unfinished")
        found += [each for each in unfinished if each.id not in listed]
    return newest_first(found)


def list_newest(
    client: Client, kind: type[S], target: str | None, state: str | None, limit: int | None
) -> Op[list[S]]:
    """The `limit` newest, or with no limit those of `list_current`."""
    if limit is None:
        return list_current(client, kind, target, state)
    return list_kind(client, kind, target, state, limit)


def list_tasks(
    client: Client, batch: Ref, tallies: Sequence[str] = (), limit: int | None = None
) -> Op[list[Status]]:
    """A batch's tasks in input order, or only those under the counts that `tallies` names."""
    tasks: list[Status] = []
    start, more = 0, True
    while more and len(tasks) != limit:
        room = _PAGE if limit is None else min(limit - len(tasks), _PAGE)
        page = yield from page_of_tasks(client, batch, start=start, limit=room, tallies=tallies)
        tasks += page.tasks
        start, more = page.next, page.more
    return tasks


def unfinished_elsewhere(client: Client, target: str | None) -> Op[dict[str, int]]:
    """How many runs and batches each other workspace of the target has unfinished, if any."""
    request: wire.List = {
        "batches": True,
        "states": ["stopping"],
        "limit": 1,
        "count_elsewhere": True,
    }
    chosen = client.registry.get(target or "local")
    reply = yield from client.dispatch(chosen, operations.LIST, request)
    return reply.get("elsewhere", {})


def all_workspaces(client: Client, target: str | None) -> Op[list[str]]:
    """The workspaces that this machine knows, or that have unfinished work on the target."""
    busy = yield from unfinished_elsewhere(client, target)
    return sorted({client.scope["workspace"], *client.registry.local.workspaces(), *busy})


def page_of_all(
    client: Client, kind: type[S], given: shapes.List, target: str | None
) -> Op[Page[S]]:
    """`page_of_work` over every workspace. The cursor is when the next item was created."""
    cursor, limit = given.get("cursor"), given.get("limit") or RECENT
    if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 20):
        hint = "Repeat the call that gave it, or pass none to start again."
        raise InvalidArgumentError(f"{cursor!r:.80} is not a cursor of all workspaces", hint)
    newest_us = int(cursor) if cursor else math.inf

    found: list[S] = []
    for workspace in (yield from all_workspaces(client, target)):
        query: shapes.List = {**given, "cursor": None, "limit": limit + 1}
        enough = len(found) + limit + 1
        while True:
            page = yield from page_of_work(client.within(workspace), kind, query, target)
            found += (each for each in page.items if _created_us(each) <= newest_us)
            if page.cursor is None or len(found) >= enough:
                break
            query["cursor"] = page.cursor

    found.sort(key=_created_us, reverse=True)
    return Page(found[:limit], str(_created_us(found[limit])) if len(found) > limit else None)


def _created_us(status: object) -> int:
    return int(vars(status)["created_us"])
