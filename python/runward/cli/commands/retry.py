"""`runward retry`."""

from __future__ import annotations

import json
from typing import Any, NoReturn

import click

from runward._base.errors import ConflictError
from runward._base.ops import Op, run_blocking
from runward._client.batches import retry_batch
from runward._client.routing import Client, Ref
from runward._client.runs import restart_run
from runward._client.waiting import status_of
from runward._model.fields import RETRY, RUN, TALLIES, check_all
from runward._model.results import BatchStatus, State, Status
from runward.cli import common, flags
from runward.cli.batch.changes import find
from runward.cli.batch.rounds import (
    LIFETIME_HELP,
    Round,
    Showing,
    conduct,
    settle_detached,
    showing_options,
)
from runward.cli.batch.task_output import all_tasks, json_with_output
from runward.cli.completion import work_ids
from runward.cli.foreground import exit_codes, streams
from runward.cli.foreground.interrupts import ForegroundSignals
from runward.cli.render import gaps

_FIELDS = {name: field for name, field in RETRY.items() if name != "tasks"}
_UNSUCCESSFUL = [tally for tally in TALLIES if tally != "succeeded"]


@click.command()
@click.argument("batch_id", metavar="ID", shell_complete=work_ids)
@showing_options
@flags.options(_FIELDS, lifetime=LIFETIME_HELP)
@flags.whereabouts
def retry(batch_id: str, workspace: str | None, target: str | None, **values: Any) -> NoReturn:
    """Run again what did not succeed: a batch's tasks, one BATCH/TASK, or a run.

    It must be finished, and gets this command's environment. A batch keeps its id.
    """
    given, showing = flags.take(values, _FIELDS), Showing.take(values)
    check_all(_FIELDS, given)
    with common.open_client(workspace) as client:
        found = run_blocking(status_of(client, Ref(batch_id, target)))
        if isinstance(found, Status) and found.success:
            common.note(f"{found.id} has succeeded, so there is nothing to retry")
            raise SystemExit(0)

        if isinstance(found, Status) and found.index is None:
            raise SystemExit(_retry_run(client, found, given, showing))
        round = _next_round(client, found, given, showing)
        fields = flags.given({"lifetime": given.get("lifetime"), "target": found.target})
        raise SystemExit(conduct(client, round, fields, showing))


def _next_round(
    client: Client, found: Status | BatchStatus, given: dict[str, Any], showing: Showing
) -> Round:
    def begin(lifetime: str, spool: bool) -> Op[BatchStatus]:
        order = RETRY.pick({**given, "lifetime": lifetime})
        return retry_batch(client, Ref.of(before), order, spool=spool)

    if isinstance(found, Status):
        batch_id, _, name = found.id.partition("/")
        before, given = (
            find(client, batch_id, found.target),
            {**given, "tasks": [name]},
        )
        return Round(begin, before, {found.index}, before.total - before.succeeded - 1)

    before = found
    if showing.keep_order:
        # In input order, those that succeeded earlier would come up too.
        return Round(
            begin, before, {task.index for task in all_tasks(client, before, _UNSUCCESSFUL)}
        )
    return Round(begin, before)


def _retry_run(client: Client, run: Status, given: dict[str, Any], showing: Showing) -> int:
    if run.state is not State.FINISHED:
        raise ConflictError(f"{run.id} is not finished", "`runward restart` begins it again now.")
    if others := given.keys() - {"timeout_s", "lifetime"}:
        flag = f"--{min(others).replace('_', '-')}"
        raise click.UsageError(f"{flag} is for a batch, and {run.id} is a run.")

    def begin(lifetime: str) -> Status:
        changes = check_all(RUN, {**given, "lifetime": lifetime})
        spool = not showing.detach
        return run_blocking(restart_run(client, Ref.of(run), {}, changes, spool=spool))

    if showing.detach:
        settle_detached(given)
        status = begin("detached")
        print(json.dumps(status.to_json()) if showing.as_json else status.id)
        return 0

    with ForegroundSignals(client, {**given, "target": run.target}) as signals:
        status = begin(signals.lifetime)
        signals.apply_to(status)
        sinks = {} if showing.as_json else {name: streams.own(name) for name in streams.DESCRIPTORS}
        status = run_blocking(streams.follow(client, status, sinks, {}, spool=True))
    if showing.as_json:
        common.print_json(json_with_output(client, status, spool=True))
    exit_codes.explain(status)
    return gaps.amend(exit_codes.exit_code(status))
