"""Which kind of input this is, and the tasks that it makes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import click

from runward.cli import common
from runward.cli.plans import commands, lists
from runward.cli.plans.source import Source, Waiting
from runward.cli.plans.tables import Table
from runward.cli.plans.tasks import Filled, Plan, Rows, Spelled
from runward.cli.plans.template import WHOLE, Template, names_in

#: What xargs fills, and the most that Linux takes as one argument, such as a script.
_COMMAND_LINE_BYTES = (128 << 10) - 2048


class Recipe(NamedTuple):
    """The arguments of `runward batch` that say what to run."""

    file: str | None
    words: Sequence[str]
    command: str | None
    null: bool
    max_args: int | Literal["auto"] | None
    replace: str | None
    colsep: str | None
    no_header: bool
    encoding: str | None
    delimiter: str | None = None

    @property
    def separator(self) -> str | None:
        return "\0" if self.null else self.delimiter


def make_plan(
    recipe: Recipe,
    placement: Mapping[str, object],
    waiting: Waiting | None = None,
    *,
    is_live: bool = False,
) -> Plan:
    """It reads only as far as it must to know the kind of input."""

    def source_of(path: str) -> Source:
        return Source(path, recipe.encoding, recipe.separator, waiting, is_live=is_live)

    words, listed = lists.split(recipe.words)
    if recipe.command is not None and words:
        raise click.UsageError("Give either -c 'a shell line' or a program after --.")
    words = words if recipe.command is None else [recipe.command]
    files = [each.given for each in listed if isinstance(each.given, str)]
    if listed and (recipe.file or (recipe.separator and not files)):
        raise click.UsageError("Give the values either after ::: or in a file.")
    if len(listed) == len(files) == 1:
        recipe, listed = recipe._replace(file=files[0]), []

    source = source_of("-" if recipe.file is None else recipe.file)
    if not words:
        if listed or recipe.max_args or recipe.replace or recipe.colsep or recipe.no_header:
            raise click.UsageError("There is no command to put values in: give one after --.")
        records = ({"command": each} for (each,) in source.values())
        tasks = records if recipe.separator else commands.read_tasks(source, placement)
        return Spelled(tasks, placement)

    names = [] if recipe.replace else names_in(words)
    positions = _positions_in_group(recipe, names)
    if listed:
        columns = [str(number + 1) for number in range(len(listed))]
        rows = lists.combine(listed, source_of)
    elif positions:
        columns, rows = [], source.values()
    else:
        columns, rows = _read_rows(recipe, source, words, names)
    if recipe.max_args and (len(columns) > 1 or set(columns).intersection(names) - {*positions}):
        raise click.UsageError("-n groups plain values, and does not go with columns.")

    places = {WHOLE, *(positions if recipe.max_args else columns)}
    template = Template(words, places, marker=recipe.replace, is_script=recipe.command is not None)
    if recipe.max_args is None:
        return Filled(
            template, rows, columns, is_one_value=columns in ([], ["1"]) and "1" not in names
        )

    values = itertools.chain.from_iterable(rows)
    if recipe.max_args == "auto":
        room = _COMMAND_LINE_BYTES - len(common.exact_bytes(" ".join(words)))
        return Filled(template, _fill_lines(values, template, room), [])
    return Filled(template, _groups(values, recipe.max_args, positions), [])


def _positions_in_group(recipe: Recipe, names: Sequence[str]) -> list[str]:
    """With `-n N`, those of `{1}` to `{N}` that the command uses."""
    if not isinstance(recipe.max_args, int) or recipe.colsep or recipe.no_header:
        return []
    numbers = (name for name in names if name.isascii() and name.isdigit() and name[0] != "0")
    return [name for name in numbers if len(name) < 9 and int(name) <= recipe.max_args]


def _groups(values: Iterator[str], size: int, positions: Sequence[str]) -> Rows:
    while group := list(itertools.islice(values, size)):
        if lacking := [f"{{{name}}}" for name in positions if int(name) > len(group)]:
            common.note(
                f"the values have run out, so {', '.join(lacking)} is empty in the last task"
            )
        yield group


def _fill_lines(values: Iterator[str], template: Template, room: int) -> Rows:
    group: list[str] = []
    used = 0
    for value in values:
        size = template.size_with(value)
        if group and used + size > room:
            yield group
            group, used = [], 0
        group.append(value)
        used += size
    if group:
        yield group


def _read_rows(
    recipe: Recipe, source: Source, words: Sequence[str], names: Sequence[str]
) -> tuple[list[str], Rows]:
    """The columns that the command uses, which are none for plain lines, and their values."""
    possible = [] if recipe.replace else names_in(words, unusual=True)
    columns = [name for name in possible if name != WHOLE]
    is_table = recipe.no_header or recipe.colsep is not None
    columns = [name for name in columns if not recipe.no_header or name.lstrip("0").isdecimal()]
    if is_table and (recipe.separator or not columns or WHOLE in names):
        raise click.UsageError("Write {column}, or {1} if there is no header, with no {} or -0.")
    if recipe.separator:
        return [], source.values()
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
