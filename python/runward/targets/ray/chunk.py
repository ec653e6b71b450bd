"""What has come of a chunk, read from the journal and the output of its local batch."""

from __future__ import annotations

import re
import struct
import time
from pathlib import Path

from runward._ops import Json
from runward.targets.ray import store
from runward.targets.ray.messages import Ending, Extract, Inquiry, Report

#: A stream on disk begins with: its attempt, its cap, and the bytes produced, stored and claimed.
_STREAM_HEADER = struct.Struct("<5Q")
_LARGEST_INLINE_STREAM = 1 << 20
_REPORT_BYTES = 4 << 20
_OWN_FILES = ("screen", "stdout-spool", "stderr-spool")
_OWNER_DIED = {
    "outcome": "lost",
    "error": "its node's actor died",
    "exit_code": None,
    "signal": None,
}
_UNSUPERVISED = {"outcome": "lost", "error": "its keeper and its runner died"}


_PLACE = re.compile(r',"seat":\{[^}]*\}|,"output_at":\[[^]]*\]')

#: Parsed, and as the text between its braces, which is far cheaper to keep than to make again.
Event = tuple[Json, str]


class ChunkLog:
    def __init__(self, home: Path, chunk_id: str) -> None:
        self.directory = store.BatchDirectory(home, chunk_id)
        self.began = time.monotonic()
        self._read_bytes = 0
        self._started: dict[int, Event] = {}
        self._ended: dict[int, Event] = {}
        #: Once the batch has halted: the only tasks that can still have started.
        self._spared: set[int] | None = None
        #: Why its keeper gave up, if it did, as when it can start no process.
        self._fault: str | None = None

    def _catch_up(self) -> None:
        fresh = store.read_range(self.directory.journal, self._read_bytes, -1)
        whole = fresh[: fresh.rfind(b"\n") + 1]
        self._read_bytes += len(whole)
        for line, text in store.lines_of(whole):
            event = line["event"]
            if "started" in event:
                self._started[line["task"]] = event["started"], _members(text)
            elif "ended" in event:
                self._ended.setdefault(line["task"], (event["ended"], _members(text)))
            elif "halted" in event and self._spared is None:
                self._spared = set(event["halted"]["except"])
                if event["halted"]["tally"] == "stopped":
                    self._fault = event["halted"]["error"]

    def report(self, inquiry: Inquiry, status: Json) -> Report:
        """All that the coordinator lacks. `status` is the local batch's, from before this call."""
        self._catch_up()
        is_finished = status["state"] == "finished"
        stopped = {position for position, _ in inquiry.stops}
        report, room = Report([], [], [], is_finished, refusal=self._fault), _REPORT_BYTES
        for position in sorted(inquiry.held):
            started, ended = self._started.get(position), self._ended.get(position)
            if not started and self._is_unstarted(position, ended):
                report.returned.append(position)
            elif ended or is_finished:
                if room <= 0:
                    return report._replace(is_last=False)
                ended = ended or _event(_UNSUPERVISED)
                if ended[0]["outcome"] == "stopped" and stopped.isdisjoint((position, None)):
                    # Nobody asked: it followed its owner, and may have done any part of its work.
                    ended = _event(ended[0] | _OWNER_DIED)
                ending = self._ending(position, started, ended)
                for stream in ending.streams:
                    room -= len(stream) if isinstance(stream, bytes) else 0
                report.ended.append(ending)
            elif started and position not in inquiry.started:
                report.started.append((position, _without_place(started)))
        if is_finished or report.returned:
            busy_s = (time.monotonic() - self.began) * status["concurrency"]
            report = report._replace(seconds_each=busy_s / max(len(self._ended), 1))
        return report

    def _is_unstarted(self, position: int, ended: Event | None) -> bool:
        if ended:
            return ended[0]["outcome"] in ("stopped", "skipped")
        return self._spared is not None and position not in self._spared

    def _ending(self, position: int, started: Event | None, ended: Event) -> Ending:
        tally = store.tally_of(ended[0])
        if started is None:
            return Ending(position, tally, None, ended[1])
        produced = ended[0]["usage"]["produced"] if "usage" in ended[0] else (True, True)
        if not any(produced):
            return Ending(position, tally, _without_place(started), ended[1])
        streams = tuple(
            self._stream(position, started[0], number) if size else b""
            for number, size in enumerate(produced)
        )
        names = (f"output/{position}.1.{extension}" for extension in _OWN_FILES)
        files = (Extract(name, 0, store.size_of(self.directory.path / name)) for name in names)
        present = tuple(file for file in files if file.size)
        return Ending(position, tally, _without_place(started), ended[1], streams, present)

    def _stream(self, position: int, started: Json, number: int) -> bytes | Extract:
        seat, offset = started["seat"], started["output_at"][number]
        name = f"output/{seat['keeper']}.{seat['number']}.{store.STREAMS[number]}"
        try:
            with open(self.directory.path / name, "rb") as file:
                file.seek(offset)
                header = file.read(_STREAM_HEADER.size)
                tag, cap, _, stored, _ = _STREAM_HEADER.unpack(header)
                if tag != position << 32 | 1:
                    return b""
                if (size := min(stored, cap)) > _LARGEST_INLINE_STREAM:
                    return Extract(name, offset, len(header) + size)
                return header + file.read(size)
        except (FileNotFoundError, struct.error):
            # It printed nothing before its runner died, or the disk had no room for it.
            return b""


def _members(line: str) -> str:
    """Of a task's line, which is `{..., "event": {KIND: {MEMBERS}}}`."""
    return line.split("{", 3)[3][:-3]


def _event(members: Json) -> Event:
    return members, store.encode(members)[1:-1]


def _without_place(started: Event) -> str:
    """Where the output is, is for the coordinator to say."""
    return _PLACE.sub("", started[1])
