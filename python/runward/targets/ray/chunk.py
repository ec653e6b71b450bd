"""What has come of a chunk, read from the journal and the output of its local batch."""

from __future__ import annotations

import struct
import time
from pathlib import Path

from runward._ops import Json
from runward.targets.ray import store
from runward.targets.ray.messages import Ending, Extract, Inquiry, Report

#: A stream on disk begins with: its attempt, its cap, and the bytes produced, stored and claimed.
STREAM_HEADER = struct.Struct("<5Q")
_LARGEST_INLINE_STREAM = 1 << 20
_REPORT_BYTES = 4 << 20
_OWNER_DIED = {"outcome": "lost", "error": "its node's actor died"}


class ChunkLog:
    def __init__(self, home: Path, chunk_id: str) -> None:
        self.directory = store.BatchDirectory(home, chunk_id)
        self.began = time.monotonic()
        self._read_bytes = 0
        self._started: dict[int, Json] = {}
        self._ended: dict[int, Json] = {}
        #: Once the batch has halted: the only tasks that can still have started.
        self._spared: set[int] | None = None

    def _catch_up(self) -> None:
        fresh = store.read_range(self.directory.journal, self._read_bytes, -1)
        whole = fresh[: fresh.rfind(b"\n") + 1]
        self._read_bytes += len(whole)
        for line in store.lines_of(whole):
            match line["event"]:
                case {"started": started}:
                    self._started[line["task"]] = started
                case {"ended": ended}:
                    self._ended.setdefault(line["task"], ended)
                case {"halted": halted} if self._spared is None:
                    self._spared = set(halted["except"])

    def report(self, inquiry: Inquiry, status: Json) -> Report:
        """All that the coordinator lacks. `status` is the local batch's, from before this call."""
        self._catch_up()
        is_finished = status["state"] == "finished"
        stopped = {position for position, _ in inquiry.stops}
        report, room = Report([], [], [], is_finished), _REPORT_BYTES
        for position in sorted(inquiry.held):
            started, ended = self._started.get(position), self._ended.get(position)
            if self._is_unstarted(position, started, ended):
                report.returned.append(position)
            elif ended or is_finished:
                if room <= 0:
                    return report._replace(is_last=False)
                ended = ended or {"outcome": "lost", "error": "its keeper and its runner died"}
                if ended["outcome"] == "stopped" and stopped.isdisjoint((position, None)):
                    # Nobody asked: it followed its owner, and may have done any part of its work.
                    ended = {**ended, **_OWNER_DIED, "exit_code": None, "signal": None}
                ending = self._ending(position, started, ended)
                room -= sum(len(each) for each in ending.streams if isinstance(each, bytes))
                report.ended.append(ending)
            elif started and position not in inquiry.started:
                report.started.append((position, _members(started)))
        if is_finished or report.returned:
            busy_s = (time.monotonic() - self.began) * status["concurrency"]
            report = report._replace(seconds_each=busy_s / max(len(self._ended), 1))
        return report

    def _is_unstarted(self, position: int, started: Json | None, ended: Json | None) -> bool:
        if started:
            return False
        if ended:
            return ended["outcome"] in ("stopped", "skipped")
        return self._spared is not None and position not in self._spared

    def _ending(self, position: int, started: Json | None, ended: Json) -> Ending:
        tally, members = store.tally_of(ended), store.encode(ended)[1:-1]
        if started is None:
            return Ending(position, tally, None, members)
        produced = ended.get("usage", {}).get("produced", (True, True))
        if not any(produced):
            return Ending(position, tally, _members(started), members)
        streams = tuple(
            self._stream(position, started, number) if size else b""
            for number, size in enumerate(produced)
        )
        screen = self.directory.path / f"output/{position}.1.screen"
        shown = screen.read_bytes() if screen.exists() else None
        return Ending(position, tally, _members(started), members, streams, shown)

    def _stream(self, position: int, started: Json, number: int) -> bytes | Extract:
        seat, offset = started["seat"], started["output_at"][number]
        name = f"output/{seat['keeper']}.{seat['number']}.{store.STREAMS[number]}"
        try:
            with open(self.directory.path / name, "rb") as file:
                file.seek(offset)
                header = file.read(STREAM_HEADER.size)
                tag, cap, _, stored, _ = STREAM_HEADER.unpack(header)
                if tag != position << 32 | 1:
                    return b""
                if (size := min(stored, cap)) > _LARGEST_INLINE_STREAM:
                    return Extract(name, offset, len(header) + size)
                return header + file.read(size)
        except (FileNotFoundError, struct.error):
            # It printed nothing before its runner died, or the disk had no room for it.
            return b""


def _members(started: Json) -> str:
    """A start, less the place of its output, which is for the coordinator to say."""
    kept = {name: started[name] for name in started if name not in ("seat", "output_at")}
    return store.encode(kept)[1:-1]
