"""`runward top`."""

from __future__ import annotations

import os

import click

from runward._model import fields
from runward.cli import common, flags


@click.command()
@flags.options(fields.table(fields.WORKSPACE), workspace="Only this workspace (default all).")
def top(workspace: str | None) -> None:
    """Watch all live work, with the selected log, and keys to stop and restart.

    Press / to search, and ? for all the keys. Leaving it with q or Ctrl-C stops nothing.
    """
    if not (os.isatty(0) and os.isatty(1)):
        raise click.UsageError("top needs a terminal. `runward ps --all-workspaces` needs none.")

    from runward.cli.top.app import Dashboard
    from runward.cli.top.survey import Survey

    with common.open_client(workspace) as client:
        dashboard = Dashboard(client, Survey(client))
        dashboard.run()
    raise SystemExit(dashboard.return_code)
