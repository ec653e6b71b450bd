"""`runward ps`."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Mapping, Sequence

import click

from runward import _elsewhere, _fields
from runward._details import with_details
from runward._errors import Error, TargetUnreachableError
from runward._ops import Op, run_blocking
from runward._results import BatchStatus, Process, Status
from runward._service import Ref, S, Service
from runward.cli import common, flags, wording
from runward.cli.completion import work_ids
from runward.cli.work_table import command, elapsed, print_work

_RECENT = 50
_PAGE = 1000


@click.command()
@click.argument("work_id", metavar="[ID]", required=False, shell_complete=work_ids)
@flags.options(
    _fields.table(
        _fields.LIST["state"],
        _fields.LIST["limit"],
        _fields.TASK_FILTER,
        _fields.WORKSPACE,
        _fields.TARGET,
    ),
    filter="With a batch's ID: only the tasks under this count.",
    workspace="List this workspace.",
    target="List this target (default local).",
)
@click.option("-a", "--all", "no_limit", is_flag=True, help="Old finished work too.")
@click.option("--all-workspaces", is_flag=True, help="Every workspace that this machine knows.")
@click.option("--all-targets", is_flag=True, help="Every target in the settings.")
@click.option("-q", "--quiet", is_flag=True, help="Print only the ids.")
@common.json_option
def ps(
    work_id: str | None,
    state: str | None,
    limit: int | None,
    filter: str | None,
    workspace: str | None,
    target: str | None,
    no_limit: bool,
    all_workspaces: bool,
    all_targets: bool,
    quiet: bool,
    as_json: bool,
) -> None:
    """List runs and batches, newest first.

    These are the latest 50, and all that are unfinished. With the ID of a batch, list its tasks.
    With that of a run, list its live processes.
    """
    _fields.check_all(_fields.LIST, {"limit": limit})
    if (state and work_id) or (filter and not work_id):
        raise click.UsageError("--state narrows the list of work, and --filter a batch's tasks.")
    is_complete = True
    elsewhere: Counter[str] = Counter()
    with common.open_service(workspace) as service:
        found: list[Status | BatchStatus] = []
        if work_id is None:
            for name in service.registry.names() if all_targets else [target]:
                try:
                    workspaces: Sequence[str | None] = [None]
                    if all_workspaces:
                        workspaces = run_blocking(_elsewhere.all_workspaces(service, name))
                    for each in map(service.within, workspaces):
                        found += run_blocking(_select(each, name, state, limit, no_limit))
                    if not all_workspaces:
                        with contextlib.suppress(TargetUnreachableError):
                            elsewhere.update(
                                run_blocking(_elsewhere.unfinished_elsewhere(service, name))
                            )
                except Error as error:
                    if not all_targets:
                        raise
                    common.print_error(error)
                    is_complete = False
            found = _newest_first(found)[:limit]
            if as_json or not quiet:
                found = run_blocking(with_details(service, found))
        elif isinstance(work := run_blocking(service.status(Ref(work_id, target))), Status):
            _print_processes(run_blocking(service.processes(Ref.of(work))), quiet, as_json)
            return
        else:
            found += run_blocking(_list_tasks(service, Ref.of(work), filter, limit))
    if as_json:
        common.print_json([each.to_json() for each in found])
    elif quiet:
        sys.stdout.writelines(f"{each.id}\n" for each in found)
    elif work_id is None:
        print_work(found, all_workspaces, all_targets)
    else:
        rows = [[each.id, wording.brief(each), elapsed(each), command(each)] for each in found]
        common.print_table(("ID", "STATUS", "TIME", "COMMAND"), rows)
    note_elsewhere(elsewhere, "lists")
    if not is_complete:
        raise SystemExit(1)


def note_elsewhere(counts: Mapping[str, int], verb: str) -> None:
    if counts:
        sys.stdout.flush()
        names = ", ".join(sorted(counts)[:3]) + (", ..." if len(counts) > 3 else "")
        total = sum(counts.values())
        common.note(
            f"{total} unfinished in other workspaces ({names}); --all-workspaces {verb} them"
        )


def list_work(
    service: Service, target: str | None, state: str | None, limit: int | None
) -> Op[list[Status | BatchStatus]]:
    """Runs and batches together, newest first."""
    runs = yield from _list_kind(service, Status, target, state, limit)
    batches = yield from _list_kind(service, BatchStatus, target, state, limit)
    return _newest_first([*runs, *batches])[:limit]


def _list_kind(
    service: Service, kind: type[S], target: str | None, state: str | None, limit: int | None
) -> Op[list[S]]:
    found: list[S] = []
    query = {"state": state, "limit": min(limit or _PAGE, _PAGE)}
    while True:
        page = yield from service.listing(kind, query, target)
        found += page.items
        if page.cursor is None or (limit and len(found) >= limit):
            return found
        query["cursor"] = page.cursor


def _select(
    service: Service, target: str | None, state: str | None, limit: int | None, no_limit: bool
) -> Op[list[Status | BatchStatus]]:
    if limit or no_limit or state not in (None, "finished"):
        return (yield from list_work(service, target, state, limit))
    found = yield from list_work(service, target, state, _RECENT)
    if state is None and len(found) == _RECENT:
        # A server that has run for a week must not be pushed out of sight by short jobs.
        listed = {each.id for each in found}
        unfinished = yield from list_work(service, target, "unfinished", None)
        found += [each for each in unfinished if each.id not in listed]
    return found


def _newest_first(work: list[Status | BatchStatus]) -> list[Status | BatchStatus]:
    return sorted(work, key=lambda each: each.created_at, reverse=True)


def _list_tasks(
    service: Service, ref: Ref, tally: str | None, limit: int | None
) -> Op[list[Status]]:
    tasks: list[Status] = []
    start, more = 0, True
    while more and len(tasks) != limit:
        room = _PAGE if limit is None else min(limit - len(tasks), _PAGE)
        page = yield from service.tasks(
            ref, start=start, limit=room, tallies=[tally] if tally else ()
        )
        tasks += page.tasks
        start, more = page.next, page.more
    return tasks


def _print_processes(processes: Sequence[Process], quiet: bool, as_json: bool) -> None:
    if as_json:
        common.print_json([process.to_json() for process in processes])
    elif quiet:
        sys.stdout.writelines(f"{process.pid}\n" for process in processes)
    else:
        rows = [
            [
                str(process.pid),
                str(process.parent_pid),
                wording.duration(process.cpu_s),
                wording.size(process.rss_bytes),
                process.command,
            ]
            for process in processes
        ]
        common.print_table(("PID", "PARENT", "CPU", "MEMORY", "COMMAND"), rows)
