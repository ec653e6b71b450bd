"""A task file's lines, each as soon as it has arrived."""

from __future__ import annotations

import codecs
import itertools
import os
import re
import select
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from runward._base.errors import InvalidArgumentError
from runward._base.text import encoding_of
from runward.cli import common

_SAVE_AS_UTF8 = "Save it as UTF-8, or name its encoding, as in --encoding cp1252."
_NOT_TEXT = "If NULs separate the items, as after `find -print0`, give -0. Save a workbook as CSV."
#: Files that were joined each bring a byte-order mark, and DOS ends a file with Ctrl-Z.
_MARKS = "\ufeff\x1a"
_MAX_LINE_LENGTH = 1 << 28
#: Each with its number, and without its ending.
Lines = Iterator[tuple[int, str]]
#: Called while the input has nothing ready. It returns after how long to call it again, if at all.
Waiting = Callable[[], float | None]


class Source:
    """A file, or standard input for `-`. With a `separator`, its items are taken byte for byte.

    `skipped` and `kept` are the lines that the user has said are no tasks, and are tasks.
    """

    def __init__(
        self,
        path: str,
        encoding: str | None,
        separator: str | None,
        waiting: Waiting | None = None,
        *,
        is_live: bool = False,
        skipped: Sequence[range] = (),
        kept: Sequence[range] = (),
    ) -> None:
        self._waiting, self._separator, self._is_live = waiting, separator, is_live
        self._skipped, self._kept = skipped, kept
        self._last_arrived = 0
        self._remarks: Counter[str] = Counter()
        self.name = "standard input" if path == "-" else path
        self.suffix = os.path.splitext(path)[1].lower()
        #: The line of the value or row that was handed out last.
        self.current = 0

        #: The bytes as they arrive. Take either these or `lines`.
        self.chunks = self._chunks(path)
        self.lines = self._split(self._texts(self.chunks, encoding))
        if skipped:
            self.lines = ((n, "" if self.is_skipped(n) else line) for n, line in self.lines)

    def ahead(self) -> Lines:
        """The coming lines, without taking them from `lines`."""
        self.lines, copy = itertools.tee(self.lines)
        return copy

    def at_hand(self) -> Lines:
        """Like `ahead`, except that it does not wait for a live input to send more."""
        for number, line in self.ahead():
            yield number, line
            if self._is_live and number >= self._last_arrived:
                return

    def numbers_of_values(self) -> Iterator[int]:
        """The lines that hold a value. Call it before the values are taken."""
        return (n for n, line in self.ahead() if (line if self._separator else line.strip()))

    def is_skipped(self, line: int) -> bool:
        return any(line in lines for lines in self._skipped)

    def mistake(self, line: int, problem: str, hint: str = "") -> InvalidArgumentError:
        return InvalidArgumentError(f"{self.name}, line {line}: {problem}", hint)

    def is_kept(self, line: int) -> bool:
        return any(line in lines for lines in self._kept)

    def require_kept(self, line: int, problem: str) -> None:
        """Refuses a line that may or may not be a task, unless the user has said that it is."""
        if not self.is_kept(line):
            hint = (
                f"Leave it out with --skip-line {line}, or run it with --keep-line {line}."
                f" --keep-line {line}- also runs all such lines after it."
            )
            raise self.mistake(line, problem, hint)

    def remark(self, line: int, oddity: str, fate: str = "passed as it is", times: int = 1) -> None:
        """Says what was done with an odd line. Each oddity is named at most `times` times."""
        self._remarks[oddity] += 1
        if self._remarks[oddity] <= times:
            more = "; no more such lines are named" if self._remarks[oddity] == times > 1 else ""
            common.note(f"{self.name}, line {line}: {oddity}, and is {fate}{more}")

    def values(self) -> Iterator[tuple[str]]:
        return self._items() if self._separator else self._whole_lines()

    def _items(self) -> Iterator[tuple[str]]:
        for number, item in self.lines:
            if not item:
                if self.is_skipped(number):
                    continue
                self.require_kept(number, "this item is empty")
            self.current = number
            yield (item,)

    def _whole_lines(self) -> Iterator[tuple[str]]:
        for number, line in self.lines:
            if line.strip():
                if line[-1] in " \t":
                    self.remark(number, "the value ends with a space")
                self.current = number
                yield (line,)

    def unicode_lines(self) -> Lines:
        """For a table or JSON, where bytes that are not UTF-8 mean another encoding."""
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

    def _texts(self, chunks: Iterator[bytes], given: str | None) -> Iterator[str]:
        start = next(chunks, b"")
        encoding = "utf-8" if self._separator == "\0" else given or encoding_of(start)
        # A line may be a file's name, which can hold any bytes.
        errors = "surrogateescape" if encoding in ("utf-8", "utf-8-sig") else "strict"
        # `find . -print0` begins as UTF-16 without a mark does, but has no line ending.
        may_be_names = not given and encoding.endswith(("-le", "-be"))
        try:
            # This refuses unknown names, and codecs such as hex that give no text.
            "".encode(encoding)
            yield from codecs.iterdecode(itertools.chain([start], chunks), encoding, errors)
        except UnicodeDecodeError as error:
            if not may_be_names or self._last_arrived:
                read = error.object[: error.start].decode(error.encoding, "replace")
                line = self._last_arrived + read.count("\n") + 1
                raise self.mistake(line, f"this is not {encoding}", _SAVE_AS_UTF8) from None
        except (LookupError, UnicodeError) as error:
            message = f"cannot read {self.name} as {encoding!r:.80}: {error!s:.200}"
            raise InvalidArgumentError(message, _SAVE_AS_UTF8) from None
        if may_be_names and not self._last_arrived:
            raise self.mistake(1, "there is a NUL character", _NOT_TEXT)

    def _with_newlines(self, texts: Iterator[str]) -> Iterator[str]:
        """Turns each line ending into a newline."""
        held, endings = "", set[str]()
        for arrived in texts:
            # A final CR is held back, since its LF may be in the next read.
            whole = held + arrived
            text = whole.rstrip("\r")
            held = whole[len(text) :]

            text = re.sub(r"(?<!\r)\r++\n", "\n", text) if "\r" in text else text
            endings.update(ending for ending in "\r\n" if ending in text)
            if len(endings) > 1:
                line = self._last_arrived + text.partition("\r")[0].count("\n") + 1
                hint = r"Save it with one kind of line ending. To keep a CR, give --delimiter '\n'."
                raise self.mistake(line, "a CR could end a line, or be part of a value", hint)
            yield text.replace("\r", "\n")
        yield "\n" if held else ""

    def _split(self, texts: Iterator[str]) -> Lines:
        end, begun = self._separator or "\n", ""
        for text in texts if self._separator else self._with_newlines(texts):
            first = self._last_arrived + 1
            if end != "\0" and "\0" in text:
                line = first + text.count(end, 0, text.index("\0"))
                raise self.mistake(line, "there is a NUL character", _NOT_TEXT)

            *pieces, rest = text.split(end)
            if pieces:
                pieces[0], begun = begun + pieces[0], ""
                self._last_arrived += len(pieces)
                has_marks = any(mark in text or mark in pieces[0] for mark in _MARKS)
                if has_marks and not self._separator:
                    pieces = [piece.strip(_MARKS) for piece in pieces]
                yield from enumerate(pieces, first)
            begun += rest
            if len(begun) > _MAX_LINE_LENGTH:
                line = self._last_arrived + 1
                raise self.mistake(line, "this line is over 256 MiB long", "Split it.")

        if self._separator and end != "\0":
            # After `echo a,b`, the newline ends the input and is no part of the last item.
            begun = begun.removesuffix("\n").removesuffix("\r")
        if begun or not self._separator:
            yield self._last_arrived + 1, begun if self._separator else begun.strip(_MARKS)
