"""CSV and TSV. The columns that the command asks for tell us which row is the header."""

from __future__ import annotations

import csv
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from runward.cli import wording
from runward.cli.plans.source import Lines, Source
from runward.cli.plans.template import KEEP_BRACES, Cells

_NONE = "\0"  # The delimiter of a single column, since no line holds it.
_TITLE_ROWS = 20  # How many rows of titles and notes may stand above the header.
_NOT_DATA = re.compile(r"(?P<totals>(?:(?:grand |sub)?totals?|sum)\W*)|#.*|\[[a-z][\w -]*\]", re.I)


class _Row(NamedTuple):
    delimiter: str
    line: int
    cells: list[str]


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name)).strip(' "').casefold()


def _width(cells: Sequence[str]) -> int:
    return max((at + 1 for at, cell in enumerate(cells) if cell.strip()), default=0)


def _headings(header: Sequence[str]) -> list[str]:
    """A column whose title is missing or repeated is called by its position."""
    titles = [cell.strip() for cell in header]
    return [it if it and titles.count(it) == 1 else str(at) for at, it in enumerate(titles, 1)]


class Table:
    def __init__(self, source: Source, delimiter: str | None, no_header: bool) -> None:
        self._source, self._delimiter, self._no_header = source, delimiter, no_header
        csv.field_size_limit(1 << 24)

    def _top_rows(self, count: int, *, waits: bool = True) -> list[_Row]:
        """The first rows, as each delimiter would have them."""
        # Excel's way of naming the delimiter.
        if declared := re.match(r'"?sep=(.)"?[ \t,;]*$', next(self._source.ahead())[1], re.I):
            self._delimiter = self._delimiter or declared[1]
        rows: list[_Row] = []
        for delimiter in self._delimiter or ",\t;|":
            coming = self._source.ahead() if waits else self._source.at_hand()
            lines = itertools.islice(coming, bool(declared), None)
            rows += itertools.islice(self._rows(lines, delimiter, strict=False), count)
        return rows

    def _rows(self, lines: Lines, delimiter: str, **style: Any) -> Iterator[_Row]:
        while first := next(lines, None):
            number, cells = first[0], first[1].split(delimiter)
            lines, rest = itertools.tee(lines)
            texts = (f"{text}\n" for _, text in itertools.chain([first], rest))
            try:
                read, lines = next(csv.reader(texts, delimiter=delimiter, **style)), rest
            except csv.Error as error:
                # Only in CSV must quotes be in order: elsewhere they may be part of the text.
                if style["strict"] and delimiter not in ("\t", _NONE):
                    hint = 'A quoted cell ends with a quote, and a quote inside it is written "".'
                    raise self._source.mistake(number, f"bad quoting ({error})", hint) from None
                read = cells
            if style["strict"] and any("\n" in cell for cell in read):
                self._source.doubt(number, "a quoted cell spans lines", "one value", 10)
            elif style["strict"] and delimiter in ("\t", _NONE) and read and read != cells:
                self._source.doubt(number, "a cell is quoted or padded", "passed bare")
            if any(map(str.strip, read)):
                yield _Row(delimiter, number, read)

    def _best_header(
        self, names: Sequence[str], *, is_needed: bool
    ) -> tuple[_Row | None, list[str]]:
        """The row that has the most of the names, and those that it lacks."""

        def lacking(row: _Row) -> list[str]:
            return [name for name in names if _folded(name) not in map(_folded, row.cells)]

        def best_of(rows: list[_Row]) -> _Row | None:
            return min(rows, key=lambda row: (len(lacking(row)), -_width(row.cells)), default=None)

        best = best_of(self._top_rows(1))
        # A title may be the very word that a column is called, but it has one cell.
        if best and (lacking(best) or _width(best.cells) == 1):
            waits = is_needed and bool(lacking(best))
            best = best_of(self._top_rows(_TITLE_ROWS, waits=waits)) or best
        return best, lacking(best) if best else list(names)

    def has_any(self, names: Sequence[str]) -> bool:
        header, lacking = self._best_header(names, is_needed=False) if names else (None, [])
        return header is not None and _width(header.cells) > 1 and len(lacking) < len(names)

    def read(self, names: list[str]) -> Iterator[Sequence[str]]:
        numbers = [name for name in names if name.isdecimal()]
        if not (firsts := self._top_rows(1)):
            return iter(())
        if names != numbers:
            titles = [name for name in names if name not in numbers]
            header, _ = self._best_header(titles, is_needed=True)
            return self._select(header or firsts[0], names, has_header=True)

        split = [row for row in firsts if len(row.cells) > 1 and row.line == firsts[0].line]
        first, is_told = (split or firsts)[0], self._no_header or self._delimiter
        if len(split) > 1:
            problem = f"{' or '.join(repr(row.delimiter) for row in split)} could separate columns"
            raise self._source.mistake(first.line, problem, "Name it with --colsep.")
        if names == ["1"] and not is_told:
            if not split:
                return self._source.values()
            hint = "Write {} for the line, or give --no-header for the cell."
            raise self._source.mistake(first.line, "{1} could be a line or a cell", hint)
        # A number that is no position can only be a title, such as a year.
        are_positions = all(0 < int(name) <= len(first.cells) for name in names)
        has_header = bool(split) and not self._no_header and not are_positions
        if are_positions and not self._no_header:
            self._source.doubt(first.line, "columns are numbered, so this is no header", "a task")
        return self._select(first, names, has_header=has_header)

    def _position(self, first: _Row, name: str, has_header: bool) -> int:
        titles = [cell.strip() for cell in first.cells] if has_header else []
        places = [at for at, title in enumerate(titles) if title == name] or [
            at for at, title in enumerate(titles) if _folded(title) == _folded(name)
        ]
        if name.isdecimal() and 0 < int(name) <= len(first.cells):
            places = places or [int(name) - 1]
            if has_header:
                self._source.doubt(first.line, f"{{{name}}} is a number", f"column {places[0] + 1}")
        if len(places) > 1:
            problem = f"columns {places[0] + 1} and {places[1] + 1} could both be {{{name}}}"
            raise self._source.mistake(first.line, problem, "Rename one.")
        if not places:
            same = f"In a regex, write {{{name},{name}}}. Name a separator with --colsep."
            other = same if name.isdecimal() else "In awk or jq, put spaces inside them."
            problem = f"there is no column {{{name}}} among: {', '.join(first.cells):.300}"
            raise self._source.mistake(first.line, problem, f"{KEEP_BRACES} {other}")
        return places[0]

    def _select(self, first: _Row, names: list[str], *, has_header: bool) -> Iterator[list[str]]:
        source, positions = self._source, [self._position(first, n, has_header) for n in names]
        delimiter = first.delimiter if self._delimiter or len(first.cells) > 1 else _NONE
        least = max(_width(first.cells), max(positions) + 1)
        # `a, b` is typed by people, who do not mean the space.
        is_padded = any(cell.startswith(" ") for cell in first.cells[1:])
        titles = {cell.strip().casefold() for cell in first.cells if has_header} - {""}

        lines = source.unicode_lines()
        for number, text in itertools.islice(lines, first.line - 1):
            if re.search(r"\w", text) and not re.match('"?sep=', text, re.I):
                source.doubt(number, "this is above the header", "skipped", _TITLE_ROWS + 1)
        rows = self._rows(lines, delimiter, strict=True, skipinitialspace=is_padded)
        header = next(rows).cells if has_header else None
        headings = _headings(header or [""] * len(first.cells))
        headings = [
            dict(zip(positions, names, strict=True)).get(at, it) for at, it in enumerate(headings)
        ]
        last = first.line + "".join(first.cells).count("\n")
        for _, line, cells in rows:
            if line > last + 1:
                source.doubt(line, "this is set apart, as another table would be", "a task", 10)
            last = line + "".join(cells).count("\n")
            if cells == header and least > 1:
                source.doubt(line, "this repeats the header", "skipped", 10)
                continue
            if len(cells) < least or (len(cells) > len(first.cells) < _width(cells)):
                problem = f"this row has {wording.counted(len(cells), 'cell')}"
                hint = f"Quote a value that holds {delimiter!r}, and remove notes and totals."
                raise source.mistake(line, f"{problem}, and line {first.line} has {least}", hint)
            self._question(line, [cell.strip().casefold() for cell in cells[:least]], titles)
            values = [cells[at].strip(" ") if is_padded else cells[at] for at in positions]
            for at, value in zip(positions, values, strict=True):
                if not value or value != value.strip(" "):
                    oddity = "has a space at one end" if value else "is empty"
                    source.doubt(line, f"the value in column {at + 1} {oddity}")
            row = [cell.strip(" ") for cell in cells] if is_padded else cells
            yield Cells(values, dict(zip(headings, row, strict=False)))

    def _question(self, line: int, cells: list[str], titles: set[str]) -> None:
        """Refuses a row that is most likely no task, and points out one that may be none."""
        odd, repeated = _NOT_DATA.fullmatch(cells[0]), len(titles.intersection(cells))
        kind = "column names" if not odd else "totals" if odd["totals"] else "notes or headings"
        if repeated > 1 or (odd and (not all(cells) or cells[0].startswith("# "))):
            hint = "Remove it. If it is a task, put another column first, or rename the columns."
            raise self._source.mistake(line, f"this looks like a row of {kind}", hint)
        if odd or repeated:
            self._source.doubt(line, f"this row may be one of {kind}", times=10)
