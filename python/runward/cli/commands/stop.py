"""`runward stop`."""

from __future__ import annotations

from typing import Any, NoReturn

import click

from runward._base.errors import Error
from runward._base.ops import run_blocking
from runward._client import listing
from runward._client.namesakes import earlier_with_leftovers
from runward._client.routing import Client, Ref
from runward._client.stopping import Stopped, stop_many
from runward._model import fields
from runward._model.results import BatchStatus
from runward.cli import common, flags, names
from runward.cli.completion import work_ids
from runward.cli.foreground import exit_codes
from runward.cli.render import wording
from runward.cli.render.elsewhere import count_elsewhere, note_elsewhere


@click.command()
@click.argument("ids", metavar="ID...", nargs=-1, shell_complete=work_ids)
@click.option(
    "--all",
    "everything",
    is_flag=True,
    help="Stop all unfinished work of this project and of `default`.",
)
@click.option("--all-workspaces", is_flag=True, help="Stop all unfinished work of every workspace.")
@flags.options(fields.STOP)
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
    order = fields.STOP.pick(values)
    checked = fields.STOP.check(order)
    if "idempotency_key" in checked and len(ids) != 1:
        raise click.UsageError("A key stands for one stop: give one ID.")
    key = checked.get("idempotency_key")
    grace_s = checked.get("grace_s", fields.DEFAULT_GRACE_S)

    with common.open_client(workspace) as client:
        if key is None:
            ids = names.with_replicas(client, ids, target)
        refs = [Ref(each, target) for each in ids] or _unfinished(client, target, all_workspaces)
        stopping = stop_many(client, refs, order, grace_s=grace_s, key_of=lambda _: key)
        results = run_blocking(stopping)

        earlier = []
        for given, result in zip(ids, results, strict=False):
            if not isinstance(result, Error):
                earlier += run_blocking(earlier_with_leftovers(client, given, result.status))
        results += run_blocking(stop_many(client, earlier, order, grace_s=grace_s))

    for result in results:
        if isinstance(result, Error):
            common.print_error(result)
        elif as_json:
            common.print_json(result.to_json())
        elif not result.acknowledged:
            common.note(f"{result.status.id} is still stopping; --kill-after-s 0 kills it at once")
        else:
            print(common.visible(wording.sentence(result.status)) + _effect(result))
            exit_codes.warn(result.status)
    is_done = all(not isinstance(result, Error) and result.acknowledged for result in results)
    raise SystemExit(0 if is_done else 1)


def _effect(result: Stopped) -> str:
    """What the stop did, where the outcome of the work does not show it."""
    if not result.was_running:
        return " (it had finished already)"
    status = result.status
    has_kept = status.leftovers_kept if isinstance(status, BatchStatus) else status.leftovers_run_id
    return " (what it left running has been stopped)" if has_kept else ""


def _unfinished(client: Client, target: str | None, all_workspaces: bool) -> list[Ref]:
    workspaces = names.in_reach(client)
    if all_workspaces:
        workspaces = list(dict.fromkeys([*workspaces, *count_elsewhere(client, target, ())]))

    work = []
    for scope in map(client.within, workspaces):
        work += run_blocking(listing.list_work(scope, target, "unfinished"))
    if not all_workspaces:
        note_elsewhere(count_elsewhere(client, target, workspaces), "stops")
    return [Ref.of(each) for each in work]
