"""Which kind of input this is, and the tasks that it makes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import click

from runward._requests import Task, within_task_limit
from runward.cli.plans import commands
from runward.cli.plans.source import Source
from runward.cli.plans.tables import Table
from runward.cli.plans.template import WHOLE, Template, names_in

LIST_MARK = ":::"
#: Read only as they are asked for.
Rows: TypeAlias = Iterator[Sequence[str]]


class Recipe(NamedTuple):
    """The arguments of `runward batch` that say what to run."""

    file: str | None
    words: Sequence[str]
    command: str | None
    null: bool
    max_args: int | None
    replace: str | None
    colsep: str | None
    no_header: bool
    encoding: str | None


class Plan(NamedTuple):
    tasks: list[Task]
    #: The values that each task was made from, if it was.
    values: list[Sequence[str]]


def make_plan(recipe: Recipe, placement: Mapping[str, object]) -> Plan:
    cuts = [at for at, word in enumerate([*recipe.words, LIST_MARK]) if word == LIST_MARK]
    words, *lists = (recipe.words[at + 1 : end] for at, end in itertools.pairwise([-1, *cuts]))
    if recipe.command is not None and words:
        raise click.UsageError("Give either -c 'a shell line' or a program after --.")
    words = words if recipe.command is None else [recipe.command]
    path = "-" if recipe.file is None else recipe.file
    source = Source(path, recipe.encoding, "\0" if recipe.null else None)
    if not words:
        if lists or recipe.max_args or recipe.replace or recipe.colsep or recipe.no_header:
            raise click.UsageError("There is no command to put values in: give one after --.")
        records = ({"command": each} for _, each in source.lines if each)
        tasks = records if recipe.null else commands.read_tasks(source, placement)
        return Plan(within_task_limit(tasks), [])

    names = [] if recipe.replace else names_in(words)
    if lists and (recipe.file or recipe.null):
        raise click.UsageError(f"Give the values either after {LIST_MARK} or in a file.")
    columns = [str(number + 1) for number in range(len(lists))]
    rows: Rows = itertools.product(*lists)
    if not lists:
        columns, rows = _read_rows(recipe, source, words, names)
    if recipe.max_args:
        if len(columns) > 1 or not set(columns).isdisjoint(names):
            raise click.UsageError("-n groups plain values, and does not go with columns.")
        plain = itertools.chain.from_iterable(rows)
        columns, rows = [], iter(lambda: list(itertools.islice(plain, recipe.max_args)), [])

    is_script = recipe.command is not None
    template = Template(words, {WHOLE, *columns}, marker=recipe.replace, is_script=is_script)
    values = within_task_limit(rows)
    named = (dict(zip(columns, row, strict=False)) if columns else {} for row in values)
    return Plan(list(map(template.fill, itertools.count(1), values, named)), values)


def _read_rows(
    recipe: Recipe, source: Source, words: Sequence[str], names: Sequence[str]
) -> tuple[list[str], Rows]:
    """The columns that the command uses, which are none for plain lines, and their values."""
    possible = [] if recipe.replace else names_in(words, unusual=True)
    columns = [name for name in possible if name != WHOLE]
    is_table = recipe.no_header or recipe.colsep is not None
    columns = [name for name in columns if not recipe.no_header or name.lstrip("0").isdecimal()]
    if is_table and (recipe.null or not columns or WHOLE in names):
        raise click.UsageError("Write {column}, or {1} if there is no header, with no {} or -0.")
    if recipe.null:
        return [], ((each,) for _, each in source.lines if each)
    keys = [name for name in names if not name.isdecimal()]
    if keys and WHOLE not in names and not is_table and commands.is_json(source):
        return keys, commands.json_rows(source, keys)

    table = Table(source, recipe.colsep, recipe.no_header)
    if columns := [name for name in columns if name in names or table.has_any([name])]:
        if WHOLE not in names:
            return columns, table.read(columns)
        # Beside {}, other braces are the program's own, as in awk '{print}' {}.
        if table.has_any([name for name in columns if not name.isdecimal()]):
            raise click.UsageError("{} is a whole line. For a table, name each column you need.")
    return [], source.values()
