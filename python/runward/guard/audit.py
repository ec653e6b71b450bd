"""The audit log: one JSON object a line, in a few files of bounded size."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

from runward._fields import SIDE_COMMANDS
from runward._files import open_private, storing
from runward._ops import Json
from runward.guard.files import FORMAT, locked, timestamp

if TYPE_CHECKING:
    from runward import _wire as wire

FILE_BYTES = 8 << 20
FILES = 4
_TEXT_CHARS = 2000
_LIST_ITEMS = 50


def _clip(value: object) -> object:
    if isinstance(value, str) and len(value) > _TEXT_CHARS:
        return f"{value[:_TEXT_CHARS]}[{len(value) - _TEXT_CHARS} more characters]"
    return value


def summary_of(spec: wire.Spec) -> dict[str, object]:
    """What may be logged of a run or a task: the names of its variables, the size of its input."""
    fed = spec.get("input")
    names = [entry.partition("=")[0][:128] for entry in spec.get("env", [])[:_LIST_ITEMS]]
    return {
        "command": shlex.join(spec["argv"]) if spec.get("argv") else spec.get("command"),
        **{name: spec.get(name) for name in SIDE_COMMANDS if name in spec},
        "cwd": spec.get("cwd"),
        **{name: spec.get(name) for name in ("env_file", "session", "sandbox") if name in spec},
        "writable": spec.get("writable", [])[:_LIST_ITEMS] or None,
        "env_names": names or None,
        "input_bytes": None if fed is None else len(fed.encode(errors="surrogateescape")),
    }


class AuditLog:
    def __init__(self, home: str, file_bytes: int = FILE_BYTES) -> None:
        directory = os.path.join(home, "guard")
        self._lock = os.path.join(directory, "audit.lock")
        #: From the newest to the oldest.
        self.paths = [
            os.path.join(directory, f"audit.{age}.jsonl" if age else "audit.jsonl")
            for age in range(FILES)
        ]
        self._file_bytes = file_bytes

    def write(self, **fields: object) -> None:
        entry = {name: _clip(value) for name, value in fields.items() if value is not None}
        with locked(self._lock), storing(self.paths[0]):
            line = json.dumps({"format": FORMAT, "at": timestamp(), **entry}).encode() + b"\n"
            while not self._append(line):
                for age in reversed(range(1, FILES)):
                    with contextlib.suppress(FileNotFoundError):
                        os.replace(self.paths[age - 1], self.paths[age])

    def _append(self, line: bytes) -> bool:
        """False if the newest file has no room for it."""
        with open(self.paths[0], "a+b", opener=open_private) as file:
            if size := file.tell():
                # A line that a crash or a full disk cut short must not spoil this one.
                line = line if os.pread(file.fileno(), 1, size - 1) == b"\n" else b"\n" + line
                if size + len(line) > self._file_bytes:
                    return False
            file.write(line)
        return True

    def read(self) -> Iterator[Json]:
        """From the oldest entry to the newest. Damaged lines are passed over."""
        if not os.path.exists(self._lock) and not any(map(os.path.exists, self.paths)):
            return
        with contextlib.ExitStack() as opened:
            files = []
            # Opened together, so that a rotation meanwhile neither hides nor repeats a file.
            with locked(self._lock):
                for path in reversed(self.paths):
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
