"""The tasks that an input makes, each when it is asked for. A plan can be gone through once."""

from __future__ import annotations

import json
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from json.encoder import encode_basestring_ascii as _quoted
from typing import TYPE_CHECKING, Any, TypeAlias

from runward._base.errors import Error, InvalidArgumentError
from runward._model import requests
from runward._model.task_file import SELF_CONTAINED
from runward.cli.batch.plans.source import Source
from runward.cli.batch.plans.template import Cells, Template, Values

if TYPE_CHECKING:
    from runward._model import wire

Rows: TypeAlias = Iterator[Sequence[str]]
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Plan(ABC):
    #: The labels that the command uses. Empty means all of them.
    columns: Sequence[str] = ()
    uses_slot = False
    #: Whether the tasks made so far can all go to the core as they are.
    is_self_contained = True

    @abstractmethod
    def _as_given(self) -> Iterator[requests.Task]: ...

    @abstractmethod
    def specs(self, first_number: int = 1) -> Iterator[wire.Spec]:
        """Checked, and with their labels and titles."""

    @abstractmethod
    def lines(self) -> Iterator[str]:
        """Each of `specs` as JSON. Common cases skip the encoder, for speed."""

    @property
    def tasks(self) -> list[requests.Task]:
        """As they could be written in a task file."""
        return requests.within_task_limit(self._as_given())


class Rewritten(dict[str, object]):
    """A task whose fields do not read as its author would have typed it."""

    __slots__ = ("as_typed",)
    as_typed: str


def as_typed(task: Any) -> str:
    """One of a plan's `tasks`, as a line for a shell."""
    if isinstance(task, Rewritten):
        return task.as_typed
    if isinstance(task, dict):
        return task.get("command") or shlex.join(task["argv"])
    return shlex.join(task)


def checked_task(task: Any, index: int, placement: Mapping[str, object]) -> wire.Spec:
    try:
        return requests.check_tasks([task], placement)[0]
    except Error as error:
        error.message = error.message.replace("task 0:", f"task {index}:", 1)
        raise


class Spelled(Plan):
    """Each task is written out in the input."""

    def __init__(self, tasks: Iterator[Any], placement: Mapping[str, object]) -> None:
        self._tasks, self._placement = tasks, placement

    def _as_given(self) -> Iterator[requests.Task]:
        return self._tasks

    def specs(self, first_number: int = 1) -> Iterator[wire.Spec]:
        for index, task in enumerate(self._tasks):
            # A task that is only a shell line needs no further check.
            if not (type(task) is dict and len(task) == 1 and task.get("command", "").strip()):
                task = checked_task(task, index, self._placement)
                self.is_self_contained &= SELF_CONTAINED.issuperset(task)
            yield task

    def lines(self) -> Iterator[str]:
        for spec in self.specs():
            is_line = len(spec) == 1 and "command" in spec
            yield f'{{"command":{_quoted(spec["command"])}}}' if is_line else _encode(spec)


class Filled(Plan):
    """Each task is the template, filled with a row. With no `columns`, values go by position.

    With a `source`, a value that cannot be used is reported with its line there.
    """

    def __init__(
        self,
        template: Template,
        rows: Rows,
        columns: Sequence[str],
        source: Source | None = None,
        *,
        is_one_value: bool = False,
    ) -> None:
        self._template, self._rows, self._source = template, rows, source
        self._is_one_value = is_one_value
        self.columns, self.uses_slot = columns, template.uses_slot
        self.is_self_contained = SELF_CONTAINED.issuperset(template.fields)

    def _values(self, number: int, row: Sequence[str]) -> Values:
        names = self.columns or map(str, range(1, len(row) + 1))
        return Values(number, row, dict(zip(names, row, strict=False)))

    def _fill(self, values: Values) -> Any:
        try:
            return self._template.fill(values)
        except InvalidArgumentError as error:
            if self._source is None:
                raise
            raise self._source.mistake(self._source.current, error.message, error.hint) from None

    def _as_given(self) -> Iterator[requests.Task]:
        for number, row in enumerate(self._rows, 1):
            values = self._values(number, row)
            task = self._fill(values)
            if self._template.is_rewritten:
                task = Rewritten(task if isinstance(task, dict) else {"argv": task})
                task.as_typed = self._template.as_typed(values)
            yield task

    def _spec(self, number: int, row: Sequence[str]) -> wire.Spec:
        values = self._values(number, row)
        task = self._fill(values)
        spec: Any = task if isinstance(task, dict) else {"argv": task}
        if self._template.fields or ("argv" in spec and not spec["argv"][0]):
            spec = checked_task(task, number - 1, {})

        spec["labels"] = row.labels if isinstance(row, Cells) else values.columns
        if title := self._template.title(values):
            spec["title"] = title
        checked: wire.Spec = spec
        return checked

    def specs(self, first_number: int = 1) -> Iterator[wire.Spec]:
        return (self._spec(number, row) for number, row in enumerate(self._rows, first_number))

    def lines(self) -> Iterator[str]:
        if not (self._is_one_value and self._template.is_verbatim):
            return map(_encode, self.specs())

        # One task is encoded with a mark for its value. The mark has NULs, which no command holds.
        mark = "\0runward\0"
        texts = _encode(self._spec(1, [mark])).split(_quoted(mark)[1:-1])
        return (
            _quoted(value)[1:-1].join(texts) if value else _encode(self._spec(number, [value]))
            for number, (value,) in enumerate(self._rows, 1)
        )
