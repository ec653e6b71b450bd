"""A run's output as exact bytes, all at once or as it comes. A gap in them is an error."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from runward._base.errors import OutputGapError
from runward._base.ops import Op, Wait
from runward._client.routing import Client, Ref, expect
from runward._client.waiting import status_of, wait_for_progress
from runward._model import operations
from runward._model.fields import Field
from runward._model.results import BatchStatus, Completed, State, Status, with_streams

if TYPE_CHECKING:
    from runward._model import wire


CHUNK_BYTES = 4 << 20
STREAM = Field("stream", "choice", "", choices=("stdout", "stderr"))
OFFSET = Field("offset", "integer", "")

#: A task's next attempt counts from nothing, so a wait for more than this one's bytes may not end.
_TASK_LOOK_AGAIN_S = 1.0


def read_bytes(
    client: Client,
    ref: Ref,
    stream: str,
    position: int,
    limit: int = CHUNK_BYTES,
    *,
    spool: bool = False,
) -> Op[tuple[int, bytes]]:
    """Exact bytes and their position, which is past `position` where the cap dropped some."""
    request: wire.ReadBytes = {
        "id": ref.id,
        "stream": STREAM.check(stream),
        "position": position,
        "limit": limit,
        "spool": spool,
    }
    reply, _ = yield from client.ask(ref, operations.READ_BYTES, request)
    return reply["position"], reply["data"]


def exact_output(
    client: Client, ref: Ref, stream: str, *, partial: bool, offset: int = 0
) -> Op[bytes]:
    status = expect(Status, (yield from status_of(client, ref)))
    data, _ = yield from _stored(client, status, stream, OFFSET.check(offset), partial=partial)
    return data


def with_output(client: Client, status: Status) -> Op[Completed]:
    """A finished run with all that is stored of its two streams."""
    streams, gaps = [], []
    for stream in ("stdout", "stderr"):
        data, gap = yield from _stored(client, status, stream, 0, partial=True)
        if gap:
            gap.hint = f"This result's output({stream!r}, partial=True) gives what was kept."
        streams.append(data)
        gaps.append(gap)
    return with_streams(status, streams, gaps)


def _stored(
    client: Client, status: Status, stream: str, position: int, *, partial: bool
) -> Op[tuple[bytes, OutputGapError | None]]:
    """The bytes from `position` on. With `partial`, the first gap is returned and not raised."""
    # Only as far as it had got, or a program that floods would keep us reading for ever.
    end = produced(status, stream)
    chunks, first_gap = [], None
    while position < end:
        try:
            chunks.append((yield from _read_chunk(client, status, stream, position)))
            position += len(chunks[-1])
        except OutputGapError as gap:
            if not partial:
                raise
            # Its traceback would keep this frame, and so a second copy of the output.
            position, first_gap = gap.resume_at, first_gap or gap.with_traceback(None)
    return b"".join(chunks), first_gap


def produced(status: Status, stream: str) -> int:
    return status.stdout_bytes if STREAM.check(stream) == "stdout" else status.stderr_bytes


def _read_chunk(client: Client, status: Status, stream: str, position: int) -> Op[bytes]:
    """At least one byte from `position`, which is before where the stream stood at `status`."""
    end = produced(status, stream)
    limit = min(end - position, CHUNK_BYTES)
    start, data = yield from read_bytes(client, Ref.of(status), stream, position, limit)
    if start == position and data:
        return data

    resume_at = start if start > position else end
    if status.output_pruned:
        cause = "has been pruned or forgotten"
    else:
        cause = "could not all be stored" if status.output_error else "outgrew max_output_bytes"
    gap = OutputGapError(
        f"the {stream} of {status.run_id} is incomplete: it {cause}",
        f"Bytes {position:,} to {resume_at:,} are missing. Go on with offset={resume_at}, or"
        f" get({status.run_id!r}).output(partial=True) gives what is stored.",
    )
    gap.resume_at = resume_at
    raise gap


class Follower:
    """One stream of a run as it comes, for `chunks` and `lines`."""

    def __init__(self, client: Client, ref: Ref, stream: str, offset: int) -> None:
        self._client = client
        self._ref = ref
        self._stream: str = STREAM.check(stream)
        self._position: int = OFFSET.check(offset)
        self._status: Status | None = None
        self._unfinished_line = bytearray()

    def next_chunk(self) -> Op[bytes]:
        """Waits for more bytes. There are none once the run has finished and all were given."""
        # A flood must not keep an event loop from its other work.
        yield Wait((), 0)

        status = self._status or (yield from self._look(status_of(self._client, self._ref)))
        while produced(status, self._stream) <= self._position:
            if status.state is State.FINISHED:
                return b""
            printed = status.stdout_bytes + status.stderr_bytes
            wait_s = None if status.index is None else _TASK_LOOK_AGAIN_S
            status = yield from self._look(
                wait_for_progress(self._client, self._ref, printed, wait_s)
            )

        try:
            chunk = yield from _read_chunk(self._client, status, self._stream, self._position)
        except OutputGapError:
            yield from self._confirm_attempt(status)
            raise
        yield from self._confirm_attempt(status)
        self._position += len(chunk)
        return chunk

    def next_lines(self) -> Op[list[str]]:
        """Waits for whole lines. The last of all may lack its newline."""
        while chunk := (yield from self.next_chunk()):
            self._unfinished_line += chunk
            if b"\n" in chunk:
                whole, _, self._unfinished_line = self._unfinished_line.rpartition(b"\n")
                return [line + "\n" for line in self._decode(whole).split("\n")]

        last, self._unfinished_line = self._unfinished_line, bytearray()
        return [self._decode(last)] if last else []

    def _decode(self, lines: bytearray) -> str:
        try:
            return lines.decode()
        except UnicodeDecodeError:
            message = (
                f"The {self._stream} of {self._ref.id} has bytes that are not UTF-8, given as"
                " U+FFFD. chunks() gives the exact bytes."
            )
            warnings.warn(message, UnicodeWarning, stacklevel=1)
            return lines.decode(errors="replace")

    def _confirm_attempt(self, status: Status) -> Op[None]:
        """What was just read of a task, or found missing, may have been its next attempt's."""
        if status.index is not None:
            yield from self._look(status_of(self._client, self._ref))

    def _look(self, asking: Op[Status | BatchStatus]) -> Op[Status]:
        earlier, status = self._status, expect(Status, (yield from asking))
        if earlier and status.index is not None and status.attempt != earlier.attempt:
            raise OutputGapError(
                f"{status.id} began attempt {status.attempt}, whose output starts afresh",
                "Go on with offset=0.",
            )
        self._status = status
        return status
