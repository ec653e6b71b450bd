"""The audit log: one JSON object a line, in files of bounded size and number."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import re
import shlex
import threading
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from runward._base.errors import StorageError
from runward._base.files import open_private, storing, sync
from runward._base.ops import Json
from runward._guard.files import FORMAT, locked, timestamp
from runward._model.fields import SIDE_COMMANDS

if TYPE_CHECKING:
    from runward._model import wire

FILE_BYTES = 8 << 20
#: This many files are kept however old they are.
MIN_FILES = 4
MAX_FILES = 128
MAX_ENTRY_BYTES = 8 << 10
#: Files beyond the minimum are kept as long as finished work is.
_KEPT_S = 14 * 86_400
#: An entry younger than this is never removed, so no caller can flood away what it has just done.
_RECENT_S = 86_400
_MAX_FIELD_CHARS = 2000
#: The fields that widen a sandbox.
_WIDENING = ("writable", "readable", "allow_hosts", "allow_ports", "pass_env")
_SYNC_DELAY_S = 1.0
_FILE_NAME = re.compile(r"audit(?:\.([1-9][0-9]*))?\.jsonl")


def _clip(value: object, room: int) -> object:
    """Cuts a text, or all the items of a list together, to `room` characters, and says so."""
    if isinstance(value, str) and len(value) > room:
        return f"{value[:room]}[{len(value) - room} more characters]"
    if not isinstance(value, list):
        return value

    kept: list[object] = []
    for item in value:
        if room <= 0:
            return [*kept, f"[{len(value) - len(kept)} more items]"]
        kept.append(_clip(item, room))
        room -= len(str(item)) + 1
    return kept


def _line_of(fields: Mapping[str, object]) -> bytes:
    """An escaped character takes up to 12 bytes, so the fields are cut until the line fits."""
    room = _MAX_FIELD_CHARS
    while True:
        entry = {name: _clip(value, room) for name, value in fields.items() if value is not None}
        line = json.dumps({"format": FORMAT, "at": timestamp(), **entry}).encode() + b"\n"
        if len(line) <= MAX_ENTRY_BYTES or not room:
            return line
        room //= 2


def summary_of(spec: wire.Spec) -> dict[str, object]:
    """What may be logged of a run or a task: names of variables and files, the size of input."""
    fed = spec.get("input")
    names = [entry.partition("=")[0] for entry in spec.get("env", [])]
    return {
        "command": shlex.join(spec["argv"]) if spec.get("argv") else spec.get("command"),
        **{name: spec.get(name) for name in SIDE_COMMANDS if name in spec},
        "cwd": spec.get("cwd"),
        **{name: spec.get(name) for name in ("env_file", "session", "sandbox") if name in spec},
        "scratch": spec.get("scratch"),
        "file_names": list(spec.get("files", ())) or None,
        **{name: spec.get(name) or None for name in _WIDENING},
        "env_names": names or None,
        "input_bytes": None if fed is None else len(fed.encode(errors="surrogateescape")),
    }


class AuditLog:
    def __init__(self, home: str, file_bytes: int = FILE_BYTES) -> None:
        self._directory = os.path.join(home, "guard")
        self._lock = os.path.join(self._directory, "audit.lock")
        self._file_bytes = file_bytes
        #: The newest file, to which entries are added.
        self.path = self._path_of(0)
        self._is_sync_due = False

    def _path_of(self, age: int) -> str:
        return os.path.join(self._directory, f"audit.{age}.jsonl" if age else "audit.jsonl")

    def _ages(self) -> list[int]:
        """Those of the files that exist, from the oldest to the newest."""
        names = os.listdir(self._directory) if os.path.isdir(self._directory) else []
        matches = filter(None, map(_FILE_NAME.fullmatch, names))
        return sorted((int(match[1] or 0) for match in matches), reverse=True)

    def write(self, **fields: object) -> None:
        """An entry about an approval or the settings is synced at once, and others in a second."""
        with locked(self._lock), storing(self.path):
            line = _line_of(fields)
            while not self._append(line):
                self._rotate()

        if fields.get("approval_id") or fields.get("operation") == "settings":
            with storing(self.path):
                self._sync()
        elif not self._is_sync_due:
            self._sync_soon()

    def _sync(self) -> None:
        # A file that has just been rotated away was synced first.
        with contextlib.suppress(FileNotFoundError):
            sync(self.path)
            sync(self._directory)

    def _sync_soon(self) -> None:
        """Syncs in the background, so that no call waits for the disk."""

        def catch_up() -> None:
            self._is_sync_due = False
            with contextlib.suppress(OSError):
                self._sync()
            atexit.unregister(catch_up)

        self._is_sync_due = True
        atexit.register(catch_up)
        timer = threading.Timer(_SYNC_DELAY_S, catch_up)
        timer.daemon = True
        try:
            timer.start()
        except RuntimeError:
            # No thread can be had.
            catch_up()

    def _rotate(self) -> None:
        """Removes the files that are old enough, and makes way for a new one."""
        ages = self._ages()
        while len(ages) >= MIN_FILES:
            oldest = self._path_of(ages[0])
            kept_s = _KEPT_S if len(ages) < MAX_FILES else _RECENT_S
            if time.time() - os.stat(oldest).st_mtime < kept_s:
                break
            os.unlink(oldest)
            del ages[0]

        if len(ages) >= MAX_FILES:
            hint = f"The owner can move the audit.N.jsonl files out of {self._directory}."
            raise StorageError("the audit log is full of entries that are under a day old", hint)
        sync(self.path)
        for age in ages:
            os.replace(self._path_of(age), self._path_of(age + 1))

    def _append(self, line: bytes) -> bool:
        """False if the newest file has no room for it."""
        with open(self.path, "a+b", opener=open_private) as file:
            if size := file.tell():
                # A line that a crash or a full disk cut short must not spoil this one.
                line = line if os.pread(file.fileno(), 1, size - 1) == b"\n" else b"\n" + line
                if size + len(line) > self._file_bytes:
                    return False
            file.write(line)
        return True

    def read(self) -> Iterator[Json]:
        """From the oldest entry to the newest. Damaged lines are passed over."""
        if not os.path.isdir(self._directory):
            return
        with contextlib.ExitStack() as opened:
            files = []
            # Opened together, so that a rotation meanwhile neither hides nor repeats a file.
            with locked(self._lock), storing(self._directory):
                for path in map(self._path_of, self._ages()):
                    with storing(path), contextlib.suppress(FileNotFoundError):
                        files.append(opened.enter_context(open(path, "rb")))
            for file in files:
                for line in file:
                    try:
                        entry = json.loads(line)
                    except ValueError:
                        continue
                    if isinstance(entry, dict):
                        yield entry
