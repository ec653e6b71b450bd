"""A file that spells each task out: a shell command a line, or JSON."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping

from runward import _requests
from runward._errors import Error, InvalidArgumentError
from runward._ops import Json
from runward.cli.plans.source import Source, filled_lines

#: No shell command begins like this: `{ a; b; }` and `[ -f x ]` have a space and no quote or colon.
_JSON_LINE = re.compile(r"""^[ \t]*(?:\{\s*["'“]\w+["'”]\s*:|\["|\[\s*"[^"]*"\s*,|\[\s*\{)""", re.M)
_BETWEEN_VALUES = re.compile(r"(?:\s+|,|(?:#|//).*)*")
_JSON_HINT = 'A task is like {"command": "make"} or ["gzip", "a.txt"], one on each line.'


def read_tasks(source: Source, placement: Mapping[str, object]) -> list[_requests.Task]:
    if source.suffix in (".csv", ".tsv"):
        hint = f"Say what to run for each row: runward batch {source.name} -- PROGRAM {{column}}"
        raise InvalidArgumentError(f"{source.name} is a table, not a list of commands", hint)
    text = source.text()
    if source.suffix not in (".jsonl", ".ndjson", ".json") and not _JSON_LINE.search(text):
        return list(_commands(text))
    source.require_unicode(text)
    tasks: list[_requests.Task] = []
    for line, task in _json_values(source, text):
        if not isinstance(task, list | dict):
            raise source.mistake(line, f"{json.dumps(task):.60} is not a task", _JSON_HINT)
        try:
            _requests.check_tasks([task], placement)
        except Error as error:
            raise source.mistake(line, error.message.partition(": ")[2], error.hint) from None
        tasks.append(task)
    return tasks


def _commands(text: str) -> Iterator[Json]:
    command = ""
    for line in filled_lines(text):
        if command or not line.lstrip().startswith("#"):
            command += line
            # As in a script, a final backslash continues the line. Half a command must not run.
            if (len(line) - len(line.rstrip("\\"))) % 2:
                command += "\n"
            else:
                yield {"command": command}
                command = ""
    if command:
        yield {"command": command}


def _without_repeats(pairs: list[tuple[str, object]]) -> Json:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"{next(key for key in keys if keys.count(key) > 1)!r} is given twice")
    return mapping


def _json_values(source: Source, text: str) -> Iterator[tuple[int, object]]:
    """Values with the line that each begins on. One may span lines, and an array may hold them."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    position, line, counted = 0, 1, 0
    end = len(text)
    if opening := re.match(r"\s*\[(?=\s*[\[{])", text):
        position, end = opening.end(), len(text.rstrip()) - 1
        if text[end] != "]":
            raise source.mistake(text.count("\n", 0, end) + 1, "the list of tasks is not closed")
    while (gap := _BETWEEN_VALUES.match(text, position)) and gap.end() < end:
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        try:
            value, position = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            problem = f"this is not JSON ({error.msg}, at {error.lineno}:{error.colno})"
            raise source.mistake(line, problem, _JSON_HINT) from None
        except (ValueError, RecursionError) as error:
            raise source.mistake(line, str(error), _JSON_HINT) from None
        yield line, value
