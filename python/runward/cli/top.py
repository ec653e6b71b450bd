"""`runward top`."""

from __future__ import annotations

import os

import click

from runward import _fields
from runward.cli import common, flags


@click.command()
@flags.options(_fields.table(_fields.WORKSPACE), workspace="Only this workspace (default all).")
def top(workspace: str | None) -> None:
    """Watch all live work, with the selected log, and keys to stop and restart.

    Leaving it with q or Ctrl-C stops nothing.
    """
    if not (os.isatty(0) and os.isatty(1)):
        raise click.UsageError("top needs a terminal. `runward ps --all-workspaces` needs none.")

    from runward.cli.dashboard.app import Dashboard
    from runward.cli.dashboard.survey import Survey

    with common.open_service(workspace) as service:
        dashboard = Dashboard(service, Survey(service))
        dashboard.run()
    raise SystemExit(dashboard.return_code)
