"""Which kind of input this is, and the tasks that it makes."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import click

from runward import _native
from runward._requests import Task
from runward.cli.plans import commands
from runward.cli.plans.source import Source
from runward.cli.plans.tables import Table
from runward.cli.plans.template import WHOLE, Template, names_in

LIST_MARK = ":::"
Rows: TypeAlias = Iterable[Sequence[str]]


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
    words, *lists = _split(recipe.words)
    if recipe.command is not None:
        if words:
            raise click.UsageError("Give either -c 'a shell line' or a program after --.")
        words = [recipe.command]
    if recipe.replace == "":
        raise click.UsageError("-I needs the text that stands for the value.")
    if not words:
        if lists or recipe.max_args or recipe.replace or recipe.colsep or recipe.no_header:
            raise click.UsageError("There is no command to put values in: give one after --.")
        source = _open(recipe)
        if recipe.null:
            return Plan([{"command": record} for record in source.records()], [])
        return Plan(commands.read_tasks(source, placement), [])

    names = [] if recipe.replace else names_in(words)
    if lists:
        if recipe.file or recipe.null:
            raise click.UsageError(f"Give the values either after {LIST_MARK} or in a file.")
        columns = [str(number + 1) for number in range(len(lists))]
        rows: Rows = itertools.product(*lists)
    else:
        columns, rows = _read_rows(recipe, words, names)
    if recipe.max_args:
        if len(columns) > 1 or not set(columns).isdisjoint(names):
            raise click.UsageError("-n groups plain values, and does not go with columns.")
        columns, rows = [], _grouped(rows, recipe.max_args)
    template = Template(
        words, {WHOLE, *columns}, marker=recipe.replace, is_script=recipe.command is not None
    )
    # One too many is enough to be refused, and a product of lists may be vast.
    values = list(itertools.islice(rows, _native.MAX_TASKS + 1))
    tasks = [
        template.fill(number, row, dict(zip(columns, row, strict=False)) if columns else {})
        for number, row in enumerate(values, start=1)
    ]
    return Plan(tasks, values)


def _split(words: Sequence[str]) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    for word in words:
        if word == LIST_MARK:
            parts.append([])
        else:
            parts[-1].append(word)
    return parts


def _open(recipe: Recipe) -> Source:
    if recipe.file is None and os.isatty(0):
        raise click.UsageError("Give a FILE, or pipe the tasks in. To type them, give - as FILE.")
    return Source("-" if recipe.file is None else recipe.file, recipe.encoding)


def _read_rows(
    recipe: Recipe, words: Sequence[str], names: Sequence[str]
) -> tuple[list[str], Rows]:
    """The columns that the command uses, which are none for plain lines, and their values."""
    possible = [] if recipe.replace else names_in(words, unusual=True)
    columns = [name for name in possible if name != WHOLE]
    is_table = recipe.no_header or recipe.colsep is not None
    if is_table and (recipe.null or not columns or WHOLE in names):
        raise click.UsageError("A table's values are given as {column} or {1}, with no {} or -0.")
    source = _open(recipe)
    if recipe.null:
        return [], zip(source.records())
    text = source.text()
    table = Table(source, text, _delimiter(recipe.colsep))
    if columns := [name for name in columns if name in names or table.has_any([name])]:
        if recipe.no_header:
            numbers = [name for name in columns if name.isdecimal() and int(name)]
            if not numbers:
                raise click.UsageError("Without a header, the columns are {1}, {2} and so on.")
            return numbers, table.numbered_columns([int(number) - 1 for number in numbers])
        if WHOLE not in names:
            return columns, table.named_columns(columns)
        # Beside {}, other braces are the program's own, as in awk '{print}' {}.
        if table.has_any(columns):
            raise click.UsageError("{} is a whole line. For a table, name each column you need.")
    return [], zip(source.values(text))


def _delimiter(given: str | None) -> str | None:
    delimiter = "\t" if given in ("\\t", "tab") else given
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise click.UsageError("--colsep takes one character other than a quote, or tab.")
    return delimiter


def _grouped(rows: Rows, size: int) -> Iterator[list[str]]:
    values = itertools.chain.from_iterable(rows)
    while group := list(itertools.islice(values, size)):
        yield group
