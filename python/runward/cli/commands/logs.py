"""`runward logs`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import click

from runward._base.errors import NotFoundError
from runward._base.ops import Op, run_blocking
from runward._client.routing import Client, Given, Ref
from runward._client.waiting import status_of
from runward._model import fields, requests
from runward._model.results import BatchStatus, Output, State, Status, provenance_of
from runward._native import Cursor
from runward.cli import common, flags, names
from runward.cli.batch.task_output import finished_tasks
from runward.cli.completion import work_ids
from runward.cli.foreground import exit_codes, streams
from runward.cli.render import gaps, text_pages, wording

#: As for grep, whose exit code 1 means only that no line matched.
_SEARCH_FAILED = 2


@click.command()
@click.argument("work_id", metavar="[ID]...", nargs=-1, shell_complete=work_ids)
@click.option("-f", "--follow", is_flag=True, help="Go on printing until it has finished.")
@click.option(
    "-n",
    "--tail",
    type=click.IntRange(0),
    metavar="N",
    help="Print only the last N lines of each stream.",
)
@click.option("-t", "--timestamps", is_flag=True, help="Begin each line with its time.")
@click.option("--tag", is_flag=True, help="Tag and merge lines even for one run or batch.")
@click.option("--raw", is_flag=True, help="Print the exact bytes, even at a terminal.")
@click.option(
    "--stream",
    type=click.Choice(list(streams.DESCRIPTORS)),
    help="Print only this stream, on stdout.",
)
@gaps.partial_option
@flags.options(
    fields.READ,
    view="page: all the text. summary: its head and tail. screen: a pty's screen.",
    cursor="Only what came after this cursor, from --json.",
    max_bytes="Print one page or summary of at most this size.",
)
@flags.whereabouts
@common.json_option
def logs(
    work_id: tuple[str, ...],
    follow: bool,
    tail: int | None,
    timestamps: bool,
    tag: bool,
    raw: bool,
    stream: str | None,
    partial: bool,
    workspace: str | None,
    target: str | None,
    as_json: bool,
    **values: Any,
) -> None:
    """Print the output of a run, a task, or a batch's finished tasks.

    A terminal gets readable text, without escape codes and with progress bars collapsed.
    A pipe or a file gets the exact bytes, unless a view is asked for.

    Several IDs, or with none the named runs of this project, give one stream of tagged lines in
    order of time. So does --follow on a running batch, at a terminal. A project with no named runs
    gives the last commands of agents' shells.

    If some of the output that was asked for is gone, the rest is printed and the exit code is 3.
    """
    if values["grep"] is not None:
        common.set_error_code(_SEARCH_FAILED)
    if partial:
        gaps.tolerate()
    reading = requests.check_read(fields.READ.pick(values))
    is_tagged = timestamps or tag
    if (len(work_id) != 1 or is_tagged) and (raw or reading):
        raise click.UsageError(
            "--raw, views and searches take one ID, and no --timestamps or --tag."
        )
    is_snapshot = reading.get("view") in ("summary", "screen")
    if raw and (reading or as_json):
        raise click.UsageError("--raw gives bytes, so it goes with no view, search or --json.")
    if follow and (is_snapshot or "max_bytes" in reading):
        raise click.UsageError("--follow prints everything: leave out --view and --max-bytes.")
    if tail is not None and "cursor" in reading:
        raise click.UsageError("--tail and --cursor both say where to begin: give one.")
    with common.open_client(workspace) as client:
        ids = names.with_replicas(client, work_id, target)
        is_merged = len(ids) != 1 or is_tagged
        if is_merged and (raw or reading):
            raise click.UsageError(f"--raw, views and searches take one replica: {', '.join(ids)}.")
        if not ids:
            client = client.within(workspace or names.project_workspace())
        found = _find(client, ids, target)
        work = found[0]
        is_watched = follow and os.isatty(1) and not (raw or reading or as_json)
        if is_merged or (is_watched and isinstance(work, BatchStatus) and not work.outcome):
            from runward.cli.render import merged_logs

            printer = merged_logs.Printer(found, times=timestamps, as_json=as_json)
            merged_logs.show(
                client, found, printer, follow=follow, tail=tail, stream=stream, successors=not ids
            )
            gaps.fail_if_any()
            return

        is_exact = raw or not (reading or as_json or os.isatty(1))
        reader = _Reader(client, reading, stream, tail, is_exact=is_exact, as_json=as_json)
        if isinstance(work, BatchStatus):
            if "cursor" in reading:
                raise click.UsageError(f"A cursor belongs to one task, such as {work.id}/0.")
            for page in finished_tasks(client, work, in_order=True, follow=follow):
                for task in page.tasks:
                    if task.stdout_bytes or task.stderr_bytes:
                        run_blocking(reader.show(task, label=task.id if "grep" in reading else ""))
            if work.leftovers_kept:
                common.note("some tasks left processes running; `runward ps -a` lists their runs")
            if not follow and work.state is not State.FINISHED:
                common.note(f"only finished tasks are shown: {wording.sentence(work)}")
        else:
            if work.shell_host and not (is_exact or as_json):
                common.note(wording.shell_command(work, 200))
            run_blocking(reader.show(work, follow=follow))
            exit_codes.note_kept(run_blocking(status_of(client, Ref.of(work))) if follow else work)

    gaps.fail_if_any()
    if "grep" in reading and not (reader.has_printed or as_json):
        raise SystemExit(1)


def _find(client: Client, ids: Sequence[str], target: str | None) -> list[Status | BatchStatus]:
    """Each once, or with no ids, the project's own."""
    if ids:
        found = [run_blocking(status_of(client, Ref(each, target))) for each in ids]
        return list({each.id: each for each in found}.values())

    from runward.cli.render.merged_logs import shown_by_default

    if target not in (None, "local"):
        raise click.UsageError("A stack runs on this machine: with --target, give IDs.")
    if shown := shown_by_default(client):
        return [*shown]
    raise NotFoundError(
        f"the workspace {client.scope['workspace']} has no named runs",
        "Start the project's stack with `runward up`, or give an ID from `runward ps`.",
    )


