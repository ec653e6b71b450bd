"""`runward prune`."""

from __future__ import annotations

from typing import Any

import click

from runward import _fields
from runward._ops import run_blocking
from runward.cli import common, flags, wording


@click.command()
@flags.options(_fields.PRUNE)
@common.json_option
def prune(as_json: bool, **policy: Any) -> None:
    """Remove old finished work from this machine, output first.

    This also happens by itself. Unfinished work is never touched. To remove all finished work,
    give --older-than 0 --keep-status 0.
    """
    with common.open_service() as service:
        pruned = run_blocking(service.prune(policy))
    if as_json:
        common.print_json(pruned.to_json())
        return
    for warning in pruned.warnings:
        common.note(warning)
    print(
        f"{'Would remove' if policy['dry_run'] else 'Removed'} "
        f"{wording.counted(pruned.removed, 'record')} and the output of {pruned.outputs_removed:,} "
        f"more: {wording.size(pruned.freed_bytes)}, leaving {wording.size(pruned.remaining_bytes)}."
    )
