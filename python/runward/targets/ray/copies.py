"""What has been fetched from a cluster: a state directory that the core reads like any other.

A batch's files only grow, and every writer puts the same bytes at the same offsets. So any number
of processes may fetch at once with no lock, and one that is interrupted leaves a valid prefix.
"""

from __future__ import annotations

import contextlib
import json
import re
import shutil
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from runward._errors import NotFoundError, StorageError
from runward._ops import Op, blocking, has_passed
from runward.targets.local import LocalTarget
from runward.targets.ray import store

if TYPE_CHECKING:
    from runward import _wire as wire

Piece = tuple[str, int, int]

_MESSAGE_BYTES = 4 << 20
_FORGOTTEN_AFTER_S = 15 * 86_400
_OUTPUT_FILE = re.compile(r"output/[0-9a-f.]+\.(stdout|stderr|screen)")
#: It holds the length of the journal at a time when all the output that it names was here.
_WHOLE_AT = "whole-at"
_ABANDONED = "abandoned"


class Copies:
    def __init__(self, home: Path) -> None:
        self._home = home
        self.reader = LocalTarget(str(home))

    def status(self, scope: Mapping[str, object], reference: str) -> wire.Status | None:
        try:
            status: wire.Status = json.loads(
                self.reader.client.status(json.dumps(scope), reference)
            )
        except NotFoundError:
            return None
        return status

    def whole_length(self, batch_id: str) -> int:
        """The journal's length if no output that it names is missing, and otherwise 0."""
        directory = store.BatchDirectory(self._home, batch_id)
        length = store.size_of(directory.journal)
        with contextlib.suppress(FileNotFoundError):
            if (directory.path / _WHOLE_AT).read_text() == str(length):
                return length
        return 0

    def abandon(self, batch_id: str) -> None:
        """Ends a batch whose cluster has been replaced. What was unfinished then reads lost."""
        directory = store.BatchDirectory(self._home, batch_id)
        status = self.status({"workspace": "default"}, batch_id)
        if status and "batch_id" in status and status["state"] != "finished":
            closed = store.batch_line(status["round"], "closed", {"at_us": store.now_us()})
            with store.storing("the batch's end"):
                store.write(directory.path / _ABANDONED, b"")
                store.write(directory.journal, closed.encode())

    def update(
        self,
        batch_id: str,
        manifest: store.Manifest,
        fetch: Callable[[list[Piece]], Op[list[bytes]]],
        deadline: float | None,
    ) -> Op[None]:
        """Fetches what is new: all the statuses, and then output until the deadline."""
        directory = store.BatchDirectory(self._home, batch_id)
        length = manifest.sizes[store.JOURNAL]
        with store.storing("a copy of the batch"):
            if (directory.path / _ABANDONED).exists():
                # The settings pointed at another cluster for a time, and this one has it after all.
                shutil.rmtree(directory.path)
                self.reader = LocalTarget(str(self._home))
            if self.whole_length(batch_id) >= length:
                return
            for pieces in _what_is_lacking(directory, manifest):
                if has_passed(deadline) and _OUTPUT_FILE.fullmatch(pieces[0][0]):
                    break
                contents = yield from fetch(pieces)
                yield from blocking(partial(_store, directory, pieces, contents))
            else:
                store.publish(directory.path / _WHOLE_AT, b"%d" % length)
            if manifest.summary:
                store.publish(directory.path / store.SUMMARY, manifest.summary)
                if store.is_time_to_prune(self._home):
                    yield from blocking(self._prune)

    def _prune(self) -> None:
        self.reader.client.prune("{}")
        # The core spares what is unfinished, as a copy that nobody came back for is for ever.
        for journal in self._home.glob(f"batches/*/{store.JOURNAL}"):
            if time.time() - journal.stat().st_mtime > _FORGOTTEN_AFTER_S:
                journal.unlink()
                shutil.rmtree(journal.parent)


def _what_is_lacking(
    directory: store.BatchDirectory, manifest: store.Manifest
) -> list[list[Piece]]:
    """The pieces to ask for, message by message."""
    messages: list[list[Piece]] = []
    room = 0
    for name in (store.PLAN, store.JOURNAL, *filter(_OUTPUT_FILE.fullmatch, manifest.sizes)):
        end = manifest.sizes[name]
        for offset in range(store.size_of(directory.path / name), end, _MESSAGE_BYTES):
            size = min(end - offset, _MESSAGE_BYTES)
            if size > room:
                messages.append([])
                room = _MESSAGE_BYTES
            messages[-1].append((name, offset, size))
            room -= size
    return messages


def _store(directory: store.BatchDirectory, pieces: list[Piece], contents: list[bytes]) -> None:
    for (name, offset, size), content in zip(pieces, contents, strict=True):
        if len(content) != size:
            raise StorageError(f"the cluster's {name} of {directory.id} has been cut short")
        if name == store.JOURNAL and offset == 0:
            directory.reveal(content)
        # After `reveal` too, in case another process was first with a shorter piece.
        store.write(directory.path / name, content, offset)
