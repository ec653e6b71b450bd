"""`runward batch`."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, Literal, NoReturn

import click

from runward._base.errors import ConflictError, UnsupportedError
from runward._base.ops import Op, run_blocking
from runward._client.batches import check_batch, start_batch
from runward._client.routing import Client
from runward._model import requests
from runward._model.fields import BATCH, BATCH_OPTIONS, MAX_U32, PLACEMENT, RETRY, check_all, table
from runward._model.results import BatchStatus
from runward._model.task_file import TaskFile
from runward.cli import common, flags
from runward.cli.batch import changes
from runward.cli.batch.feeding import Feeder, OpenPipeHint
from runward.cli.batch.plans import options, usage
from runward.cli.batch.plans.lists import MARKS
from runward.cli.batch.plans.plan import Recipe, make_plan
from runward.cli.batch.plans.tasks import Plan, as_typed
from runward.cli.batch.rounds import (
    LIFETIME_HELP,
    Round,
    Showing,
    conduct,
    settle_detached,
    showing_options,
)
from runward.cli.completion import batch_ids
from runward.cli.render import wording

_ESCAPES = {"\\t": "\t", "tab": "\t", "\\n": "\n", "\\r": "\r", "\\0": "\0"}
#: The headings of the help. Any option that is not listed here goes under "Each task".
_GROUPS = {
    "Input": (*Recipe._fields, "stream", "dry_run"),
    "Output": Showing._fields,
    "Scheduling": tuple(name for name in BATCH_OPTIONS if name not in ("name", "open")),
    "The batch": (
        "name",
        "open",
        "add_to",
        "close",
        "resume",
        "lifetime",
        *PLACEMENT,
        "help",
    ),
}

_OF_A_RESUME = table(RETRY["accept_env"])


class _TakesATemplate(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # click drops the `--`, which is all that tells the file from the command.
        cut = next((at for at, arg in enumerate(args) if arg in ("--", *MARKS)), len(args))
        has_dashes = "--" in args[cut : cut + 1]
        has_only_values = cut < len(args) and not has_dashes
        try:
            written, _, _ = self.make_parser(ctx).parse_args(args[:cut])
        except click.UsageError as error:
            if has_only_values and cut and not args[0].startswith("-"):
                raise click.UsageError(usage.for_missing_dashes(args[:cut]), ctx) from None
            if advice := usage.for_unknown_option(getattr(error, "option_name", "")):
                raise click.UsageError(advice, ctx) from None
            raise

        rest = super().parse_args(ctx, args[:cut])
        paths, line = ctx.params["paths"], ctx.params["command"]
        if has_only_values and paths and line is None and not ctx.resilient_parsing:
            raise click.UsageError(usage.for_missing_dashes(paths), ctx)

        entries = written.get("env") if isinstance(written.get("env"), list) else []
        ctx.params["typed_variables"] = [it.partition("=")[0] for it in entries or () if "=" in it]
        ctx.params["words"] = args[cut + has_dashes :]
        return rest

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = {each.name: each.get_help_record(ctx) for each in self.get_params(ctx)}
        grouped = {name for names in _GROUPS.values() for name in names}
        for title, names in (*_GROUPS.items(), ("Each task", records.keys() - grouped)):
            with formatter.section(title):
                formatter.write_dl([it for name, it in records.items() if it and name in names])


def _column_separator(given: str) -> str:
    separator = _ESCAPES.get(given, given)
    if len(separator) != 1 or separator in '"\r\n\0':
        raise click.BadParameter("it takes one character other than a quote, or tab.")
    return separator


def _delimiter(given: str) -> str:
    if len(delimiter := _ESCAPES.get(given, given)) != 1:
        raise click.BadParameter("it takes one character, or \\t, \\n, \\r or \\0.")
    return delimiter


def _group_size(given: str) -> int | Literal["auto"]:
    if given == "auto":
        return "auto"
    if not (given.isascii() and given.isdigit() and 0 < int(given[:20]) <= MAX_U32):
        raise click.BadParameter("it takes a whole number from 1, or auto.")
    return int(given)


def _block_size(given: str) -> int:
    size = flags.as_typed({"block_bytes": given})["block_bytes"]
    if not isinstance(size, float) or not 1 <= size < math.inf:
        raise click.BadParameter("it takes a size such as 4096, 64K or 10M.")
    return int(size)


def _line_range(given: str) -> range:
    if not (parts := re.fullmatch(r"([1-9][0-9]{0,17})(-([0-9]{0,18}))?", given)):
        raise click.BadParameter("it takes a line's number, or a range such as 2-5 or 2-.")
    last = int(parts[3] or sys.maxsize - 1) if parts[2] else int(parts[1])
    if last < int(parts[1]):
        raise click.BadParameter(f"the range {given} ends before it begins.")
    return range(int(parts[1]), last + 1)


@click.command(cls=_TakesATemplate)
@click.argument("paths", metavar="[FILE] [-- PROGRAM [ARGUMENT]...]", nargs=-1)
@click.option("-c", "--command", metavar="LINE", help="A shell line in place of PROGRAM.")
@click.option("--stream", is_flag=True, help="Start tasks as the input arrives.")
@click.option(
    "--pipe", is_flag=True, help="Cut the input at line ends, and give each task a part on stdin."
)
@click.option(
    "--block", type=_block_size, metavar="SIZE", help="With --pipe: a part's size (default 1M)."
)
@click.option(
    "-0", "--null", is_flag=True, help="NULs separate the input's values, in place of newlines."
)
@click.option(
    "--delimiter",
    type=_delimiter,
    metavar="CHAR",
    help="This character separates the input's values.",
)
@click.option(
    "-n",
    "--max-args",
    type=_group_size,
    metavar="N|auto",
    help="Give each task N values, or with auto as many as fit a command line."
    " With --pipe, N lines.",
)
@click.option(
    "-I",
    "--replace",
    metavar="TEXT",
    help="TEXT stands for the value, and braces are left as they are.",
)
@click.option(
    "--literal",
    multiple=True,
    metavar="BRACES",
    help="Pass these braces on to the program, as in --literal '{id}'.",
)
@click.option(
    "--colsep",
    type=_column_separator,
    metavar="CHAR",
    help="The character between columns (default: detected).",
)
@click.option(
    "--no-header", is_flag=True, help="The table has no header. Its columns are {1}, {2} and so on."
)
@click.option(
    "--header-line",
    type=click.IntRange(1, MAX_U32),
    metavar="N",
    help="Line N is the table's header. The lines above it are skipped.",
)
@click.option(
    "--skip-line",
    type=_line_range,
    multiple=True,
    metavar="N[-M]",
    help="Skip these lines of the input.",
)
@click.option(
    "--keep-line",
    type=_line_range,
    multiple=True,
    metavar="N[-M]",
    help="Take these lines as tasks, although they look like totals or notes.",
)
@click.option(
    "--encoding", metavar="NAME", help="The input's encoding, if it is not a form of Unicode."
)
@click.option(
    "--dry-run", is_flag=True, help="Check the tasks, print their commands, and run nothing."
)
@click.option(
    "--add-to",
    metavar="BATCH",
    shell_complete=batch_ids,
    help="Add the tasks to a running batch, and print their ids.",
)
@click.option("--close", is_flag=True, help="With --add-to: then close the batch.")
@click.option(
    "--resume",
    metavar="BATCH",
    shell_complete=batch_ids,
    help="Run in that batch only the tasks that have not succeeded there.",
)
@showing_options
@flags.options(
    _OF_A_RESUME, accept_env="With --resume: inherit this variable although it has changed."
)
@flags.options(BATCH, lifetime=LIFETIME_HELP)
def batch(
    paths: tuple[str, ...],
    dry_run: bool,
    stream: bool,
    add_to: str | None,
    close: bool,
    resume: str | None,
    typed_variables: Sequence[str],
    **values: Any,
) -> NoReturn:
    """Run many commands side by side, with a record of each.

    \b
    runward batch jobs.txt                      a shell command on each line
    runward batch tasks.jsonl                   JSON tasks, with depends_on
    find . -print0 | runward batch -0 -- gzip   a task for each value
    runward batch rows.csv -- curl -o {name} {url}
    runward batch -- convert {} {.}.png ::: *.jpg
    runward batch --pipe big.log -- grep -c GET   a part on each task's stdin

    {} is the value, {.} lacks its extension, {/} is its file name, {//} its directory, {/.} its
    bare name, {#} the task's number and {%} its slot. They also work in -e, --cwd and --input. A
    value stays one argument, and is never shell code.

    Each task's output is printed whole as it finishes. The exit code is 1 unless all succeed.
    """
    fields, showing = flags.take(values, BATCH), Showing.take(values)
    if (of_resume := flags.take(values, _OF_A_RESUME)) and not resume:
        raise click.UsageError("--accept-env needs --resume.")
    recipe = Recipe(file=paths[0] if paths else None, **values)
    _check_input(recipe, paths)
    _check_modes(dry_run=dry_run, stream=stream, add_to=add_to, close=close, resume=resume)
    _check_pipe(recipe, fields)
    # Otherwise all of the input would wait in memory. One key, though, stands for one request.
    stream |= recipe.pipe and not (resume or dry_run or (add_to and "idempotency_key" in fields))
    check_all(BATCH, fields)
    has_values = bool(recipe.words or recipe.command)
    own = options.take(
        fields, typed_variables, recipe.replace, recipe.literal, has_values=has_values
    )
    recipe = recipe._replace(options=own, shares=max(fields.get("concurrency", 1), 1))

    existing = add_to or resume
    with common.open_client(fields.get("workspace") if existing else None) as client:
        found = changes.find(client, existing, fields.get("target")) if existing else None
        if found:
            fields |= {"workspace": found.workspace, "target": found.target}
        if found and resume:
            # The same values must make the same tasks again, whatever -j is given this time.
            recipe = recipe._replace(shares=max(found.total, 1))

        def plan_for(feeder: Feeder | None = None) -> Plan:
            is_typed = recipe.file in (None, "-") and os.isatty(0)
            waiting = feeder.waiting if stream and feeder else None if is_typed else OpenPipeHint()
            placement = {"workspace": "default", "target": "local"} | fields
            plan = make_plan(recipe, placement, waiting, is_live=stream)
            if plan.uses_slot and not client.target(fields.get("target")).numbers_slots:
                raise UnsupportedError("{%} is not known on Ray", "Use {#}, or another target.")
            return plan

        if dry_run:
            _rehearse(client, plan_for().tasks, fields, showing)
            code = 0
        elif found and add_to:
            manner = {"stream": stream, "close": close, "as_json": showing.as_json}
            changes.add_to(client, found, plan_for, dict(fields), **manner)
            code = 0
        elif found:
            plan = plan_for()
            round = changes.resume(client, found, plan, fields | of_resume)
            code = conduct(client, round, fields, showing._replace(columns=plan.columns))
        elif stream:
            feeder = Feeder(client)
            code = _stream(client, feeder, plan_for(feeder), fields, showing)
        else:
            code = _start(client, plan_for(), fields, showing, recipe.file)
    raise SystemExit(code)


def _check_input(recipe: Recipe, paths: Sequence[str]) -> None:
    if len(paths) > 1:
        raise click.UsageError("Give one FILE, and put -- before the command.")
    if recipe.replace == "":
        raise click.UsageError("-I needs the text that stands for the value.")
    if recipe.null and recipe.delimiter:
        raise click.UsageError("Give either -0 or --delimiter.")
    if recipe.no_header and recipe.header_line:
        raise click.UsageError("Give either --no-header or --header-line.")
    for text in recipe.literal:
        if not re.fullmatch(r"\{[^{}]*\}", text):
            raise click.UsageError("--literal takes one pair of braces, as in --literal '{id}'.")
    if not paths and set(MARKS).isdisjoint(recipe.words) and os.isatty(0):
        raise click.UsageError("Give a FILE, or pipe the tasks in. To type them, give - as FILE.")


def _check_pipe(recipe: Recipe, fields: dict[str, Any]) -> None:
    if not recipe.pipe:
        if recipe.block:
            raise click.UsageError("--block needs --pipe.")
        return

    if recipe.max_args == "auto" or (recipe.max_args and recipe.block):
        raise click.UsageError("With --pipe, give either -n LINES or --block SIZE.")
    if "input" in fields or fields.get("stdin", "closed") != "closed":
        raise click.UsageError(
            "With --pipe, a task's input is its part: give no --input or --stdin."
        )
    if recipe.is_table or recipe.skip_line or recipe.keep_line or recipe.encoding:
        raise click.UsageError(
            "--pipe passes bytes on as they are, and reads no table or encoding."
        )


def _check_modes(**modes: object) -> None:
    if modes["close"] and not modes["add_to"]:
        raise click.UsageError("--close goes with --add-to. `runward tune --close` closes alone.")
    for pair in (("resume", "add_to"), ("resume", "stream"), ("resume", "dry_run")):
        if all(modes[name] for name in pair):
            one, other = (name.replace("_", "-") for name in pair)
            raise click.UsageError(f"--{one} does not go with --{other}.")


def _start(
    client: Client, plan: Plan, fields: dict[str, Any], showing: Showing, file: str | None
) -> int:
    with contextlib.closing(TaskFile(plan.lines())) as tasks:
        tasks.is_self_contained = plan.is_self_contained
        if file and not tasks.count:
            common.note(f"{file} holds no tasks")

        def begin(lifetime: str, spool: bool) -> Op[BatchStatus]:
            status = yield from start_batch(client, tasks, fields, spool=spool, lifetime=lifetime)
            tasks.close()
            return status

        return conduct(client, Round(begin), fields, showing._replace(columns=plan.columns))


def _stream(
    client: Client, feeder: Feeder, plan: Plan, fields: dict[str, Any], showing: Showing
) -> int:
    def begin(lifetime: str, spool: bool) -> Op[BatchStatus]:
        opened = {**fields, "open": True}
        status = yield from start_batch(client, [], opened, spool=spool, lifetime=lifetime)
        if status.reused:
            hint = "To give it more, use --add-to; to complete it, --resume."
            raise ConflictError(f"{status.id} has this name or key, and its own input", hint)
        return status

    def feed(status: BatchStatus) -> None:
        if not showing.detach:
            feeder.feed_beside(status, plan.specs(), close=not fields.get("open"))
            return
        try:
            feeder.feed(status, plan.specs(), close=not fields.get("open"))
        except BaseException as error:
            taken = f"{status.id} has taken {wording.counted(feeder.added, 'task')}"
            closing = f"; it stays open until `runward tune {status.id} --close`"
            common.note(taken if isinstance(error, ConflictError) else taken + closing)
            raise

    showing = showing._replace(columns=plan.columns)
    try:
        code = conduct(client, Round(begin, feed=feed), fields, showing)
    except common.Signalled:
        feeder.note_any_cut()
        raise
    feeder.conclude()
    return code


def _rehearse(
    client: Client, tasks: Sequence[requests.Task], fields: dict[str, Any], showing: Showing
) -> None:
    if showing.detach:
        settle_detached(fields)
    run_blocking(check_batch(client, tasks, fields))

    is_terminal = os.isatty(1)
    for task in tasks:
        spec: Any = task if isinstance(task, dict) else {"argv": task}
        line = json.dumps(spec) if showing.as_json else as_typed(task)
        shown = common.visible(line) if is_terminal else line
        sys.stdout.buffer.write(common.exact_bytes(f"{shown}\n"))
