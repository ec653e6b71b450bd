"""A command with places for values: `{}`, `{column}`, `{#}`, and their path modifiers."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from runward._requests import Task
from runward.cli.plans import shell

_MODIFIERS: dict[str, Callable[[str], str]] = {
    "": str,
    ".": lambda path: posixpath.splitext(path)[0],
    "/": lambda path: posixpath.basename(path.rstrip("/")) or path,
    "//": lambda path: posixpath.dirname(path.rstrip("/") or path) or ".",
    "/.": lambda path: _MODIFIERS["."](_MODIFIERS["/"](path)),
}
#: The input's own value, or all of a group's.
WHOLE = ""
_NUMBER = "#"
#: Not `${HOME}`, `{{.Id}}`, `{print $1}`, `{a,b}`, `{1..3}` or `{ x }`: those are the program's.
_USUAL_NAME = r"(?!\w+\.\.)(?:#|\w(?:[\w ()./%#&?-]*?[\w)%#?])??|)"
_ANY_NAME = r"[^{}\s](?:[^{}]*?[^{}\s])??"


def _braces(name: str) -> re.Pattern[str]:
    place = r"(?<!\$)\{(?P<name>" + name + r")(?P<modifier>//|/\.|/|\.|)\}"
    return re.compile(r"\{\{[^{}]*\}\}|" + place)


_USUAL_BRACES = _braces(_USUAL_NAME)
_ANY_BRACES = _braces(f"{_USUAL_NAME}|{_ANY_NAME}")


class _Place(NamedTuple):
    name: str
    modifier: str


class _Word(NamedTuple):
    #: One more than there are places.
    texts: list[str]
    places: list[_Place]


def names_in(words: Sequence[str], *, unusual: bool = False) -> list[str]:
    """What stands in braces and may be a place for a value, in order, each once.

    An `unusual` name, such as `Size [MB]`, is one only if a table has that column.
    """
    braces = _ANY_BRACES if unusual else _USUAL_BRACES
    found = (match["name"] for word in words for match in braces.finditer(word))
    return [name for name in dict.fromkeys(found) if name not in (None, _NUMBER)]


def _parse(word: str, names: Collection[str], marker: str | None) -> _Word:
    if marker is not None:
        texts = word.split(marker)
        return _Word(texts, [_Place(WHOLE, "")] * (len(texts) - 1))
    parsed, position = _Word([], []), 0
    for match in _ANY_BRACES.finditer(word):
        if match["name"] in names or match["name"] == _NUMBER:
            parsed.texts.append(word[position : match.start()])
            parsed.places.append(_Place(match["name"], match["modifier"]))
            position = match.end()
    parsed.texts.append(word[position:])
    return parsed


class Template:
    def __init__(
        self, words: Sequence[str], names: Collection[str], *, marker: str | None, is_script: bool
    ) -> None:
        """Braces around anything but `names` are plain text, as all are if `marker` replaces `{}`.

        With `is_script`, the one word is a line for the shell. If there is no place for a value,
        the value goes last.
        """
        self._words = [_parse(word, names, marker) for word in words]
        if not any(word.places for word in self._words):
            if is_script:
                self._words = [_Word([f"{words[0].rstrip()} ", ""], [_Place(WHOLE, "")])]
            else:
                words = [*words, "{}"]
                self._words.append(_Word(["", ""], [_Place(WHOLE, "")]))
        self._is_script = is_script
        self._script_at: int | None = None
        script = (0, True) if is_script else shell.find_script(words)
        if script is not None and self._words[script[0]].places:
            self._script_at, is_posix = script
            if not is_posix:
                raise shell.refuse_other_shell()
            self._script = shell.Script(self._words[self._script_at].texts)

    def fill(self, number: int, whole: Sequence[str], columns: Mapping[str, str]) -> Task:
        """A word that holds `{}` is repeated for each value in `whole`."""

        def value_of(place: _Place, own: str) -> str:
            if place.name == _NUMBER:
                return str(number)
            return _MODIFIERS[place.modifier](own if place.name == WHOLE else columns[place.name])

        argv = []
        for at, (texts, places) in enumerate(self._words):
            if not places:
                argv.append(texts[0])
            elif at == self._script_at:
                groups = [
                    [value_of(place, own) for own in (whole if place.name == WHOLE else [""])]
                    for place in places
                ]
                argv.append(self._script.fill(groups))
            else:
                for own in whole if any(place.name == WHOLE for place in places) else [""]:
                    word = texts[0]
                    for place, text in zip(places, texts[1:], strict=True):
                        word += value_of(place, own) + text
                    argv.append(word)
        return {"command": argv[0]} if self._is_script else argv
