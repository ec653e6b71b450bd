"""The state directory's place, and `config.toml` in it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from runward._decoding import decode_file
from runward._errors import Error, InvalidArgumentError, StorageError
from runward._fields import Field, unknown_argument

_SECTIONS = ("targets", "http", "policy", "mcp")


def resolve_home(home: str | os.PathLike[str] | None) -> str:
    # Not XDG_STATE_HOME: MCP clients strip it, and every host must find the same runs.
    chosen = home or os.environ.get("RUNWARD_HOME") or "~/.local/state/runward"
    return os.path.abspath(os.path.expanduser(chosen))


class Section:
    """A table of the settings. A mistake in it is reported with its file and line."""

    def __init__(
        self,
        path: str,
        lines: list[str],
        keys: tuple[str, ...],
        values: Mapping[str, Any],
        line: int = 0,
    ) -> None:
        self.path = path
        self.keys = keys
        self.values = values
        self._lines = lines
        self._line = line

    def _find(self, key: str, start: int) -> int | None:
        # tomllib keeps no positions, so look for where the key is next written as a key.
        written = re.compile(rf"""(^|[\[.{{,])\s*["']?{re.escape(key)}["']?\s*[=.\]]""")
        lines = enumerate(self._lines[start:], start)
        return next((n for n, line in lines if written.search(line.partition("#")[0])), None)

    def mistake(self, key: str | None, problem: str, hint: str = "") -> InvalidArgumentError:
        line = (self._find(key, self._line) if key is not None else None) or self._line
        where = f"[{'.'.join(self.keys)}] " if self.keys else ""
        return InvalidArgumentError(f"{self.path}, line {line + 1}: {where}{problem}", hint)

    def _child(self, key: str, values: object, start: int) -> Section:
        if not isinstance(values, dict):
            raise self.mistake(key, f"{key} must be a table")
        line = self._find(key, start)
        return Section(
            self.path, self._lines, (*self.keys, key), values, start if line is None else line
        )

    def section(self, key: str) -> Section:
        """A table inside this one, which is empty if it is absent."""
        return self._child(key, self.values.get(key, {}), self._line)

    def sections(self, key: str) -> list[Section]:
        """An array of tables, written `[[key]]`."""
        tables = self.values.get(key, [])
        if not isinstance(tables, list):
            raise self.mistake(
                key, f"{key} must be an array of tables", "Write its header in double brackets."
            )
        children: list[Section] = []
        for values in tables:
            children.append(
                self._child(key, values, children[-1]._line + 1 if children else self._line)
            )
        return children

    def read(
        self,
        fields: Mapping[str, Field],
        *,
        required: Iterable[str] = (),
        tables: Iterable[str] = (),
    ) -> dict[str, Any]:
        """The checked values. A key that is neither a field nor one of `tables` is a mistake."""
        checked = {}
        tables = list(tables)
        for key, value in self.values.items():
            try:
                if key in fields:
                    checked[key] = fields[key].check(value)
                elif key not in tables:
                    raise unknown_argument(key, [*fields, *tables])
            except Error as error:
                problem = error.message.replace("unknown argument", "unknown setting")
                raise self.mistake(key, problem, error.hint) from None
        for key in required:
            if key not in checked:
                raise self.mistake(None, f"{key} is missing", fields[key].help)
        return checked


def load_settings(home: str) -> Section:
    """The whole of `config.toml`, which need not exist."""
    path = os.path.join(home, "config.toml")
    try:
        with open(path, "rb") as file:
            content = file.read()
    except (FileNotFoundError, NotADirectoryError) as error:
        # A broken link was meant to hold settings, and going on without them could fall open.
        if os.path.islink(path):
            raise StorageError(f"{path} is a link to nothing", "Mend or remove it.") from error
        return Section(path, [], (), {})
    except OSError as error:
        raise StorageError(
            f"cannot read {path}: {error.strerror}", "Check its permissions."
        ) from error
    return parse_settings(path, content)


def parse_settings(path: str, content: bytes) -> Section:
    import tomllib

    text = decode_file(path, content)
    try:
        values = tomllib.loads(text)
    except ValueError as error:
        raise InvalidArgumentError(f"{path}: {error}", "It must be TOML, saved as UTF-8.") from None
    settings = Section(path, text.split("\n"), (), values)
    settings.read({}, tables=_SECTIONS)
    return settings
