"""Beginning a round of a batch, and showing it until it has finished."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import click

from runward._base.ops import Op, run_blocking
from runward._client.listing import page_of_tasks
from runward._client.routing import Client, Ref
from runward._model.results import BatchStatus, State, Status
from runward.cli import common, flags
from runward.cli.batch.late_output import show_kept
from runward.cli.batch.task_output import finished_tasks, json_with_output, print_in_turn
from runward.cli.foreground import exit_codes
from runward.cli.foreground.interrupts import ForegroundSignals
from runward.cli.render import gaps, wording
from runward.cli.render.progress import ProgressBar

_FAILURES_SHOWN = 10
_COMMAND_SHOWN = 200
_TICK_S = 0.5
#: The warning that sums up those of the tasks. It changes as they finish, so it is said last.
_ABOUT_TASKS = re.compile(r'task "|\d+ tasks have warnings')
LIFETIME_HELP = "With detached, it survives a hang-up or kill -9 of this command."

#: Given the round's lifetime, and whether a reader will take output that outgrows its cap.
Begin = Callable[[str, bool], Op[BatchStatus]]


class Showing(NamedTuple):
    """How work in the foreground is shown."""

    detach: bool
    as_json: bool
    tag: bool
    no_progress: bool
    keep_order: bool
    line_buffer: bool
    #: The labels that make a tag, if not all do.
    columns: Sequence[str] = ()
    #: The batch may wait with no task ending, and then only a warning says why.
    may_stall: bool = False

    @classmethod
    def take(cls, values: dict[str, Any]) -> Showing:
        showing = cls(*(values.pop(name) for name in cls._fields if name in values))
        if showing.line_buffer and (showing.keep_order or showing.as_json):
            raise click.UsageError("--line-buffer goes with neither --keep-order nor --json.")
        return showing

    def tag_of(self, task: Status) -> str | None:
        if not self.tag:
            return None
        name, labels = task.id.partition("/")[2], task.labels or {}
        if not labels or name != str(task.index):
            return common.visible(name)
        values = (labels.get(column, "") for column in self.columns or labels)
        return common.visible(" ".join(map(flags.as_text, values)))


class Round(NamedTuple):
    begin: Begin
    #: The batch as it stood, if this is not its first round.
    before: BatchStatus | None = None
    #: By their indices, the only tasks of the earlier rounds that this one runs.
    only: Container[int | None] | None = None
    #: How many that have not succeeded it leaves as they are.
    left_out: int = 0
    #: Called once it has begun, to add its tasks.
    feed: Callable[[BatchStatus], None] | None = None

    def has(self, task: Status) -> bool:
        if self.before is None or self.only is None:
            return True
        return task.index in self.only or (task.index or 0) >= self.before.total


def showing_options(command: flags.Command) -> flags.Command:
    for option in (
        click.option(
            "--json",
            "as_json",
            is_flag=True,
            help="Print a line of JSON for each task, then one for the batch.",
        ),
        click.option("--no-progress", is_flag=True, help="Draw no bar at a terminal."),
        click.option("--tag", is_flag=True, help="Begin each line with its task's value or name."),
        click.option("--line-buffer", is_flag=True, help="Print whole lines as they come."),
        click.option("-k", "--keep-order", is_flag=True, help="Print output in input order."),
        click.option("-d", "--detach", is_flag=True, help="Print the id, and leave it running."),
    ):
        command = option(command)
    return command


def settle_detached(fields: dict[str, Any]) -> None:
    if fields.setdefault("lifetime", "detached") != "detached":
        raise click.UsageError("With --detach, a batch must outlive this command.")


def conduct(client: Client, round: Round, fields: dict[str, Any], showing: Showing) -> int:
    """Returns the exit code."""
    if showing.detach:
        settle_detached(fields)
        status = run_blocking(round.begin("detached", False))
        print(json.dumps(status.to_json()) if showing.as_json else status.id, flush=True)
        if round.feed:
            round.feed(status)
        return 0

    showing = showing._replace(may_stall="min_free_mb" in fields)
    with ForegroundSignals(client, fields) as signals:
        status = run_blocking(round.begin(signals.lifetime, True))
        signals.apply_to(status)
        if round.feed:
            round.feed(status)
        warned: set[str] = set()
        if round.before is None or status.round > round.before.round or not status.success:
            status = _show(client, status, showing, round, warned)
            show_kept(client, status, showing.tag_of, prints=not showing.as_json)
        if showing.as_json:
            common.write(1, f"{json.dumps(status.to_json())}\n".encode())

        is_done = status.success or 0 < round.left_out == status.total - status.succeeded
        if not is_done:
            _summarise(client, status)
        elif os.isatty(2) and not showing.no_progress:
            common.note(wording.sentence(status))
        _warn(status, status.warnings, warned)
    return gaps.amend(0 if is_done else exit_codes.exit_code(status))


def _warn(status: BatchStatus, warnings: Sequence[str], warned: set[str]) -> None:
    for warning in warnings:
        if warning not in warned:
            warned.add(warning)
            common.note(f"{status.id}: {warning}")


def _show(
    client: Client, status: BatchStatus, showing: Showing, round: Round, warned: set[str]
) -> BatchStatus:
    before = round.before
    bar = ProgressBar(before.succeeded if before else 0, is_wanted=not showing.no_progress)
    try:
        show = _show_lines if showing.line_buffer else _show_tasks
        for status in show(client, status, showing, round, bar):  # noqa: B020
            if status.state is not State.FINISHED:
                # A warning may be the reason why the batch makes no progress.
                own = [each for each in status.warnings if not _ABOUT_TASKS.match(each)]
                if not warned.issuperset(own):
                    bar.erase()
                    _warn(status, own, warned)
                bar.draw(status)
    finally:
        bar.erase()
    if bar.is_mid_line and os.isatty(2):
        common.write(2, b"\n")
    return status


def _show_tasks(
    client: Client, batch: BatchStatus, showing: Showing, round: Round, bar: ProgressBar
) -> Iterator[BatchStatus]:
    pages = finished_tasks(
        client,
        batch,
        in_order=showing.keep_order,
        start=None if round.before and not showing.keep_order else 0,
        silent_too=showing.as_json,
        with_output=True,
        tick_s=_TICK_S if bar.is_shown or showing.may_stall else None,
    )
    for page in pages:
        tasks = list(filter(round.has, page.tasks))
        if showing.as_json:
            for task in tasks:
                flat = json_with_output(client, task, spool=True, known=page.outputs.get(task.id))
                bar.erase()
                common.write(1, f"{json.dumps(flat)}\n".encode())
        elif printing := [task for task in tasks if task.stdout_bytes or task.stderr_bytes]:
            bar.erase()
            bar.is_mid_line = print_in_turn(client, printing, page.outputs, showing.tag_of)
        yield page.status


def _show_lines(
    client: Client, batch: BatchStatus, showing: Showing, round: Round, bar: ProgressBar
) -> Iterator[BatchStatus]:
    from runward.cli.batch.live_lines import follow_lines

    start = None if round.before else 0
    return follow_lines(client, batch, start, round.has, showing.tag_of, bar.erase)


def _summarise(client: Client, status: BatchStatus) -> None:
    listing = page_of_tasks(
        client, Ref.of(status), limit=_FAILURES_SHOWN, tallies=("failed", "lost")
    )
    failures = run_blocking(listing).tasks
    for task in failures:
        command = task.command_line
        shown = command if len(command) <= _COMMAND_SHOWN else f"{command[:_COMMAND_SHOWN]}..."
        common.note(f"{wording.sentence(task)}: {shown}")
    if (unshown := status.failed + status.lost - len(failures)) > 0:
        common.note(f"and {unshown:,} more, which `runward ps {status.id}` lists")
    common.note(wording.sentence(status))
    if status.succeeded < status.total:
        common.note(f"`runward retry {status.id}` runs again what did not succeed")
