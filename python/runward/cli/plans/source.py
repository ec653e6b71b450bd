"""A task file's lines, however it was saved, each as soon as it has arrived."""

from __future__ import annotations

import codecs
import itertools
import os
import re
import select
from collections import Counter
from collections.abc import Callable, Iterator

from runward._decoding import encoding_of
from runward._errors import InvalidArgumentError
from runward.cli import common

_SAVE_AS_UTF8 = "Save it as UTF-8, or name its encoding, as in --encoding cp1252."
_GIVE_NULL = "If NULs separate the items, as after `find -print0`, give -0."
_NOT_BARE = re.compile("[\ufeff\r\n\x1a]")
#: Each with its number, and without its ending.
Lines = Iterator[tuple[int, str]]
#: Called while the input has nothing ready. It returns after how long to call it again, if at all.
Waiting = Callable[[], float | None]


class Source:
    """A file, or standard input for `-`. With a `separator`, its items are taken byte for byte."""

    def __init__(
        self,
        path: str,
        encoding: str | None,
        separator: str | None,
        waiting: Waiting | None = None,
        *,
        is_live: bool = False,
    ) -> None:
        self._waiting, self._separator, self._is_live = waiting, separator, is_live
        self._last_arrived = 0
        self.name = "standard input" if path == "-" else path
        self.suffix = os.path.splitext(path)[1].lower()
        self._doubts: Counter[str] = Counter()
        self.lines = self._split(self._chunks(path), encoding, separator)

    def ahead(self) -> Lines:
        """The coming lines, which stay to be taken."""
        self.lines, copy = itertools.tee(self.lines)
        return copy

    def at_hand(self) -> Lines:
        """The same, but of a live input only those for which nobody need wait."""
        for number, line in self.ahead():
            yield number, line
            if self._is_live and number >= self._last_arrived:
                return

    def numbers_of_values(self) -> Iterator[int]:
        """To be called before the values are taken."""
        return (n for n, line in self.ahead() if (line if self._separator else line.strip()))

    def mistake(self, line: int, problem: str, hint: str = "") -> InvalidArgumentError:
        return InvalidArgumentError(f"{self.name}, line {line}: {problem}", hint)

    def doubt(self, line: int, oddity: str, fate: str = "passed as it is", times: int = 1) -> None:
        """Points out what may be meant but often is not, at its first few lines."""
        self._doubts[oddity] += 1
        if self._doubts[oddity] <= times:
            more = "; no more such lines are named" if self._doubts[oddity] == times > 1 else ""
            common.note(f"{self.name}, line {line}: {oddity}, and is {fate}{more}")

    def values(self) -> Iterator[tuple[str]]:
        return self._items() if self._separator else self._whole_lines()

    def _items(self) -> Iterator[tuple[str]]:
        empty = 0
        for number, item in self.lines:
            if empty:
                self.doubt(empty, "this item is empty", "skipped", 10)
            empty = 0 if item else number
            if item:
                yield (item,)

    def _whole_lines(self) -> Iterator[tuple[str]]:
        for number, line in self.lines:
            if line.strip():
                if line[-1] in " \t":
                    self.doubt(number, "the value ends with a space")
                yield (line,)

    def unicode_lines(self) -> Lines:
        """For a table or JSON, where other bytes mean that the file has another encoding."""
        for number, text in self.lines:
            if not text.isascii() and re.search("[\udc80-\udcff]", text):
                raise self.mistake(number, "this is not UTF-8", _SAVE_AS_UTF8)
            yield number, text

    def _chunks(self, path: str) -> Iterator[bytes]:
        try:
            with open(0 if path == "-" else path, "rb", 0, closefd=path != "-") as file:
                while True:
                    patience_s: float | None = 0
                    while not select.select([file], [], [], patience_s)[0]:
                        patience_s = self._waiting() if self._waiting else None
                    if not (chunk := file.read(1 << 16)):
                        return
                    yield chunk
        except OSError as error:
            hint = "Give a file of tasks, and put a command after --."
            raise InvalidArgumentError(f"cannot read {self.name}: {error.strerror}", hint) from None

    def _split(self, chunks: Iterator[bytes], given: str | None, separator: str | None) -> Lines:
        start = next(chunks, b"")
        is_raw = separator == "\0"
        encoding = "utf-8" if is_raw else given or encoding_of(start)
        if not is_raw and start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise self.mistake(1, "this is a workbook or an archive", "Save it as CSV.")
        try:
            sample = start.decode(encoding, "replace")
        except (LookupError, UnicodeError):
            raise InvalidArgumentError(f"{given!r} is not an encoding", _SAVE_AS_UTF8) from None
        # What `find . -print0` prints begins as UTF-16 does, but has no lines.
        if not given and encoding.endswith(("-le", "-be")) and not re.search("[\r\n]", sample):
            raise self.mistake(1, "there is a NUL character", _GIVE_NULL)

        end = separator or ("\r" if "\r" in sample[:-1] and "\n" not in sample else "\n")
        # A file's name may hold any bytes.
        errors = "surrogateescape" if encoding in ("utf-8", "utf-8-sig") else "strict"
        texts = codecs.iterdecode(itertools.chain([start], chunks), encoding, errors)
        number, begun = 1, ""
        try:
            for text in texts:
                if not is_raw and "\0" in text:
                    number += text.count(end, 0, text.index("\0"))
                    raise self.mistake(number, "there is a NUL character", _GIVE_NULL)
                *pieces, rest = text.split(end)
                if pieces:
                    pieces[0], begun = begun + pieces[0], ""
                    is_bare = separator or not _NOT_BARE.search(pieces[0] + text.replace(end, ""))
                    numbered = enumerate(pieces, number)
                    self._last_arrived = number + len(pieces) - 1
                    yield from (
                        numbered if is_bare else ((n, self._bare(n, it)) for n, it in numbered)
                    )
                number, begun = number + len(pieces), begun + rest
                if len(begun) > 1 << 28:
                    raise self.mistake(number, "this line is over 256 MiB long", "Split it.")
        except UnicodeDecodeError as error:
            number += error.object[: error.start].decode(error.encoding, "replace").count(end)
            raise self.mistake(number, f"this is not {encoding}", _SAVE_AS_UTF8) from None

        if not separator:
            begun = self._bare(number, begun)
        elif not is_raw:
            # As after `echo a,b`: it ends the input, and is no part of the last item.
            begun = begun.removesuffix("\n").removesuffix("\r")
        yield number, begun

    def _bare(self, number: int, line: str) -> str:
        # Files that were joined each bring their mark, and DOS ended a file with Ctrl-Z.
        line = line.removeprefix("\ufeff").rstrip("\r\x1a")
        if "\r" in line or "\n" in line:
            self.doubt(number, "this holds a line ending of another kind", "one line", 10)
        return line
