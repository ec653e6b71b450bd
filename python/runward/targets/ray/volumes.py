"""Finished tasks' output, gathered on the head in files that all tasks of a round share."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from runward.targets.ray import store
from runward.targets.ray.messages import Ending, Extract

#: Given a file, an offset and a size, it reads from the task's node.
Read = Callable[[str, int, int], Awaitable[bytes]]

_PIECE_BYTES = 4 << 20
#: Streams that take many messages to arrive have files of their own, and hold up no others.
_QUICK_SEAT, _BULK_SEAT = 1, 2
_TAG_BYTES = 8


class Volumes:
    def __init__(self, directory: store.BatchDirectory, round: int) -> None:
        self._output = directory.path / "output"
        self._keeper = directory.keeper(round)
        self._descriptors: dict[tuple[int, int], int] = {}
        self._bulk_turn = asyncio.Lock()
        #: For a start that has no output here, or none yet. A stream's tag shows whose it is not.
        self.nowhere = self._place(_QUICK_SEAT, [0, 0])

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _place(self, seat: int, offsets: list[int]) -> str:
        """The members of a `started` event that say where the output is."""
        return f'"seat":{{"keeper":"{self._keeper}","number":{seat}}},"output_at":{offsets}'

    def _path(self, seat: int, stream: int) -> Path:
        return self._output / f"{self._keeper}.{seat}.{store.STREAMS[stream]}"

    def _append(self, seat: int, stream: int, content: bytes) -> int:
        """Returns where the content begins."""
        if (seat, stream) not in self._descriptors:
            self._descriptors[seat, stream] = store.open_private(self._path(seat, stream))
        descriptor = self._descriptors[seat, stream]
        offset, written = os.lseek(descriptor, 0, os.SEEK_END), 0
        while written < len(content):
            written += os.write(descriptor, content[written:])
        return offset

    async def keep(self, task: int, attempt: int, ending: Ending, read: Read) -> str:
        """Stores an attempt's output, and says where."""
        is_bulky = any(isinstance(stream, Extract) for stream in ending.streams)
        seat, offsets = _BULK_SEAT if is_bulky else _QUICK_SEAT, [0, 0]
        tag = (task << 32 | attempt).to_bytes(_TAG_BYTES, "little")
        async with self._bulk_turn if is_bulky else contextlib.nullcontext():
            for number, stream in enumerate(ending.streams):
                if isinstance(stream, Extract):
                    offsets[number] = self._append(seat, number, tag)
                    async for _, piece in _pieces(stream, _TAG_BYTES, read):
                        self._append(seat, number, piece)
                elif stream:
                    offsets[number] = self._append(seat, number, tag + stream[_TAG_BYTES:])
        for file in ending.files:
            path = self._output / f"{task}.{attempt}{Path(file.file).suffix}"
            async for at, piece in _pieces(file, 0, read):
                store.write(path, piece, at)
        return self._place(seat, offsets)


async def _pieces(extract: Extract, start: int, read: Read) -> AsyncIterator[tuple[int, bytes]]:
    for at in range(start, extract.size, _PIECE_BYTES):
        size = min(_PIECE_BYTES, extract.size - at)
        piece = await read(extract.file, extract.offset + at, size)
        if len(piece) < size:
            raise OSError(0, "its node no longer has it")
        yield at, piece
