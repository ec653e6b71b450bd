"""`--pipe`: the input is cut at line ends, and each part is the standard input of one task."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from runward._base.errors import InvalidArgumentError
from runward._model import requests
from runward.cli.batch.plans.tasks import Plan, Rewritten, checked_task
from runward.cli.batch.plans.template import Template, Values

if TYPE_CHECKING:
    from runward._model import wire

DEFAULT_BLOCK_BYTES = 1 << 20
#: A part is held in memory several times over on its way to its task.
MAX_PART_BYTES = 256 << 20


def by_size(chunks: Iterable[bytes], ending: bytes, size: int) -> Iterator[bytes]:
    """As many whole lines as fit `size`. A line that is longer is a part by itself.

    The parts do not depend on how the input arrives, so `--resume` finds the same tasks again.
    """
    held = bytearray()
    # There is no line end before this, once a line has been found too long.
    searched = 0
    for chunk in chunks:
        held += chunk
        while len(held) >= size:
            last = -1 if searched else held.rfind(ending, 0, size)
            end = last + 1 or held.find(ending, searched) + 1
            if not end:
                searched = len(held)
                break
            yield bytes(held[:end])
            del held[:end]
            searched = 0
        _require_small(held)
    if held:
        yield bytes(held)


def by_count(chunks: Iterable[bytes], ending: bytes, lines: int) -> Iterator[bytes]:
    held, lacking = bytearray(), lines
    for chunk in chunks:
        start, endings = 0, chunk.count(ending)
        while endings >= lacking:
            end = start
            for _ in range(lacking):
                end = chunk.index(ending, end) + 1
            yield bytes(held) + chunk[start:end]
            held.clear()
            start, endings, lacking = end, endings - lacking, lines

        held += chunk[start:]
        lacking -= endings
        _require_small(held)
    if held:
        yield bytes(held)


def _require_small(part: bytearray) -> None:
    if len(part) > MAX_PART_BYTES:
        raise InvalidArgumentError(
            f"a part of the input is over {MAX_PART_BYTES >> 20} MiB long",
            "Give a smaller -n. If its lines do not end in newlines, give -0 or --delimiter.",
        )


class Parts(Plan):
    """Each task is the template, with a part as its `input`. Its label says which lines it has."""

    is_self_contained = False

    def __init__(self, template: Template, parts: Iterator[bytes], ending: bytes) -> None:
        self._template, self._parts, self._ending = template, parts, ending
        self.uses_slot = template.uses_slot

    def _filled(self, first_number: int) -> Iterator[tuple[Values, dict[str, Any], str]]:
        """Each task's values, its fields, and the numbers of its lines."""
        first = 1
        for number, part in enumerate(self._parts, first_number):
            last = first + part.count(self._ending, 0, -1)
            values = Values(number, (), {})
            filled = self._template.fill(values)
            task = dict(filled) if isinstance(filled, dict) else {"argv": filled}
            task["input"] = part.decode("utf-8", "surrogateescape")
            yield values, task, f"{first}..{last}"
            first = last + 1

    def _as_given(self) -> Iterator[requests.Task]:
        for values, fields, lines in self._filled(1):
            task = Rewritten(fields)
            task.as_typed = f"{self._template.as_typed(values)}  # reads lines {lines}"
            yield task

    def specs(self, first_number: int = 1) -> Iterator[wire.Spec]:
        for values, fields, lines in self._filled(first_number):
            fields["labels"] = {"lines": lines}
            if title := self._template.title(values):
                fields["title"] = title
            yield checked_task(fields, values.number - 1, {})

    def lines(self) -> Iterator[str]:
        return map(json.dumps, self.specs())
