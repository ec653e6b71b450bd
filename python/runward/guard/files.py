"""Small private files in the state directory, shared by every server and command that uses it."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import time
from collections.abc import Iterator
from datetime import UTC, datetime

from runward._errors import StorageError
from runward._ops import Json

#: Stored in every record. One of another format is taken to be absent.
FORMAT = 1
_SWEEP_EVERY = 64
_ABANDONED_DRAFT_S = 3600


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.fromtimestamp(time.time() if seconds is None else seconds, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


@contextlib.contextmanager
def storing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        hint = "Check the permissions and free space of RUNWARD_HOME."
        raise StorageError(f"cannot use {path}: {error.strerror}", hint) from error


def _make_directory(path: str) -> None:
    # os.makedirs would leave the parents open to other users.
    if not os.path.isdir(parent := os.path.dirname(path)):
        _make_directory(parent)
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o700)


def open_private(path: str, flags: int) -> int:
    """Opens a file, creating it and its directories for the owner alone."""
    try:
        return os.open(path, flags | os.O_CREAT, 0o600)
    except FileNotFoundError:
        _make_directory(os.path.dirname(path))
        return os.open(path, flags | os.O_CREAT, 0o600)


@contextlib.contextmanager
def locked(path: str) -> Iterator[None]:
    """Excludes other threads and processes. It blocks, so it is for a few file operations only."""
    with storing(path):
        descriptor = open_private(path, os.O_RDWR)
    try:
        with storing(path):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def publish(path: str, content: str, modified: float | None = None) -> None:
    """Replaces a file in one step, so that a reader never sees a part of it."""
    draft = f"{path}.{os.urandom(4).hex()}.new"
    with storing(path):
        try:
            with open(draft, "x", opener=open_private) as file:
                file.write(content)
            if modified is not None:
                os.utime(draft, (modified, modified))
            os.replace(draft, path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            raise


class Records:
    """A directory of JSON records that expire.

    A file's modification time is set to its expiry, so that a sweep need not open it. Past
    `capacity`, those nearest to their expiry go first.
    """

    def __init__(self, home: str, kind: str, capacity: int = 10_000) -> None:
        self.directory = os.path.join(home, "guard", kind)
        self._capacity = capacity
        self._writes = 0

    def _path(self, name: str) -> str:
        return os.path.join(self.directory, f"{name}.json")

    def get(self, name: str) -> Json | None:
        path = self._path(name)
        with storing(path), contextlib.suppress(FileNotFoundError, ValueError):
            with open(path, "rb") as file:
                record = json.load(file) if os.fstat(file.fileno()).st_mtime > time.time() else None
            if isinstance(record, dict) and record.pop("format", None) == FORMAT:
                return record
        return None

    def put(self, name: str, record: Json, expires: float) -> None:
        if self._writes % _SWEEP_EVERY == 0:
            self.sweep()
        self._writes += 1
        publish(self._path(name), json.dumps({"format": FORMAT, **record}), expires)

    def remove(self, name: str) -> None:
        with storing(self._path(name)), contextlib.suppress(FileNotFoundError):
            os.unlink(self._path(name))

    def sweep(self) -> list[str]:
        """Removes what has expired or does not fit, and returns the names of the rest."""
        now, found = time.time(), []
        with storing(self.directory), contextlib.suppress(FileNotFoundError):
            for entry in list(os.scandir(self.directory)):
                with contextlib.suppress(FileNotFoundError):
                    expires = entry.stat().st_mtime
                    if entry.name.endswith(".json"):
                        found.append((expires, entry.name.removesuffix(".json")))
                    elif expires < now - _ABANDONED_DRAFT_S:
                        os.unlink(entry.path)
        found.sort(reverse=True)
        kept = [name for expires, name in found[: self._capacity] if expires > now]
        for _, name in found[len(kept) :]:
            self.remove(name)
        return kept
