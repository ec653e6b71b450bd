"""`runward batch` and `runward retry`."""

from __future__ import annotations

import json
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import click

from runward import _fields, _requests
from runward._ops import Op, run_blocking
from runward._results import BatchStatus, State, Status
from runward._service import Given, Ref, Service, expect
from runward.cli import common, endings, flags, streams, wording
from runward.cli.foreground import ForegroundSignals
from runward.cli.plans.plan import LIST_MARK, Recipe, make_plan
from runward.cli.plans.template import note_braces
from runward.cli.progress import ProgressBar
from runward.cli.task_output import finished_tasks, print_output

_FAILURES_SHOWN = 10
_COMMAND_SHOWN = 200
_TICK_S = 0.5
_FOREIGN_MARKS = ("::::", ":::+", "::::+")
_USE_A_FILE = "Give a file before --, and values that belong together as the rows of a table."
_LIFETIME_HELP = "detached: it survives a hang-up or kill -9 of this command."


class _Showing(NamedTuple):
    """How work in the foreground is shown."""

    as_json: bool
    tag: bool
    no_progress: bool
    keep_order: bool = False
    values: Sequence[Sequence[str]] = ()

    def tag_of(self, task: Status) -> str | None:
        if not self.tag:
            return None
        if self.values and task.index is not None:
            return common.visible(" ".join(self.values[task.index]))
        return task.id.partition("/")[2]


def _shared_options(command: flags.Command) -> flags.Command:
    for option in (
        click.option("--json", "as_json", is_flag=True, help="Print each task, then the batch."),
        click.option("--no-progress", is_flag=True, help="Draw no bar at a terminal."),
        click.option("--tag", is_flag=True, help="Begin each line with its task's value or name."),
        click.option("-d", "--detach", is_flag=True, help="Print the id, and leave it running."),
    ):
        command = option(command)
    return command


