"""What every command uses: the service, errors, JSON, tables and safe text."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

import click

from runward._errors import Error
from runward._service import Service

#: The exit code for a failure of ours, in commands that otherwise exit as the program did.
OWN_FAILURE = 125

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@contextlib.contextmanager
def open_service(workspace: str | None = None) -> Iterator[Service]:
    """With a workspace named, work in any other is not found."""
    with contextlib.closing(Service()) as service:
        yield service.within(workspace)


def visible(text: str, keep: str = "") -> str:
    """Text that cannot act on a terminal: what does not print is spelled out, but for `keep`."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() or each in keep else _spell(each) for each in text)


def _spell(character: str) -> str:
    if "\udc80" <= character <= "\udcff":
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character.encode("unicode_escape").decode()


def note(message: str) -> None:
    """A line of our own on standard error. It is no failure if nobody is there to read it."""
    with contextlib.suppress(OSError):
        print(f"runward: {visible(message)}", file=sys.stderr, flush=True)


def print_error(error: Error) -> None:
    note(f"{error.code}: {error}")


def print_json(value: object) -> None:
    """One line of ASCII, indented at a terminal."""
    print(json.dumps(value, indent=2 if sys.stdout.isatty() else None))


def print_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Aligned columns. At a terminal the last one is cut to the width of the screen."""
    lines = [list(headers), *([visible(cell) for cell in row] for row in rows)]
    if not sys.stdout.isatty():
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        for line in lines:
            print("  ".join(map(str.ljust, line, widths)).rstrip())
        return

    from rich.cells import cell_len, set_cell_size

    screen = os.get_terminal_size().columns or 80
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    room = max(screen - sum(widths[:-1]) - 2 * len(widths[:-1]), 20)
    for *cells, last in lines:
        if cell_len(last) > room:
            last = set_cell_size(last, room - 1) + "…"
        print("  ".join([*map(set_cell_size, cells, widths), last]).rstrip())


def die_of(number: int) -> NoReturn:
    """Ends as if the signal had not been caught, which is how a shell knows to leave its loop."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)
