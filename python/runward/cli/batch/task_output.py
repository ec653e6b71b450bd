"""A batch's tasks as they finish, and their output, each task's in one piece."""

from __future__ import annotations

import itertools
import os
import select
from collections.abc import Callable, Iterator, Mapping, Sequence

from runward._base.ops import Json, run_blocking
from runward._client.hints import about_encoding
from runward._client.listing import page_of_tasks
from runward._client.routing import Client, Ref
from runward._client.waiting import wait_for, wait_for_progress
from runward._model.fields import TALLIES, UNFINISHED
from runward._model.results import BatchStatus, State, Status, TaskPage
from runward.cli import common
from runward.cli.foreground import streams
from runward.cli.render import wording

_PAGE = 1000
_ENDED = [tally for tally in TALLIES if tally not in UNFINISHED]
#: Looking once a task would take the CPU from short tasks, so they gather for this long.
_GATHER_S = 0.05
#: They gather for twice as long once this many have finished between two looks.
_MANY = 50


def finished_tasks(
    client: Client,
    batch: BatchStatus,
    *,
    in_order: bool,
    follow: bool = True,
    start: int | None = 0,
    silent_too: bool = False,
    with_output: bool = False,
    tick_s: float | None = None,
) -> Iterator[TaskPage]:
    """Each finished task once, in input order or as they finish.

    A `start` of None leaves out those that succeeded before a retry. With `tick_s` a page comes
    at least that often, if only an empty one. Tasks with no output may be left out.
    """
    ref, limit = Ref.of(batch), _PAGE
    while True:
        must_wait_turn = in_order and follow and batch.state is not State.FINISHED
        page = run_blocking(
            page_of_tasks(
                client,
                ref,
                start=start,
                limit=limit if must_wait_turn else _PAGE,
                tallies=() if follow else _ENDED,
                as_finished=not in_order,
                attempted=not (silent_too or must_wait_turn),
                printed=not silent_too,
                with_output=with_output,
            )
        )
        if must_wait_turn:
            page = _up_to_first_unfinished(page)
            # Statuses past a slow task would be read again and again.
            limit = min(2 * len(page.tasks) + 2, _PAGE)
        yield page
        is_rapid = wording.done(page.status) - wording.done(batch) >= _MANY
        batch, start = page.status, page.next
        if page.more:
            continue
        if batch.state is State.FINISHED or not follow:
            return
        run_blocking(wait_for(client, ref, {"wait_s": _GATHER_S * (2 if is_rapid else 1)}))
        run_blocking(wait_for_progress(client, ref, wording.done(batch), tick_s))


def all_tasks(client: Client, batch: BatchStatus, tallies: Sequence[str] = ()) -> Iterator[Status]:
    """As they stand, in input order."""
    start, more = 0, True
    while more:
        page = run_blocking(page_of_tasks(client, Ref.of(batch), start=start, tallies=tallies))
        yield from page.tasks
        start, more = page.next, page.more


def _up_to_first_unfinished(page: TaskPage) -> TaskPage:
    ready = list(itertools.takewhile(lambda task: task.state is State.FINISHED, page.tasks))
    if len(ready) == len(page.tasks):
        return page
    return page._replace(tasks=ready, next=page.tasks[len(ready)].index or 0, more=False)


def print_in_turn(
    client: Client,
    tasks: Sequence[Status],
    known: Mapping[str, Sequence[bytes]],
    tag_of: Callable[[Status], str | None],
) -> bool:
    """As `print_output` for each task. Those whose output is `known` share their writes."""
    writes = _JoinedWrites()
    is_mid_line = False
    for task in tasks:
        tag = tag_of(task)
        if (output := known.get(task.run_id)) is None:
            writes.flush()
            is_mid_line = print_output(client, task, tag)
            continue

        is_mid_line = False
        for descriptor, data in zip(streams.DESCRIPTORS.values(), output, strict=True):
            if data:
                whole = data if tag is None else _tagged(data, tag)
                writes.add(descriptor, whole)
                is_mid_line |= not whole.endswith(b"\n") and os.isatty(descriptor)
    writes.flush()
    return is_mid_line


def _tagged(data: bytes, tag: str) -> bytes:
    prefix = _prefix(tag)
    return prefix + data.removesuffix(b"\n").replace(b"\n", b"\n" + prefix) + b"\n"


def _prefix(tag: str | None) -> bytes:
    return b"" if tag is None else common.exact_bytes(f"{tag}\t")


class _JoinedWrites:
    """Joins pieces up to the size that a pipe never mixes with another process's writes."""

    def __init__(self) -> None:
        self._descriptor, self._data = 1, b""

    def add(self, descriptor: int, data: bytes) -> None:
        if descriptor != self._descriptor or len(self._data) + len(data) > select.PIPE_BUF:
            self.flush()
        self._descriptor = descriptor
        self._data += data

    def flush(self) -> None:
        data, self._data = self._data, b""
        common.write(self._descriptor, data)


def print_output(client: Client, task: Status, tag: str | None) -> bool:
    """Prints all of it, whatever the cap. Returns whether it left a terminal in mid-line."""
    prefix = _prefix(tag)
    is_mid_line = False
    for stream, descriptor in streams.DESCRIPTORS.items():
        if streams.produced(task, stream):
            lines = _Lines(streams.own(stream), prefix)
            run_blocking(streams.copy(client, task, stream, lines.write, spool=True))
            if lines.is_open and tag is not None:
                lines.write(b"\n")
            is_mid_line |= lines.is_open and os.isatty(descriptor)
    return is_mid_line


def json_with_output(
    client: Client, task: Status, *, spool: bool, known: Sequence[bytes] | None = None
) -> Json:
    flat = task.to_json()
    for position, stream in enumerate(streams.DESCRIPTORS):
        data = bytearray(known[position] if known else b"")
        if not known:
            run_blocking(streams.copy(client, task, stream, data.extend, spool=spool))
        try:
            flat[stream] = data.decode()
        except UnicodeDecodeError:
            flat[stream] = data.decode(errors="replace")
            flat["warnings"] = [*flat.get("warnings", ()), about_encoding(stream)]
    return flat


class _Lines:
    def __init__(self, sink: streams.Sink, prefix: bytes) -> None:
        self._sink, self._prefix = sink, prefix
        self.is_open = False

    def write(self, data: bytes) -> None:
        if not data:
            return
        if self._prefix:
            inside = data[:-1].replace(b"\n", b"\n" + self._prefix)
            data = (b"" if self.is_open else self._prefix) + inside + data[-1:]
        self._sink(data)
        self.is_open = not data.endswith(b"\n")
