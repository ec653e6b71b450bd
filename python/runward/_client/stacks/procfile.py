"""A Procfile, read as the tools that it was written for would read it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from runward import _native
from runward._base.errors import InvalidArgumentError
from runward._client.stacks.source import Place, Source

#: The entry that runs to its end before the others start.
RELEASE = "release"
_WEB = "web"
#: foreman and honcho give the first entry this port, unless there is a `PORT`.
_USUAL_PORT = 5000
#: They put this much between the ports of two entries.
_PORT_STEP = 100
_ENTRY = re.compile(r"([\w-]+)\s*:\s*(.+)")
_MAX_LINES_NAMED = 10


class Procfile(Source):
    def __init__(self, path: str, sandbox: _native.Sandbox | None) -> None:
        super().__init__(path, sandbox)
        self._commands: dict[str, str] = {}
        self._numbers: dict[str, int] = {}

        odd_lines = []
        for number, line in enumerate(map(str.strip, self.lines), 1):
            if entry := _ENTRY.fullmatch(line):
                self._add(number, entry[1], entry[2])
            elif line and not line.startswith("#"):
                odd_lines.append(number)
        self.warnings = about_odd_lines(path, odd_lines, "is not NAME: COMMAND")

    def _add(self, number: int, name: str, command: str) -> None:
        if name in self._commands:
            problem = f"{name!r:.80} is also on line {self._numbers[name]}"
            raise InvalidArgumentError(f"{self.path}, line {number}: {problem}", "Rename one.")
        self._commands[name], self._numbers[name] = command, number

    def line_of(self, place: Place) -> int:
        return self._numbers.get(place[1], 1) if place[1:] else 1

    def tables(self, given_port: int | None) -> dict[str, dict[str, Any]]:
        """The entries, in the shape of the services of a `runward.toml`."""
        first = [RELEASE] if RELEASE in self._commands else []
        tables: dict[str, dict[str, Any]] = {
            name: {"command": command, "port": "auto", "depends_on": first}
            for name, command in self._commands.items()
        }
        if first:
            tables[RELEASE] = {"command": self._commands[RELEASE], "once": True}

        for name, port in self.ports(given_port).items():
            # A fixed port must be free, so an entry that shows no use of one only prefers it.
            if given_port and (port == given_port or _mentions(self._commands[name], "PORT")):
                tables[name]["port"] = port
        return tables

    def ports(self, given_port: int | None) -> dict[str, int]:
        """Those that the project may count on, as in the address that its proxy forwards to."""
        names = list(self._commands)
        if given_port:
            names = sorted((name for name in names if name != RELEASE), key=lambda it: it != _WEB)
        ports = zip(names, range(given_port or _USUAL_PORT, 1 << 16, _PORT_STEP), strict=False)
        return {name: port for name, port in ports if name != RELEASE}

    def uses_its_port(self, name: str) -> bool:
        return name == _WEB or _mentions(self._commands[name], "PORT")

    def has_use_for(self, name: str, variable: str) -> bool:
        """Whether the others are to be told this entry's port, as that variable.

        A plain `redis: redis-server` ignores its `$PORT`. A `REDIS_PORT` would mislead its clients.
        """
        demanded = re.compile(rf"\${variable}\b|\$\{{{variable}\}}")
        is_demanded = any(map(demanded.search, self._commands.values()))
        return is_demanded or self.uses_its_port(name)


def _mentions(command: str, variable: str) -> bool:
    return re.search(rf"\$\{{?{variable}\b", command) is not None


def checked_port(text: str | None, origin: str) -> int | None:
    if not text:
        return None
    if not (re.fullmatch("[0-9]{1,5}", text) and 0 < int(text) < 1 << 16):
        message = f"PORT in {origin} is not a number from 1 to 65535"
        raise InvalidArgumentError(message, "Correct it, or unset it to have a port chosen.")
    return int(text)


def about_odd_lines(path: str, numbers: Sequence[int], problem: str) -> list[str]:
    """Warnings about lines that other tools ignore. None is quoted, since it may hold a secret."""
    named, more = numbers[:_MAX_LINES_NAMED], len(numbers) - _MAX_LINES_NAMED
    warnings = [f"{path}, line {number}: it {problem}, and was passed over." for number in named]
    return warnings + ([f"{path} has {more} more such lines."] if more > 0 else [])
