"""What passes between a coordinator and a node. A task is known by its position in its chunk.

An inquiry says all that the coordinator wants and all that it still lacks. So any inquiry can be
repeated, and either side can be killed and start again from what is on its disk.
"""

from __future__ import annotations

from typing import NamedTuple

from runward._ops import Json


class Order(NamedTuple):
    #: Lines of the plan.
    tasks: bytes
    #: The rest of the request for a local batch.
    request: Json


class Inquiry(NamedTuple):
    chunk_id: str
    #: Sent until the node has shown that it has the chunk.
    order: Order | None
    #: The tasks whose fate the coordinator does not know, and those of them that it knows started.
    held: set[int]
    started: set[int]
    #: Positions, or None for the whole chunk, each with a `kill_after_s`.
    stops: set[tuple[int | None, float | None]]
    #: Start no more of them.
    drain: bool


class Extract(NamedTuple):
    """Bytes that may be too many for a report, and are read from the node in pieces."""

    file: str
    offset: int
    size: int


class Ending(NamedTuple):
    position: int
    tally: str
    #: The members of the journal's two events, as JSON text. The node does that work, so that
    #: the one coordinator need not. `started` is None if the program never ran.
    started: str | None
    ended: str
    #: Each stream as the core stores it, header and all.
    streams: tuple[bytes | Extract, ...] = ()
    #: Files that are the attempt's alone: a terminal's screen, and spools.
    files: tuple[Extract, ...] = ()


class Report(NamedTuple):
    started: list[tuple[int, str]]
    ended: list[Ending]
    #: Tasks that have not started here, and never will.
    returned: list[int]
    #: Nothing is left to run or to report.
    is_last: bool
    #: How long a task has kept a slot, on average.
    seconds_each: float | None = None
    #: Why the node cannot run chunks.
    refusal: str | None = None
