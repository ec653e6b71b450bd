"""What passes between a client, the gateway, a coordinator and a node.

An inquiry says all that the coordinator wants and all that it still lacks. So any inquiry can be
repeated, and either side can be killed and start again from what is on its disk.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

JOURNAL = "journal.jsonl"


class Manifest(NamedTuple):
    batch_id: str
    #: The files to copy, in order, each with its size.
    files: list[tuple[str, int]]
    #: Only that of a finished batch.
    summary: str | None


class Answer(NamedTuple):
    reply: Any = None
    #: Given if there are results to copy.
    manifest: Manifest | None = None
    #: With this in place of a reply, the client answers from its copy.
    copy: Literal["current", "only"] | None = None


class Inquiry(NamedTuple):
    """A task is known by its position in its chunk."""

    chunk_id: str
    #: The tasks whose fate the coordinator does not know, and those of them that it knows started.
    held: set[int]
    started: set[int]
    #: Positions, or None for the whole chunk, each with a `kill_after_s` and a `signal`.
    stops: list[tuple[int | None, float | None, str | None]]
    #: Start no more of them.
    drain: bool
    #: Lines of the plan and the options of a local batch, until the node is known to have them.
    order: tuple[bytes, str] | None
    #: The rest of that batch's request, as JSON.
    extras: str


class Report(NamedTuple):
    #: From the node's core to the head's. Empty if there is no news.
    results: bytes = b""
    #: Output that must be fetched first: a file, offset and size there, and a file and offset here.
    pieces: Sequence[tuple[str, int, int, str, int]] = ()
    #: Nothing is left to run. A task that has not been reported has not started.
    is_last: bool = True
    #: How long a task has kept a slot, on average.
    seconds_each: float | None = None
    #: Why the node cannot run chunks.
    refusal: str | None = None
    #: How long the chunk's templates took to start, in a warm batch.
    imports_s: float = 0.0
