"""A cluster's batches on disk, in the core's own format, so that the core does all the reading.

Every file but the summary only ever grows, which lets a client keep its copy by appending.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import struct
import time
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import NamedTuple

from runward._errors import ConflictError, StorageError
from runward._ops import Json

STREAMS = ("stdout", "stderr")
PLAN, JOURNAL, SUMMARY = "plan.jsonl", "journal.jsonl", "summary"
_FORMAT = b"1\n"
_APPOINTMENT = "coordinator"
_HOUR_US = 3_600_000_000
_PRUNE_INTERVAL_S = 600
_ROSTER_ROW = struct.Struct("<cx14sIIQ32x")

encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder().raw_decode


def now_us() -> int:
    return time.time_ns() // 1000


def batch_line(round: int, event: str, details: Json) -> str:
    return f"\n{encode({'attempt': round, 'event': {event: details}})}\n"


def tally_of(ended: Json) -> str:
    """The count that an ending falls under."""
    outcome: str = ended["outcome"]
    if outcome == "exited" and ended.get("exit_code") == 0:
        return "succeeded"
    return outcome if outcome in ("stopped", "skipped", "lost") else "failed"


def fingerprint(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _checksum(content: bytes) -> int:
    """The core's FNV-1a."""
    return reduce(
        lambda sum, byte: (sum ^ byte) * 0x100000001B3 % 2**64, content, 0xCBF29CE484222325
    )


@contextlib.contextmanager
def storing(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot store {what} in {error.filename or 'its directory'}: {error.strerror}"
        raise StorageError(message, "Make room there, or mend its permissions.") from error


def _make_directory(path: Path) -> None:
    if not path.is_dir():
        _make_directory(path.parent)
        path.mkdir(0o700, exist_ok=True)


def open_private(path: Path, flags: int = 0) -> int:
    _make_directory(path.parent)
    return os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o600)


def write(path: Path, content: bytes, offset: int | None = None) -> None:
    """Appends, or writes at `offset`."""
    with open(open_private(path, os.O_APPEND if offset is None else 0), "wb") as file:
        file.seek(offset or 0)
        file.write(content)


def publish(path: Path, content: bytes, *, replace: bool = True) -> bool:
    """Makes a file appear whole. Says whether it did, which without `replace` it may not."""
    draft = path.with_name(f"draft.{os.urandom(6).hex()}")
    try:
        write(draft, content)
        (os.replace if replace else os.link)(draft, path)
    except FileExistsError:
        return False
    finally:
        draft.unlink(missing_ok=True)
    return True


