"""Values on the command line: `:::`, files after `::::`, and either linked with a `+`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import click

from runward._requests import within_task_limit
from runward.cli import common, wording

MARKS = (":::", ":::+", "::::", "::::+")


class Values(NamedTuple):
    #: Either the values, or the name of the file that holds them.
    given: Sequence[str] | str
    #: It goes step by step with the list before it, and not in every combination.
    is_linked: bool


def split(words: Sequence[str]) -> tuple[Sequence[str], list[Values]]:
    """The command, and the lists that follow it."""
    cuts = [*(at for at, word in enumerate(words) if word in MARKS), len(words)]
    lists: list[Values] = []
    for at, end in itertools.pairwise(cuts):
        mark, after = words[at], words[at + 1 : end]
        is_linked = mark.endswith("+")
        if is_linked and not lists:
            raise click.UsageError(f"{mark} links to the list before it, and there is none.")
        if not mark.startswith("::::"):
            lists.append(Values(after, is_linked))
        elif not after:
            raise click.UsageError(f"Give a file of values after {mark}.")
        else:
            lists += [Values(path, is_linked) for path in after]
    return words[: cuts[0]], lists


def combine(
    lists: Sequence[Values], read: Callable[[str], Iterator[tuple[str]]]
) -> Iterator[Sequence[str]]:
    groups: list[list[Sequence[str]]] = []
    for given, is_linked in lists:
        values = (
            within_task_limit(each for (each,) in read(given)) if isinstance(given, str) else given
        )
        if is_linked:
            groups[-1].append(values)
        else:
            groups.append([values])

    for group in groups:
        if extra := max(map(len, group)) - min(map(len, group)):
            left = wording.counted(extra, "value")
            common.note(f"linked lists differ in length, so the longest has {left} left unused")
    linked = [list(zip(*group, strict=False)) for group in groups]
    return (tuple(itertools.chain(*parts)) for parts in itertools.product(*linked))
