"""Which kind of input this is, and the tasks that it makes."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import click

from runward._base.errors import InvalidArgumentError
from runward.cli import common
from runward.cli.batch.plans import commands, groups, lists
from runward.cli.batch.plans.braces import WHOLE, Intent, how_to_keep
from runward.cli.batch.plans.options import Option
from runward.cli.batch.plans.source import Source, Waiting
from runward.cli.batch.plans.tasks import Filled, Plan, Rows, Spelled
from runward.cli.batch.plans.template import Command, Template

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
    pipe: bool = False
    block: int | None = None
    literal: Sequence[str] = ()
    header_line: int | None = None
    skip_line: Sequence[range] = ()
    keep_line: Sequence[range] = ()
    options: Sequence[Option] = ()
    #: `-n auto` makes at least this many tasks, if there are enough values.
    shares: int = 1

    @property
    def separator(self) -> str | None:
        return "\0" if self.null else self.delimiter

    @property
    def is_table(self) -> bool:
        """Whether a flag says so. Otherwise the command's placeholders decide."""
        return bool(self.no_header or self.colsep or self.header_line)


def make_plan(
    recipe: Recipe,
    placement: Mapping[str, object],
    waiting: Waiting | None = None,
    *,
    is_live: bool = False,
) -> Plan:
    """Reads only as much of the input as it needs to tell which kind it is."""

    def source_of(path: str) -> Source:
        return Source(
            path,
            recipe.encoding,
            recipe.separator,
            waiting,
            is_live=is_live,
            skipped=recipe.skip_line,
            kept=recipe.keep_line,
        )

    words, listed = lists.split(recipe.words)
    if recipe.command is not None and words:
        raise click.UsageError("Give either -c 'a shell line' or a program after --.")
    words = words if recipe.command is None else [recipe.command]
    files = [each.given for each in listed if isinstance(each.given, str)]
    if listed and (recipe.file or (recipe.separator and not files)):
        raise click.UsageError("Give the values either after ::: or in a file.")
    if len(listed) == len(files) == 1:
        recipe, listed = recipe._replace(file=files[0]), []
    if listed and (recipe.is_table or (recipe.skip_line and not files)):
        raise click.UsageError("The flags for a table or its lines need one FILE, and no :::.")

    if recipe.pipe and (listed or not words):
        raise click.UsageError("--pipe needs a command after --, and a file or standard input.")

    source = source_of("-" if recipe.file is None else recipe.file)
    if not words:
        if listed or recipe.max_args or recipe.replace or recipe.is_table:
            raise click.UsageError("There is no command to put values in: give one after --.")
        _refuse_options(recipe.options)
        records = ({"command": each} for (each,) in source.values())
        tasks = records if recipe.separator else commands.read_tasks(source, placement)
        return Spelled(tasks, placement)

    command = Command.parse(
        words,
        is_line=recipe.command is not None,
        marker=recipe.replace,
        literals=recipe.literal,
        options=recipe.options,
    )
    if recipe.pipe:
        return _in_parts(recipe, source, command)

    names = command.names(*Intent)
    positions = _positions_in_group(recipe, names)
    if listed:
        columns = [str(number + 1) for number in range(len(listed))]
        rows = lists.combine(listed, source_of)
    elif positions:
        columns, rows = [], source.values()
    else:
        columns, rows = _read_rows(recipe, source, command)
    if recipe.max_args and (len(columns) > 1 or set(columns).intersection(names) - {*positions}):
        raise click.UsageError("-n groups plain values, and does not go with columns.")

    places = {WHOLE, *(positions if recipe.max_args else columns)}
    _require_values(command, places)
    template = Template(command, places)
    if recipe.max_args is None:
        is_one_value = columns in ([], ["1"]) and "1" not in names
        return Filled(
            template, rows, columns, None if listed else source, is_one_value=is_one_value
        )
    return Filled(template, _grouped(recipe, rows, template, words, positions), [])


