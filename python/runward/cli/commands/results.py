"""`runward results`."""

from __future__ import annotations

import csv
import json
import re
import sys
from collections.abc import Callable, Iterator

import click

from runward._base.ops import Json
from runward._model import fields
from runward._model.results import State, Status
from runward.cli import common, flags
from runward.cli.batch import changes
from runward.cli.batch.task_output import all_tasks, json_with_output
from runward.cli.completion import batch_ids
from runward.cli.render import gaps, wording
from runward.cli.render.work_table import elapsed

_FIGURES = (
    "state", "outcome", "success", "exit_code", "signal", "attempt", "started_at", "duration_s",
    "cpu_s", "max_rss_bytes", "error",
)  # fmt: skip
_STREAMS = ("stdout", "stderr")
#: With the full-width signs, which some spreadsheets take for the same.
_FORMULA = re.compile("[\t\r\n]|\\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


@click.command()
@click.argument("batch_id", metavar="BATCH", shell_complete=batch_ids)
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each task.")
@click.option("--no-output", is_flag=True, help="Leave stdout and stderr out of CSV and JSON.")
@gaps.partial_option
@flags.options(fields.table(fields.TASK_FILTER))
@flags.whereabouts
def results(
    batch_id: str,
    as_csv: bool,
    as_json: bool,
    no_output: bool,
    partial: bool,
    filter: str | None,
    workspace: str | None,
    target: str | None,
) -> None:
    """Print a batch's tasks in input order, each with its own values and how it ended.

    If some of the output in CSV or JSON is gone, the exit code is 3.
    """
    if as_csv and as_json:
        raise click.UsageError("Give either --csv or --json.")
    if partial:
        gaps.tolerate()

    with common.open_client(workspace) as client:
        batch = changes.find(client, batch_id, target)

        def tasks() -> Iterator[Status]:
            return all_tasks(client, batch, [filter] if filter else ())

        def flat(task: Status) -> Json:
            return task.to_json() if no_output else json_with_output(client, task, spool=False)

        if as_json:
            for task in tasks():
                print(json.dumps(flat(task)))
        elif as_csv:
            _print_csv(tasks, flat, () if no_output else _STREAMS)
        else:
            _print_table(list(tasks()))
    if batch.leftovers_kept and (as_csv or as_json) and not no_output:
        common.note(
            "some tasks left processes running, whose later output is not here;"
            " `runward ps -a` lists their runs"
        )
    if batch.state is not State.FINISHED:
        common.note(f"these are not final: {wording.sentence(batch)}")
    gaps.fail_if_any()


def _label_names(tasks: Iterator[Status] | list[Status]) -> list[str]:
    return list(dict.fromkeys(name for task in tasks for name in task.labels or ()))


def _own_values(task: Status, names: list[str]) -> list[str]:
    labels = task.labels or {}
    return ["" if labels.get(name) is None else flags.as_text(labels[name]) for name in names]


def _print_table(tasks: list[Status]) -> None:
    names = _label_names(tasks)
    rows = [
        [
            task.id.partition("/")[2],
            *_own_values(task, names),
            wording.brief(task),
            elapsed(task),
            task.command_line,
        ]
        for task in tasks
    ]
    common.print_table(["TASK", *map(common.visible, names), "STATUS", "TIME", "COMMAND"], rows)


def _print_csv(
    tasks: Callable[[], Iterator[Status]],
    flat: Callable[[Status], Json],
    streams: tuple[str, ...],
) -> None:
    """Every text is quoted, so that it stays one cell where semicolons separate them too."""
    names, ours = _label_names(tasks()), (*_FIGURES, "warnings", "command", *streams)
    titles = [f"labels.{name}" if name in ("task", *ours) else name for name in names]
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(map(_inert, ["task", *titles, *ours]))

    for task in tasks():
        if not set(task.labels or ()) <= set(names):
            common.note(
                f"{task.id} was added meanwhile, and has values for which there is no column"
            )
        found = flat(task)
        found |= {"warnings": " ".join(found.get("warnings", ())), "command": task.command_line}
        row = [task.id.partition("/")[2], *_own_values(task, names), *map(found.get, ours)]
        writer.writerow(map(_inert, row))


def _inert(cell: object) -> object:
    """A leading apostrophe is how a spreadsheet is told that a cell is text."""
    if isinstance(cell, bool):
        return str(cell).lower()
    if not isinstance(cell, str):
        return cell
    if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        cell = f"'{cell}"
    return common.visible(cell, keep="\n") if sys.stdout.isatty() else cell
