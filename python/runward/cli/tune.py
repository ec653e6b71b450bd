"""`runward tune`."""

from __future__ import annotations

from typing import Any

import click

from runward import _batches, _fields
from runward._ops import run_blocking
from runward._service import Ref
from runward.cli import common, flags, wording
from runward.cli.completion import batch_ids


@click.command()
@click.argument("work_id", metavar="BATCH[/TASK]", shell_complete=batch_ids)
@flags.options(_fields.TUNE, priority="Of a queued task. The highest starts first.")
@flags.whereabouts
@common.json_option
def tune(
    work_id: str, workspace: str | None, target: str | None, as_json: bool, **values: Any
) -> None:
    """Change a running batch: its concurrency, a task's priority, or close it.

    Nothing that runs is ended. -j 0 pauses it.
    """
    with common.open_service(workspace) as service:
        status = run_blocking(_batches.tune(service, Ref(work_id, target), flags.given(values)))
    if as_json:
        common.print_json(status.to_json())
    else:
        print(f"{wording.sentence(status)}; {status.concurrency} at once")