def _in_parts(recipe: Recipe, source: Source, command: Command) -> Plan:
    from runward.cli.batch.plans import parts

    for name in command.names(Intent.CERTAIN):
        text = next(pair.text for pair in command.all_pairs if pair.name == name)
        message = f"{text:.80} stands for no value: with --pipe, a task reads its standard input"
        raise InvalidArgumentError(message, f"{{#}} is its number. {how_to_keep(text)}")

    ending = common.exact_bytes(recipe.separator or "\n")
    if len(ending) > 1:
        raise click.UsageError("With --pipe, --delimiter takes an ASCII character.")
    if (recipe.block or 0) > parts.MAX_PART_BYTES:
        raise click.UsageError(f"--block can be at most {parts.MAX_PART_BYTES >> 20}M.")

    chunks = source.chunks
    if recipe.file not in (None, "-"):
        # A file that cannot be read is then refused before there is a batch.
        chunks = itertools.chain([next(chunks, b"")], chunks)
    if isinstance(recipe.max_args, int):
        cut = parts.by_count(chunks, ending, recipe.max_args)
    else:
        cut = parts.by_size(chunks, ending, recipe.block or parts.DEFAULT_BLOCK_BYTES)
    return parts.Parts(Template(command, ()), cut, ending)


def _refuse_options(options: Sequence[Option]) -> None:
    """A file that spells its tasks out has no values for placeholders."""
    for option in options:
        text = option.pairs[0].text
        hint = f"Write it in each task. The slot is $RUNWARD_SLOT. {how_to_keep(text)}"
        raise InvalidArgumentError(f"{text} in {option.flag} needs a command after --", hint)


def _require_values(command: Command, places: Collection[str]) -> None:
    """Refuses braces that can only be meant as a placeholder, and stand for no value."""
    for name in command.names(Intent.CERTAIN):
        if name not in places:
            text = next(pair.text for pair in command.all_pairs if pair.name == name)
            known = ", ".join(f"{{{place}}}" for place in sorted(places))
            message = f"{text:.80} stands for no value: this input gives only {known:.300}"
            raise InvalidArgumentError(message, how_to_keep(text))


def _positions_in_group(recipe: Recipe, names: Sequence[str]) -> list[str]:
    """With `-n N`, those of `{1}` to `{N}` that the command uses."""
    if not isinstance(recipe.max_args, int) or recipe.is_table:
        return []
    numbers = (name for name in names if name.isascii() and name.isdigit() and name[0] != "0")
    return [name for name in numbers if len(name) < 9 and int(name) <= recipe.max_args]


def _grouped(
    recipe: Recipe, rows: Rows, template: Template, words: Sequence[str], positions: Sequence[str]
) -> Rows:
    for option in recipe.options:
        if recipe.max_args != 1 and any(pair.name == WHOLE for pair in option.pairs):
            raise click.UsageError(f"With -n, {{}} is several values, and {option.flag} takes one.")

    values: Iterator[str] = itertools.chain.from_iterable(rows)
    if isinstance(recipe.max_args, int):
        return groups.of_size(values, recipe.max_args, positions)
    room = _COMMAND_LINE_BYTES - len(common.exact_bytes(" ".join(words)))
    return groups.that_fit(values, template.size_with, room, recipe.shares)


def _read_rows(recipe: Recipe, source: Source, command: Command) -> tuple[list[str], Rows]:
    """The columns that the command uses, and their values. Plain lines have no columns."""
    needed = command.names(Intent.CERTAIN, Intent.LIKELY)
    doubtful = [name for name in command.names(Intent.UNLIKELY) if name not in needed]
    if recipe.no_header:
        needed = [name for name in needed if name == WHOLE or name.isdecimal()]
        doubtful = [name for name in doubtful if name.isdecimal()]
    if recipe.is_table and (recipe.separator or WHOLE in needed or not needed + doubtful):
        raise click.UsageError("Write {column}, or {1} if there is no header, with no {} or -0.")
    if recipe.separator or not {*needed, *doubtful} - {WHOLE}:
        return [], source.values()

    # Plain values are the common case, and should not wait for the table reader to load.
    from runward.cli.batch.plans import columns

    layout = columns.Layout(recipe.colsep, recipe.no_header, recipe.header_line)
    return columns.read(source, layout, command, needed, doubtful)
