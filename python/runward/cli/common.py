"""What every command uses: the client, errors, JSON, tables and safe text."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

import click

from runward._base.errors import Error
from runward._client.routing import Client
from runward.cli import names

#: The exit code for a failure of ours, in commands that otherwise exit as the program did.
OWN_FAILURE = 125

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class Signalled(BaseException):
    """Unwinds the command, which then ends as that signal asks."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextlib.contextmanager
def open_client(workspace: str | None = None) -> Iterator[Client]:
    """With a workspace named, work in any other is not found."""
    with contextlib.closing(Client(wrappers=[names.ProjectNames(note)])) as client:
        yield client.within(workspace)


def allow_many_descriptors() -> None:
    """For a command that waits on any number of runs, and starts none that would inherit this."""
    import resource

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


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


def set_error_code(code: int) -> None:
    """For a command whose exit code 1 has a meaning of its own."""
    click.get_current_context().meta["error_code"] = code


def print_error(error: Error) -> None:
    note(f"{error.code}: {error}")


def print_json(value: object, *, flush: bool = False) -> None:
    """One line of ASCII, indented at a terminal."""
    print(json.dumps(value, indent=2 if sys.stdout.isatty() else None), flush=flush)


def exact_bytes(text: str) -> bytes:
    """What a program would be given for this text, whatever our locale."""
    return text.encode("utf-8", "surrogateescape")


def write(descriptor: int, data: bytes) -> None:
    """Writes it all, unbuffered, even where another program has left the file non-blocking."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select((), (descriptor,), ())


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


def print_paragraph(label: str, text: str) -> None:
    """One line, which at a terminal is wrapped to stay clear of the label."""
    import textwrap

    width = (os.get_terminal_size().columns or 80) if sys.stdout.isatty() else sys.maxsize
    room = max(width - len(label), 20)
    lines = textwrap.wrap(visible(text), room, break_long_words=False, break_on_hyphens=False)
    print(label + f"\n{' ' * len(label)}".join(lines))


def become(argv: Sequence[str], variables: Mapping[bytes, bytes]) -> NoReturn:
    """Executes a program in this process's place, or exits as a shell would if it cannot."""
    # Python ignores these two, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], list(argv), variables)
    except OSError as error:
        note(f"cannot execute {argv[0]}: {error.strerror}")
        raise SystemExit(127 if isinstance(error, FileNotFoundError) else 126) from None


def die_of(number: int) -> NoReturn:
    """Ends with 128+N. After a typed Ctrl-C it dies of it, or a shell's loop would go on."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    if number == signal.SIGINT and _is_foreground_job():
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    os._exit(128 + number)


def _is_foreground_job() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