def read_range(path: Path, offset: int, size: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(offset)
        return file.read(size)


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def lines_of(content: bytes) -> Iterator[tuple[Json, str]]:
    """The objects of a file that is appended to, each with its text. A torn line is left out."""
    for line in content.decode(errors="replace").split("\n"):
        if line:
            try:
                yield _decode(line)[0], line
            except ValueError:
                continue


class Manifest(NamedTuple):
    """What there is to copy. The output that the journal speaks of is all within these sizes."""

    sizes: dict[str, int]
    #: Only that of a finished batch.
    summary: bytes | None


class Appointment(NamedTuple):
    """Only the actor of this name writes to the round, and Ray lets one actor have a name."""

    batch_id: str
    round: int
    coordinator: str


def _read_appointment(path: Path) -> Appointment | None:
    try:
        return Appointment(*json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None


def appointments(home: Path) -> list[Appointment]:
    return [*filter(None, map(_read_appointment, home.glob(f"live/*/{_APPOINTMENT}")))]


class BatchDirectory:
    def __init__(self, home: Path, batch_id: str) -> None:
        self.home, self.id = home, batch_id
        self.path = home / "batches" / batch_id
        self.plan, self.journal = self.path / PLAN, self.path / JOURNAL

    def keeper(self, round: int) -> str:
        """It names no machine, so the core takes it for alive, and leaves its work to us."""
        return f"{0:016x}{self.id[2:]}{round:08x}"

    def header(self) -> Json:
        with open(self.plan, "rb") as file:
            header: Json = json.loads(file.readline())
        return header

    def reveal(self, journal: bytes) -> None:
        """Makes a batch whose plan is there visible, with the first lines of its journal."""
        header = self.header()
        publish(self.home / "format", _FORMAT, replace=False)
        hour = str(header["created_us"] // _HOUR_US)
        index = self.home / "workspaces" / header["place"]["workspace"] / "batches" / hour
        write(index, f"{self.id}\n".encode())
        publish(self.journal, journal, replace=False)

    def _live(self, round: int) -> Path:
        return self.home / "live" / self.keeper(round)

    def coordinator(self, round: int) -> str | None:
        appointment = _read_appointment(self._live(round) / _APPOINTMENT)
        return appointment and appointment.coordinator

    def open_round(self, round: int, request: Json, coordinator: str) -> None:
        """Of the request that began the round, it keeps what goes into each chunk's own."""
        workspace = _checksum(self.header()["place"]["workspace"].encode())
        row = _ROSTER_ROW.pack(b"k", self.id.encode(), 2**32 - 1, round, workspace)
        write(self._live(round) / "roster", row, 0)
        publish(self._live(round) / _APPOINTMENT, encode([self.id, round, coordinator]).encode())
        extras = {name: request[name] for name in ("spool", "env_defaults") if request.get(name)}
        opened = {"keeper": self.keeper(round), "keeper_pid": 0, "extras": extras}
        line = batch_line(round, "opened", opened).encode()
        if round == 1:
            self.reveal(line)
        else:
            write(self.journal, line)

    def summarise(self, round: int, summary: Json) -> None:
        """Saves readers a replay of the journal. One that meets a torn summary does replay it."""
        fixed = {"round": round, "keeper": self.keeper(round), "keeper_pid": 0}
        text = encode({"finished": False, "journal_bytes": 0, **summary, **fixed}).encode()
        write(self.path / SUMMARY, b"%016x %s\n" % (_checksum(text), text), 0)

    def close_round(self, round: int, summary: Json) -> None:
        at_us = now_us()
        line = batch_line(round, "closed", {"at_us": at_us}).encode()
        # This summary counts only once the journal has this length, so both appear at once.
        length = size_of(self.journal) + len(line)
        closing = {"finished": True, "ended_us": at_us, "journal_bytes": length}
        self.summarise(round, summary | closing)
        write(self.journal, line)
        shutil.rmtree(self._live(round), ignore_errors=True)

    def manifest(self) -> Manifest:
        # The journal is measured first because it is written last.
        sizes = {JOURNAL: size_of(self.journal), PLAN: size_of(self.plan)}
        for output in self.path.glob("output/[0-9]*"):
            if not output.name.endswith("-spool"):
                sizes[f"output/{output.name}"] = size_of(output)
        summary = None
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError):
            sealed = (self.path / SUMMARY).read_bytes().partition(b"\n")[0]
            if json.loads(sealed.partition(b" ")[2])["journal_bytes"] == sizes[JOURNAL]:
                summary = sealed
        return Manifest(sizes, summary)


class Claim:
    """An idempotency key, in the form that the core prunes. The caller excludes other writers."""

    def __init__(self, home: Path, place: Json, operation: str, key: str, request: str) -> None:
        name = fingerprint([place["workspace"], place.get("account"), operation, key])
        self._path, self._request = home / "claims" / name, request
        holders = lines_of(self._path.read_bytes() if self._path.exists() else b"")
        # It is written before the batch appears, and counts only if that has happened.
        real = [each for each, _ in holders if BatchDirectory(home, each["id"]).journal.exists()]
        self.holder = real[-1] if real else None
        if self.holder and self.holder["request"] != request:
            raise ConflictError(
                f"the idempotency key {key!r} was used for another request, on {self.holder['id']}",
                "Repeat that request unchanged, or use a new key.",
            )

    def grant(self, batch_id: str, round: int) -> None:
        holder = {"id": batch_id, "attempt": round, "request": self._request}
        write(self._path, f"\n{encode(holder)}\n".encode())


def is_time_to_prune(home: Path) -> bool:
    """True once in a while. No keeper runs in these directories, so nobody else prunes them."""
    stamp = home / "pruned"
    with contextlib.suppress(FileNotFoundError):
        if time.time() - stamp.stat().st_mtime < _PRUNE_INTERVAL_S:
            return False
    return publish(stamp, b"")
