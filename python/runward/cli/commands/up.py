"""`runward up`."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from typing import NoReturn

import click

from runward._base.errors import Error
from runward._base.ops import run_blocking
from runward._client.project import find_project, project_of_file
from runward._client.stacks.readiness import Standing, await_all
from runward._client.stacks.up import Submitted, submit
from runward._client.waiting import status_of
from runward._model import fields
from runward.cli import common, flags
from runward.cli.foreground import exit_codes
from runward.cli.stack_flags import directory_option, file_option


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@directory_option
@file_option
@flags.options(
    fields.table(fields.WAITS["wait_s"]), wait_s="Wait only this long, then exit with 124."
)
@click.option("-f", "--follow", is_flag=True, help="Stay, and print the output of all of them.")
@common.json_option
def up(
    names: tuple[str, ...],
    cwd: str | None,
    file: str | None,
    wait_s: float | None,
    follow: bool,
    as_json: bool,
) -> NoReturn:
    """Start the services of the project's stack, and wait until they are ready.

    The file is runward.toml, Procfile.dev or Procfile, whichever comes first. With names, start
    only those and what they depend on. What runs unchanged is left alone, and what has changed is
    started anew. Interrupting this leaves the stack up: `down` ends it.
    """
    fields.check_all(fields.WAITS, {"wait_s": wait_s})
    if follow and (as_json or wait_s is not None):
        raise click.UsageError("--follow goes with neither --json nor --wait-s.")

    with common.open_client() as client:
        project = find_project(cwd) if file is None else project_of_file(cwd, file)
        stack = run_blocking(submit(client, project, names))
        _announce(stack)
        try:
            standings = _follow(stack) if follow else _await(stack, wait_s, as_json)
        except KeyboardInterrupt:
            common.note("the stack stays up; `runward down` ends it")
            raise

    if any(each.has_failed for each in standings):
        raise SystemExit(1)
    raise SystemExit(0 if all(each.is_up for each in standings) else exit_codes.OUT_OF_TIME)


def _announce(stack: Submitted) -> None:
    path = stack.file.path
    # The current directory may be gone.
    with contextlib.suppress(FileNotFoundError):
        path = min(path, os.path.relpath(path), key=len)
    common.note(f"using {path}")
    for warning in stack.warnings:
        common.note(warning)
    for name in stack.stopped:
        if name not in stack.runs:
            common.note(f"{name} has left the file, and was stopped")
    for name, reason in stack.replaced.items():
        common.note(f"{name} is started anew, because {reason}")


def _await(stack: Submitted, wait_s: float | None, as_json: bool) -> list[Standing]:
    told: dict[str, str] = {}

    def tell(standing: Standing) -> None:
        words = standing.describe()
        if told.get(standing.name) == words:
            return

        told[standing.name] = words
        if not standing.is_up:
            _report(standing)
        elif not as_json:
            unchanged = "" if standing.name in stack.started else " (unchanged)"
            print(f"{standing.name} {words}{unchanged}\n", end="", flush=True)
        exit_codes.warn(standing.status)

    standings = run_blocking(await_all(stack, wait_s, tell))
    for each in standings:
        tell(each)
        if as_json:
            common.print_json(each.status.to_json())
    return standings


def _report(standing: Standing) -> None:
    common.note(f"{standing.name} {standing.describe()}")
    for line in standing.last_lines.splitlines():
        print(f"  {standing.name} | {common.visible(line.expandtabs())}", file=sys.stderr)


def _follow(stack: Submitted) -> list[Standing]:
    """Readiness is told beside the output. A service that fails, even later, makes the exit 1."""
    from runward.cli.render import merged_logs

    standings: list[Standing] = []

    def tell_readiness() -> None:
        try:
            standings.extend(_await(stack, None, False))
        except Error as error:
            common.print_error(error)

    # A daemon, so that an interrupt need not wait for a service to become ready.
    beside = threading.Thread(target=tell_readiness, daemon=True)
    beside.start()
    merged_logs.follow(
        stack.client, [run_blocking(status_of(stack.client, it)) for it in stack.runs.values()]
    )
    beside.join()
    last = [run_blocking(status_of(stack.client, ref)) for ref in stack.runs.values()]
    if not standings or not all(each.success or each.outcome == "stopped" for each in last):
        raise SystemExit(1)
    return standings
