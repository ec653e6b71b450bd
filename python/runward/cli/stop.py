"""`runward stop`."""

from __future__ import annotations

import dataclasses
from typing import Any, NoReturn

import click

from runward import _fields
from runward._elsewhere import unfinished_elsewhere
from runward._errors import Error
from runward._ops import run_blocking
from runward._results import State, Status
from runward._service import Ref
from runward.cli import common, endings, flags, wording
from runward.cli.completion import work_ids
from runward.cli.ps import list_work, note_elsewhere
from runward.cli.wait import await_each


@click.command()
@click.argument("ids", metavar="ID...", nargs=-1, shell_complete=work_ids)
@click.option("--all", "everything", is_flag=True, help="All unfinished work of the workspace.")
@click.option("--all-workspaces", is_flag=True, help="All unfinished work of every workspace.")
@flags.options(_fields.STOP)
@flags.whereabouts
@common.json_option
def stop(
    ids: tuple[str, ...],
    everything: bool,
    all_workspaces: bool,
    workspace: str | None,
    target: str | None,
    as_json: bool,
    **values: Any,
) -> NoReturn:
    """End runs, tasks or batches, with all their descendants.

    Exit code 0 means that all of them are finished. Otherwise the stop goes on without us.
    """
    everything = everything or all_workspaces
    if all_workspaces and workspace is not None:
        raise click.UsageError("Give either --workspace or --all-workspaces.")
    if bool(ids) == everything:
        raise click.UsageError("Give either the ids to stop, or --all.")
    order = _fields.check_all(_fields.STOP, values)
    if "idempotency_key" in order and len(ids) != 1:
        raise click.UsageError("A key stands for one stop: give one ID.")
    grace_s = order.get("grace_s", _fields.DEFAULT_GRACE_S)
    with common.open_service(workspace) as service:
        refs = [Ref(each, target) for each in ids]
        if everything:
            elsewhere = run_blocking(unfinished_elsewhere(service, target))
            work = []
            for name in (None, *(elsewhere if all_workspaces else ())):
                work += run_blocking(list_work(service.within(name), target, "unfinished", None))
            if not all_workspaces:
                note_elsewhere(elsewhere, "stops")
            # Queues go first, or they would move up as running work makes room.
            work.sort(key=lambda each: (each.state is not State.QUEUED, isinstance(each, Status)))
            refs = [Ref.of(each) for each in work]
        # All are told before any is waited for, and one bad id spares none of the others.
        results = []
        for ref in refs:
            try:
                results.append(run_blocking(service.stop(ref, {**order, "grace_s": 0})))
            except Error as error:
                common.print_error(error)
        pending = [at for at, result in enumerate(results) if not result.acknowledged]
        awaited = await_each(service, [Ref.of(results[at].status) for at in pending], grace_s)
        for at, status in zip(pending, run_blocking(awaited), strict=True):
            is_finished = status.state is State.FINISHED
            results[at] = dataclasses.replace(results[at], status=status, acknowledged=is_finished)
    for result in results:
        if as_json:
            common.print_json(result.to_json())
        elif not result.acknowledged:
            common.note(f"{result.status.id} is still stopping; --kill-after-s 0 kills it at once")
        else:
            unchanged = "" if result.was_running else " (it had finished already)"
            print(common.visible(wording.sentence(result.status)) + unchanged)
            endings.warn(result.status)
    raise SystemExit(0 if sum(result.acknowledged for result in results) == len(refs) else 1)
