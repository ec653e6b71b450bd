"""A task file's text, however it was saved."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator

from runward._decoding import decode_file
from runward._errors import InvalidArgumentError
from runward.cli import common

_SAVE_AS_UTF8 = "Save it as UTF-8, or name its encoding, as in --encoding cp1252."
_WORKBOOK_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class Source:
    """The whole of a file, or of standard input for `-`."""

    def __init__(self, path: str, encoding: str | None) -> None:
        self.name = "standard input" if path == "-" else path
        self.suffix = os.path.splitext(path)[1].lower()
        self._encoding = encoding
        self._doubts: set[str] = set()
        try:
            if path == "-":
                self._content = sys.stdin.buffer.read()
            else:
                with open(path, "rb") as file:
                    self._content = file.read()
        except OSError as error:
            hint = "Give a file of tasks, and put a command after --."
            raise InvalidArgumentError(f"cannot read {self.name}: {error.strerror}", hint) from None

    def mistake(self, line: int, problem: str, hint: str = "") -> InvalidArgumentError:
        return InvalidArgumentError(f"{self.name}, line {line}: {problem}", hint)

    def doubt(self, line: int, oddity: str) -> None:
        """Points out, at its first line, what may be meant but more often is not."""
        if oddity not in self._doubts:
            self._doubts.add(oddity)
            common.note(f"{self.name}, line {line}: {oddity}, and is passed as it is")

    def records(self) -> list[str]:
        """What NULs separate, byte for byte."""
        return list(filter(None, self._content.decode("utf-8", "surrogateescape").split("\0")))

    def values(self, text: str) -> Iterator[str]:
        if padded := re.search(r"(?<=\S)[ \t]+$", text, re.M):
            self.doubt(line_at(text, padded.start()), "the value ends with a space")
        return filled_lines(text)

    def text(self) -> str:
        """With every line ending in LF. Bytes that are not UTF-8 stay, since names may hold any."""
        if self._content.startswith(_WORKBOOK_MARKS):
            raise InvalidArgumentError(
                f"{self.name} is a workbook or an archive", "Save it as CSV."
            )
        try:
            if self._encoding:
                text = self._content.decode(self._encoding)
            else:
                text = decode_file(self._content)
        except LookupError:
            hint = "Use a name such as cp1252, latin-1 or shift_jis."
            raise InvalidArgumentError(f"{self._encoding!r} is not an encoding", hint) from None
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(error.encoding, "replace")
            problem = f"this is not {self._encoding or error.encoding}"
            raise self.mistake(before.count("\n") + 1, problem, _SAVE_AS_UTF8) from None
        text = re.sub("\r+\n", "\n", text) if "\n" in text else text.replace("\r", "\n")
        # Files that were joined each bring their mark, and DOS ended a file with Ctrl-Z.
        text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")
        if (position := text.find("\0")) >= 0:
            hint = "If NULs separate the items, as after `find -print0`, give -0."
            raise self.mistake(line_at(text, position), "there is a NUL character", hint)
        return text

    def require_unicode(self, text: str) -> None:
        """For a table or JSON, where other bytes mean that the file has another encoding."""
        if stray := re.search("[\udc80-\udcff]", text):
            raise self.mistake(line_at(text, stray.start()), "this is not UTF-8", _SAVE_AS_UTF8)


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def filled_lines(text: str) -> Iterator[str]:
    return (line for line in text.split("\n") if line and not line.isspace())