class _TakesATemplate(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # click drops the `--`, which is all that tells the file from the command.
        cut = next((at for at, arg in enumerate(args) if arg in ("--", LIST_MARK)), len(args))
        if mark := next((arg for arg in args if arg in _FOREIGN_MARKS), None):
            raise click.UsageError(f"GNU parallel's {mark} is not supported. {_USE_A_FILE}", ctx)
        words = args[cut + ("--" in args[cut : cut + 1]) :]
        rest = super().parse_args(ctx, args[:cut])
        ctx.params["words"] = words
        return rest


def _column_separator(given: str) -> str:
    separator = "\t" if given in ("\\t", "tab") else given
    if len(separator) != 1 or separator in '"\r\n':
        raise click.BadParameter("it takes one character other than a quote, or tab.")
    return separator


@click.command(cls=_TakesATemplate)
@click.argument("files", metavar="[FILE] [-- PROGRAM [ARGUMENT]...]", nargs=-1)
@click.option("-c", "--command", metavar="LINE", help="A shell line in place of PROGRAM.")
@click.option("-k", "--keep-order", is_flag=True, help="Print output in input order.")
@click.option("-0", "--null", is_flag=True, help="NULs separate the input, not newlines.")
@click.option("-n", "--max-args", type=click.IntRange(1), metavar="N", help="N values a task.")
@click.option("-I", "--replace", metavar="TEXT", help="Stands for the value; braces stay as is.")
@click.option(
    "--colsep",
    type=_column_separator,
    metavar="CHAR",
    help="What separates columns (default: found out).",
)
@click.option("--no-header", is_flag=True, help="The table has none: use {1}, {2}.")
@click.option("--encoding", metavar="NAME", help="Of the input, if it is no form of Unicode.")
@click.option("--dry-run", is_flag=True, help="Print the commands, and run nothing.")
@_shared_options
@flags.options(_fields.BATCH, lifetime=_LIFETIME_HELP)
def batch(files: tuple[str, ...], detach: bool, dry_run: bool, **values: Any) -> NoReturn:
    """Run many commands side by side, with a record of each.

    \b
    runward batch jobs.txt                      a shell command on each line
    runward batch tasks.jsonl                   JSON tasks, with depends_on
    find . -print0 | runward batch -0 -- gzip   a task for each value
    runward batch rows.csv -- curl -o {name} {url}
    runward batch -- convert {} {.}.png ::: *.jpg

    {} is the value, {.} lacks its extension, {/} is its file name, {//} its directory, {/.} its
    bare name, and {#} the task's number. A value stays one argument, and is never shell code.

    Each task's output is printed whole as it finishes. The exit code is 1 unless all succeed.
    """
    if len(files) > 1:
        raise click.UsageError("Give one FILE, and put -- before the command.")
    if values["replace"] == "":
        raise click.UsageError("-I needs the text that stands for the value.")
    if not files and LIST_MARK not in values["words"] and os.isatty(0):
        raise click.UsageError("Give a FILE, or pipe the tasks in. To type them, give - as FILE.")
    fields = flags.take(values, _fields.BATCH)
    _fields.check_all(_fields.BATCH, fields)
    if values["words"] or values["command"]:
        _note_places_in_options(fields, values["replace"])
    showing = _Showing(*(values.pop(name) for name in _Showing._fields if name in values))
    placement = {"workspace": "default", "target": "local"} | fields
    plan = make_plan(Recipe(file=files[0] if files else None, **values), placement)
    if files and not plan.tasks:
        common.note(f"{files[0]} holds no tasks")
    with common.open_service() as service:
        if dry_run:
            if detach:
                _settle_detached(fields)
            run_blocking(service.check_batch(plan.tasks, fields))
            _print_plan(plan.tasks, showing.as_json)
            raise SystemExit(0)

        def begin(settled: Given, signals: ForegroundSignals | None) -> Op[BatchStatus]:
            tasks = signals.until_signalled(plan.tasks) if signals else plan.tasks
            status = yield from service.start_batch(
                tasks, fields, spool=signals is not None, lifetime=settled["lifetime"]
            )
            # A million tasks would otherwise stay in memory for as long as they run.
            plan.tasks.clear()
            return status

        if not showing.tag:
            plan.values.clear()
        _conduct(service, begin, fields, showing._replace(values=plan.values), detach, None)


@click.command()
@click.argument("batch_id", metavar="BATCH_ID")
@_shared_options
@flags.options(_fields.table(_fields.PROGRAM["lifetime"], _fields.KEY), lifetime=_LIFETIME_HELP)
@flags.whereabouts
def retry(
    batch_id: str,
    detach: bool,
    lifetime: str | None,
    idempotency_key: str | None,
    workspace: str | None,
    target: str | None,
    **values: Any,
) -> NoReturn:
    """Run again the tasks of a batch that did not succeed.

    The batch must be finished. It keeps its id, and its tasks get this command's environment.
    """
    with common.open_service(workspace) as service:
        before = expect(BatchStatus, run_blocking(service.status(Ref(batch_id, target))))

        def begin(fields: Given, signals: ForegroundSignals | None) -> Op[BatchStatus]:
            given = {"lifetime": fields["lifetime"], "idempotency_key": idempotency_key}
            return service.retry(Ref.of(before), given, spool=signals is not None)

        fields = flags.given({"lifetime": lifetime, "target": before.target})
        _conduct(service, begin, fields, _Showing(**values), detach, before)


def _note_places_in_options(fields: Given, marker: str | None) -> None:
    texts = {f"-e {name}": text for name, text in fields.get("env", {}).items()}
    texts |= {f"--{name}": fields[name] for name in ("cwd", "input") if name in fields}
    for option, text in texts.items():
        where = f"in {option}, which is the same for every task"
        if marker is None:
            note_braces(text, where)
        elif marker in text:
            common.note(f"{marker} is left as text: it stands for no value {where}")


def _print_plan(tasks: Sequence[_requests.Task], as_json: bool) -> None:
    is_terminal = os.isatty(1)
    for task in tasks:
        spec: Any = task if isinstance(task, dict) else {"argv": task}
        line = json.dumps(spec) if as_json else spec.get("command") or shlex.join(spec["argv"])
        shown = common.visible(line) if is_terminal else line
        sys.stdout.buffer.write(common.exact_bytes(f"{shown}\n"))


def _settle_detached(fields: dict[str, Any]) -> None:
    if fields.setdefault("lifetime", "detached") != "detached":
        raise click.UsageError("With --detach, a batch must outlive this command.")


def _conduct(
    service: Service,
    begin: Callable[[Given, ForegroundSignals | None], Op[BatchStatus]],
    fields: dict[str, Any],
    showing: _Showing,
    detach: bool,
    before: BatchStatus | None,
) -> NoReturn:
    """Begins a batch, or another round of the one that stood as `before`, and sees to it."""
    if detach:
        _settle_detached(fields)
        status = run_blocking(begin(fields, None))
        print(json.dumps(status.to_json()) if showing.as_json else status.id)
        raise SystemExit(0)
    with ForegroundSignals(service, fields) as signals:
        status = run_blocking(begin({**fields, "lifetime": signals.lifetime}, signals))
        signals.apply_to(status)
        if before is None or not before.success:
            status = _show(service, status, showing, before)
        if showing.as_json:
            common.write(1, f"{json.dumps(status.to_json())}\n".encode())
        if not status.success:
            _summarise(service, status)
        elif os.isatty(2) and not showing.no_progress:
            common.note(wording.sentence(status))
        endings.warn(status)
    raise SystemExit(endings.exit_code(status))


def _show(
    service: Service, status: BatchStatus, showing: _Showing, before: BatchStatus | None
) -> BatchStatus:
    bar = ProgressBar(before.succeeded if before else 0, is_wanted=not showing.no_progress)
    pages = finished_tasks(
        service,
        status,
        in_order=showing.keep_order,
        start=None if before else 0,
        unstarted_too=showing.as_json,
        tick_s=_TICK_S if bar.is_shown else None,
    )
    try:
        for page in pages:
            for task in page.tasks:
                if showing.as_json:
                    bar.erase()
                    common.write(1, f"{json.dumps(_with_output(service, task))}\n".encode())
                elif task.stdout_bytes or task.stderr_bytes:
                    bar.erase()
                    bar.is_mid_line = print_output(service, task, showing.tag_of(task))
            status = page.status
            if status.state is not State.FINISHED:
                bar.draw(status)
    finally:
        bar.erase()
    if bar.is_mid_line and os.isatty(2):
        common.write(2, b"\n")
    return status


def _with_output(service: Service, task: Status) -> dict[str, object]:
    flat = task.to_json()
    for stream in streams.DESCRIPTORS:
        data = bytearray()
        run_blocking(streams.copy(service, task, stream, data.extend, spool=True))
        flat[stream] = data.decode(errors="replace")
    return flat


def _summarise(service: Service, status: BatchStatus) -> None:
    listing = service.tasks(Ref.of(status), limit=_FAILURES_SHOWN, tallies=("failed", "lost"))
    failures = run_blocking(listing).tasks
    for task in failures:
        command = task.command_line
        shown = command if len(command) <= _COMMAND_SHOWN else f"{command[:_COMMAND_SHOWN]}..."
        common.note(f"{wording.sentence(task)}: {shown}")
    if (unshown := status.failed + status.lost - len(failures)) > 0:
        common.note(f"and {unshown:,} more, which `runward ps {status.id}` lists")
    common.note(wording.sentence(status))
    common.note(f"`runward retry {status.id}` runs again what did not succeed")
