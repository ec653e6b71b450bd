"""Which target has a piece of work, so that an id alone finds it even while the link is down.

A pointer is one appended JSON line, in the file of `pointers/` that its key hashes to. A full file
replaces the generation before it, which bounds the directory with no scan and no pruning pass.
Losing a pointer loses no work: the targets are then asked.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import time
import zlib
from typing import NamedTuple

from runward._errors import StorageError

FILES = 256
#: About 250 pointers, so that the newest 60,000 or so are kept, in at most 8 MiB.
FILE_BYTES = 16 << 10


class Pointer(NamedTuple):
    target: str
    account: str | None
    recorded_us: int


class Pointers:
    def __init__(self, home: str) -> None:
        self._home = home
        self._directory = os.path.join(home, "pointers")

    def _path(self, key: str) -> str:
        return f"{self._directory}/{zlib.crc32(key.encode()) % FILES:02x}"

    def record(self, key: str, target: str, account: str | None) -> None:
        # The line break comes first, so that a line torn by a crash spoils no other.
        line = "\n" + json.dumps([key, target, account, time.time_ns() // 1000])
        path = self._path(key)
        try:
            descriptor = self._open(path)
            try:
                content = line.encode()
                while content:
                    content = content[os.write(descriptor, content) :]
                if os.fstat(descriptor).st_size >= FILE_BYTES:
                    _retire(path, descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            hint = "Make room or mend its permissions, or set RUNWARD_HOME to another directory."
            raise StorageError(f"cannot write {path}: {error.strerror}", hint) from error

    def _open(self, path: str) -> int:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        try:
            return os.open(path, flags, 0o600)
        except FileNotFoundError:
            for directory in (self._home, self._directory):
                os.makedirs(directory, 0o700, exist_ok=True)
            return os.open(path, flags, 0o600)

    def find(self, key: str) -> Pointer | None:
        """The newest pointer under `key`."""
        path, opening = self._path(key), f"[{json.dumps(key)},".encode()
        for generation in (path, f"{path}.old"):
            try:
                with open(generation, "rb") as file:
                    lines = file.read().split(b"\n")
            except OSError:
                continue
            for line in reversed(lines):
                if line.startswith(opening):
                    with contextlib.suppress(ValueError, TypeError):
                        return Pointer(*json.loads(line)[1:])
        return None


def _retire(path: str, descriptor: int) -> None:
    # If two writers both renamed, the second would put an empty file over the full one.
    with contextlib.suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), os.stat(path)):
            os.replace(path, f"{path}.old")
