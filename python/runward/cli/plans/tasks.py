"""The tasks that an input makes, each when it is asked for. A plan can be gone through once."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from json.encoder import encode_basestring_ascii as _quoted
from typing import TYPE_CHECKING, Any, TypeAlias

from runward import _requests
from runward._errors import Error
from runward._task_file import SELF_CONTAINED
from runward.cli.plans.template import Cells, Template

if TYPE_CHECKING:
    from runward import _wire as wire

Rows: TypeAlias = Iterator[Sequence[str]]
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Plan(ABC):
    #: The labels that the command uses, if it does not use all.
    columns: Sequence[str] = ()
    uses_slot = False
    #: True of the tasks so far.
    is_self_contained = True

    @abstractmethod
    def _as_given(self) -> Iterator[_requests.Task]: ...

    @abstractmethod
    def specs(self, first_number: int = 1) -> Iterator[wire.Spec]:
        """Checked, and with their labels and titles."""

    @abstractmethod
    def lines(self) -> Iterator[str]:
        """The JSON of `specs`, made faster."""

    @property
    def tasks(self) -> list[_requests.Task]:
        """As they could be written in a task file."""
        return _requests.within_task_limit(self._as_given())


def _checked(task: Any, index: int, placement: Mapping[str, object]) -> wire.Spec:
    try:
        return _requests.check_tasks([task], placement)[0]
    except Error as error:
        error.message = error.message.replace("task 0:", f"task {index}:", 1)
        raise


class Spelled(Plan):
    """Each task is written out in the input."""

    def __init__(self, tasks: Iterator[Any], placement: Mapping[str, object]) -> None:
        self._tasks, self._placement = tasks, placement

    def _as_given(self) -> Iterator[_requests.Task]:
        return self._tasks

    def specs(self, first_number: int = 1) -> Iterator[wire.Spec]:
        for index, task in enumerate(self._tasks):
            # Reading it has shown all else that a check of a plain line would.
            if not (type(task) is dict and len(task) == 1 and task.get("command", "").strip()):
                task = _checked(task, index, self._placement)
                self.is_self_contained &= SELF_CONTAINED.issuperset(task)
            yield task

    def lines(self) -> Iterator[str]:
        for spec in self.specs():
            is_line = len(spec) == 1 and "command" in spec
            yield f'{{"command":{_quoted(spec["command"])}}}' if is_line else _encode(spec)


class Filled(Plan):
    """Each task is the template, filled with a row. With no `columns`, they go by position."""

    def __init__(
        self, template: Template, rows: Rows, columns: Sequence[str], *, is_one_value: bool = False
    ) -> None:
        self._template, self._rows, self._is_one_value = template, rows, is_one_value
        self.columns, self.uses_slot = columns, template.uses_slot

    def _named(self, row: Sequence[str]) -> dict[str, str]:
        return dict(zip(self.columns or map(str, range(1, len(row) + 1)), row, strict=False))

    def _as_given(self) -> Iterator[_requests.Task]:
        for number, row in enumerate(self._rows, 1):
            yield self._template.fill(number, row, self._named(row))

    def _spec(self, number: int, row: Sequence[str]) -> wire.Spec:
        named = self._named(row)
        task: Any = self._template.fill(number, row, named)
        spec: Any = task if isinstance(task, dict) else {"argv": task}
        if "argv" in spec and not task[0]:
            _checked(task, number - 1, {})

        spec["labels"] = row.labels if isinstance(row, Cells) else named
        if title := self._template.title(number, row, named):
            spec["title"] = title
        checked: wire.Spec = spec
        return checked

    def specs(self, first_number: int = 1) -> Iterator[wire.Spec]:
        return (self._spec(number, row) for number, row in enumerate(self._rows, first_number))

    def lines(self) -> Iterator[str]:
        if not (self._is_one_value and self._template.is_verbatim):
            return map(_encode, self.specs())

        # No command holds a NUL.
        mark = "\0runward\0"
        texts = _encode(self._spec(1, [mark])).split(_quoted(mark)[1:-1])
        return (
            _quoted(value)[1:-1].join(texts) if value else _encode(self._spec(number, [value]))
            for number, (value,) in enumerate(self._rows, 1)
        )
