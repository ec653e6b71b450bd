"""Values on the command line: `:::`, files after `::::`, and either linked with a `+`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import click

from runward._requests import within_task_limit
from runward.cli import common, wording
from runward.cli.plans.source import Source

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


def combine(lists: Sequence[Values], source_of: Callable[[str], Source]) -> Iterator[Sequence[str]]:
    groups: list[list[Sequence[str] | str]] = []
    for given, is_linked in lists:
        if not is_linked:
            groups.append([])
        groups[-1].append(given)

    linked = [_link(group, source_of) for group in groups]
    return (tuple(itertools.chain(*parts)) for parts in itertools.product(*linked))


def _link(
    group: Sequence[Sequence[str] | str], source_of: Callable[[str], Source]
) -> list[tuple[str, ...]]:
    sources = {at: source_of(given) for at, given in enumerate(group) if isinstance(given, str)}
    numbers = [
        sources[at].numbers_of_values() if at in sources else range(1, len(given) + 1)
        for at, given in enumerate(group)
        if len(group) > 1
    ]
    values = [
        within_task_limit(each for (each,) in sources[at].values()) if at in sources else given
        for at, given in enumerate(group)
    ]

    for lines in zip(*numbers, strict=False):
        if min(lines) < max(lines):
            problem = "this is blank, and a linked list has a value here"
            hint = "Fill it in, or remove it. Linked lists are paired line by line."
            raise sources[lines.index(max(lines))].mistake(min(lines), problem, hint)
    if extra := max(map(len, values)) - min(map(len, values)):
        left = wording.counted(extra, "value")
        common.note(f"linked lists differ in length, so the longest has {left} left unused")
    return list(zip(*values, strict=False))
