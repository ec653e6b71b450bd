"""`runward down`."""

from __future__ import annotations

import click

from runward._base.ops import run_blocking
from runward._client.stacks.down import find_stack, take_down
from runward.cli import common
from runward.cli.foreground import exit_codes
from runward.cli.stack_flags import directory_option, file_option


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@directory_option
@file_option
@common.json_option
def down(names: tuple[str, ...], cwd: str | None, file: str | None, as_json: bool) -> None:
    """Stop the services that `up` started, each after those that depend on it.

    With names, stop only those and what depends on them.
    """
    with common.open_client() as client:
        project = find_stack(client, cwd, file)
        runs = run_blocking(take_down(client, project, names))

    if not runs:
        common.note(f"no {'such ' if names else ''}service of {project.root} is up")
    for name, status in runs.items():
        if as_json:
            common.print_json(status.to_json())
        else:
            print(common.visible(f"{name} {status.describe_ending()}"))
            exit_codes.warn(status)
