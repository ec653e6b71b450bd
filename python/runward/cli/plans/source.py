"""A task file's lines, however it was saved, each as soon as it has arrived."""

from __future__ import annotations

import codecs
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator

from runward._decoding import encoding_of
from runward._errors import InvalidArgumentError
from runward.cli import common

_SAVE_AS_UTF8 = "Save it as UTF-8, or name its encoding, as in --encoding cp1252."
_GIVE_NULL = "If NULs separate the items, as after `find -print0`, give -0."
#: Each with its number, and without its ending.
Lines = Iterator[tuple[int, str]]


class Source:
    """A file, or standard input for `-`. With a `separator`, its items are taken byte for byte."""

    def __init__(self, path: str, encoding: str | None, separator: str | None) -> None:
        self.name = "standard input" if path == "-" else path
        self.suffix = os.path.splitext(path)[1].lower()
        self._doubts: Counter[str] = Counter()
        self.lines = self._split(self._chunks(path), encoding, separator)

    def ahead(self) -> Lines:
        """The coming lines, which stay to be taken."""
        self.lines, copy = itertools.tee(self.lines)
        return copy

    def mistake(self, line: int, problem: str, hint: str = "") -> InvalidArgumentError:
        return InvalidArgumentError(f"{self.name}, line {line}: {problem}", hint)

    def doubt(self, line: int, oddity: str, fate: str = "passed as it is", times: int = 1) -> None:
        """Points out what may be meant but often is not, at its first few lines."""
        self._doubts[oddity] += 1
        if self._doubts[oddity] <= times:
            more = "; no more such lines are named" if self._doubts[oddity] == times > 1 else ""
            common.note(f"{self.name}, line {line}: {oddity}, and is {fate}{more}")

    def values(self) -> Iterator[tuple[str]]:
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
            with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
                yield from iter(lambda: file.read1(1 << 16), b"")
        except OSError as error:
            hint = "Give a file of tasks, and put a command after --."
            raise InvalidArgumentError(f"cannot read {self.name}: {error.strerror}", hint) from None

    def _split(self, chunks: Iterator[bytes], given: str | None, separator: str | None) -> Lines:
        start = next(chunks, b"")
        encoding = "utf-8" if separator else given or encoding_of(start)
        if not separator and start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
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
            for text in itertools.chain(texts, [end]):
                if not separator and "\0" in text:
                    number += text.count(end, 0, text.index("\0"))
                    raise self.mistake(number, "there is a NUL character", _GIVE_NULL)
                *pieces, rest = text.split(end)
                for piece in pieces:
                    yield number, begun + piece if separator else self._bare(number, begun + piece)
                    number, begun = number + 1, ""
                begun += rest
                if len(begun) > 1 << 28:
                    raise self.mistake(number, "this line is over 256 MiB long", "Split it.")
        except UnicodeDecodeError as error:
            number += error.object[: error.start].decode(error.encoding, "replace").count(end)
            raise self.mistake(number, f"this is not {encoding}", _SAVE_AS_UTF8) from None

    def _bare(self, number: int, line: str) -> str:
        # Files that were joined each bring their mark, and DOS ended a file with Ctrl-Z.
        line = line.removeprefix("\ufeff").rstrip("\r\x1a")
        if "\r" in line or "\n" in line:
            self.doubt(number, "this holds a line ending of another kind", "one line", 10)
        return line