class _Reader:
    def __init__(
        self,
        client: Client,
        reading: Given,
        stream: str | None,
        tail: int | None,
        *,
        is_exact: bool,
        as_json: bool,
    ) -> None:
        self._client, self._reading, self._tail = client, reading, tail
        self._is_exact, self._as_json = is_exact, as_json
        self._sinks = {name: streams.own(name) for name in streams.DESCRIPTORS}
        if stream:
            self._sinks = {stream: streams.own("stdout")}
        self.has_printed = False
        self._hints_given: set[str] = set()

    def show(self, run: Status, *, follow: bool = False, label: str = "") -> Op[None]:
        begin = {}
        if self._tail is not None:
            for stream in streams.DESCRIPTORS:
                begin[stream] = yield from streams.last_lines(self._client, run, stream, self._tail)
        if not self._is_exact:
            cursor = self._reading.get("cursor")
            if begin:
                cursor = str(Cursor(run.id, run.attempt, (begin["stdout"], begin["stderr"])))
            yield from self._show_text(run, cursor, follow, label)
        elif follow:
            yield from streams.follow(self._client, run, self._sinks, begin)
        else:
            for stream, sink in self._sinks.items():
                position = begin.get(stream, 0)
                yield from streams.copy(self._client, run, stream, sink, position, spool=False)

    def _show_text(self, run: Status, cursor: str | None, follow: bool, label: str) -> Op[None]:
        reading = {**self._reading, "cursor": cursor}
        if reading.get("view") == "screen" and run.output_pruned:
            gaps.report(run, "stdout", run.stdout_bytes)

        if self._as_json and not follow:
            self._print_json((yield from text_pages.read_whole(self._client, run, reading)))
        else:
            take = self._print_piece if self._as_json else lambda page: self._print(page, label)
            yield from text_pages.read_pages(self._client, run, reading, take, follow=follow)

    def _print_json(self, output: Output) -> None:
        text_pages.report_gaps(output, self._sinks)
        common.print_json(output.to_json(), flush=True)

    def _print_piece(self, output: Output) -> None:
        if output.stdout or output.stderr or output.missing_bytes or output.status.outcome:
            self._print_json(output)

    def _print(self, output: Output, label: str) -> None:
        text_pages.report_gaps(output, self._sinks)
        for hint in provenance_of(output).hints:
            if hint not in self._hints_given:
                self._hints_given.add(hint)
                common.note(hint)

        view = self._reading.get("view")
        for stream, sink in self._sinks.items():
            text: str = getattr(output, stream)
            if label:
                text = "".join(f"{label}:{line}\n" for line in text.split("\n") if line)
            sink(f"{text}\n".encode() if view == "screen" and text else text.encode())
            self.has_printed |= bool(text)
        if output.more and "max_bytes" in self._reading:
            common.note(f"there is more: go on with --cursor {output.cursor}")
