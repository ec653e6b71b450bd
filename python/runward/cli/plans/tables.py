"""CSV and TSV. The columns that the command asks for tell us which row is the header."""

from __future__ import annotations

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from runward._errors import InvalidArgumentError
from runward.cli import wording
from runward.cli.plans.source import Source

_DELIMITERS = "\t,;|"
#: How many rows of titles and notes may stand above the header.
_TITLE_ROWS = 20
_LONGEST_CELL = 1 << 24
_TOTAL = re.compile(r"\s*(?:(?:grand |sub)?totals?|sum)\W*", re.I)


class _Layout(NamedTuple):
    delimiter: str
    #: The line that the first row begins on, be it the header or data.
    line: int
    cells: list[str]

    @property
    def is_padded(self) -> bool:
        """`a, b` is typed by people, who do not mean the space."""
        return any(cell.startswith(" ") for cell in self.cells[1:])


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def _width(cells: Sequence[str]) -> int:
    return max((at + 1 for at, cell in enumerate(cells) if cell.strip()), default=0)


class Table:
    def __init__(self, source: Source, text: str, delimiter: str | None) -> None:
        # Excel's way of naming the delimiter.
        if declared := re.match(r'"?sep=(.)"?[ \t,;]*(?=\n)', text, re.I):
            text, delimiter = text[declared.end() :], delimiter or declared[1]
        self._source, self._text = source, text
        self._delimiters = delimiter or _DELIMITERS
        if not delimiter and source.suffix != ".tsv":
            # The first is taken where the header has one column, and so shows none.
            self._delimiters = "," + _DELIMITERS.replace(",", "")
        csv.field_size_limit(_LONGEST_CELL)

    def _rows(self, delimiter: str, *, strict: bool, padded: bool = False) -> Iterator[_Layout]:
        reader = csv.reader(
            io.StringIO(self._text), delimiter=delimiter, strict=strict, skipinitialspace=padded
        )
        line = 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield _Layout(delimiter, line, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            if strict:
                hint = 'A quoted cell ends with a quote, and a quote inside it is written "".'
                raise self._source.mistake(line, f"bad quoting ({error})", hint) from None

    def _top_rows(self) -> list[_Layout]:
        readings = (self._rows(delimiter, strict=False) for delimiter in self._delimiters)
        return [row for rows in readings for row in itertools.islice(rows, _TITLE_ROWS)]

    def _best_header(self, names: Sequence[str]) -> tuple[_Layout | None, list[str]]:
        """The row that has the most of the names, and those that it lacks."""

        def lacking(row: _Layout) -> list[str]:
            cells = {_folded(cell.strip().strip('"')) for cell in row.cells}
            return [name for name in names if _folded(name) not in cells]

        # A title may be the very word that a column is called, but it has one cell.
        rows = self._top_rows()
        best = min(rows, key=lambda row: (len(lacking(row)), -_width(row.cells)), default=None)
        return best, lacking(best) if best else list(names)

    def has_any(self, names: Sequence[str]) -> bool:
        header, lacking = self._best_header(names)
        return header is not None and _width(header.cells) > 1 and len(lacking) < len(names)

    def named_columns(self, names: Sequence[str]) -> Iterator[list[str]]:
        """For each row below the header, the cells under `names`."""
        header, lacking = self._best_header(names)
        if header is None:
            return iter(())
        if lacking:
            found = ", ".join(cell.strip() for cell in header.cells if cell.strip())
            raise self._source.mistake(
                header.line,
                f"there is no column {{{lacking[0]}}} among: {found:.300}",
                "Without a header, give --no-header and use {1}, {2}. "
                f"For braces that the program should get, write {{ {lacking[0]} }}.",
            )
        return self._select(header, [self._position(header, name) for name in names], True)

    def _position(self, header: _Layout, name: str) -> int:
        titles = [cell.strip().strip('"') for cell in header.cells]
        places = [at for at, title in enumerate(titles) if title == name] or [
            at for at, title in enumerate(titles) if _folded(title) == _folded(name)
        ]
        if len(places) > 1:
            problem = f"columns {places[0] + 1} and {places[1] + 1} could both be {{{name}}}"
            raise self._source.mistake(header.line, problem, "Rename one.")
        return places[0]

    def numbered_columns(self, positions: Sequence[int]) -> Iterator[list[str]]:
        """For every row, the cells at `positions`, from 0."""
        rows = self._top_rows()
        if not rows:
            return iter(())
        firsts = [row for row in rows if row.line == rows[0].line]
        split = [row for row in firsts if len(row.cells) > 1]
        if len(split) > 1:
            either = " or ".join(repr(row.delimiter) for row in split)
            problem = f"{either} could be what separates the columns"
            raise self._source.mistake(rows[0].line, problem, "Name it with --colsep.")
        first = (split or firsts)[0]
        if max(positions) >= len(first.cells):
            problem = f"there is no column {max(positions) + 1}"
            raise self._source.mistake(first.line, problem, "Name the separator with --colsep.")
        return self._select(first, positions, False)

    def _select(
        self, first: _Layout, positions: Sequence[int], is_header: bool
    ) -> Iterator[list[str]]:
        self._source.require_unicode(self._text)
        least = max(_width(first.cells), max(positions) + 1)
        is_padded, header = first.is_padded, None
        for row in self._rows(first.delimiter, strict=True, padded=is_padded):
            cells = row.cells
            if row.line < first.line:
                continue
            # Files that were joined repeat their header.
            if is_header and (header is None or (cells == header and least > 1)):
                header = cells
                continue
            if len(cells) < least or (len(cells) > len(first.cells) < _width(cells)):
                raise self._uneven(row, first, least)
            if _TOTAL.fullmatch(cells[0]) and not all(cells[:least]):
                hint = "Remove it, or fill its empty cells if it is a task."
                raise self._source.mistake(row.line, "this looks like a row of totals", hint)
            if _TOTAL.fullmatch(cells[0]):
                self._source.doubt(row.line, "this row may be one of totals")
            values = [cells[at].strip(" ") if is_padded else cells[at] for at in positions]
            for at, value in zip(positions, values, strict=True):
                if not value or value != value.strip(" "):
                    oddity = "has a space at one end" if value else "is empty"
                    self._source.doubt(row.line, f"the value in column {at + 1} {oddity}")
            yield values

    def _uneven(self, row: _Layout, first: _Layout, least: int) -> InvalidArgumentError:
        count = wording.counted(len(row.cells), "cell")
        problem = f"this row has {count}, and line {first.line} has {least}"
        hint = f"Quote a value that holds {first.delimiter!r}, and remove notes and totals."
        return self._source.mistake(row.line, problem, hint)
