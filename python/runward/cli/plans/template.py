"""A command with places for values: `{}`, `{column}`, `{#}`, and their path modifiers."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Collection, Mapping, Sequence

from runward._requests import Task
from runward.cli import common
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
#: GNU parallel's: `{%}`, `{..}`, `{+/}`, `{##}`, `{-1}`, `{:-x}`, `{/a/b}` and `{= s/a/b/ =}`.
_FOREIGN_NAME = r"\d*(?:[%#/^:+][^{}]+|%|\.\.\.?|,,|=.*?=)|-\d+"
KEEP_BRACES = "To leave braces to the program, also write {} where the line goes, or use -I."


def _braces(name: str) -> re.Pattern[str]:
    place = r"(?<!\$)\{(?P<name>" + name + r")(?P<modifier>//|/\.|/|\.|)\}"
    return re.compile(r"\{\{[^{}]*\}\}|" + place)


_USUAL_BRACES = _braces(_USUAL_NAME)
_ANY_BRACES = _braces(f"{_USUAL_NAME}|{_ANY_NAME}")
#: A regex's count, as in `[0-9]{3}`, is never meant as a place.
_PLACE_LIKE = _braces(rf"(?<![\])]\{{)(?:{_USUAL_NAME}|{_FOREIGN_NAME})")


def names_in(words: Sequence[str], *, unusual: bool = False) -> list[str]:
    """What may be places for values, each once. `unusual` adds titles such as `Size [MB]`."""
    braces = _ANY_BRACES if unusual else _USUAL_BRACES
    found = (match["name"] for word in words for match in braces.finditer(word))
    return [name for name in dict.fromkeys(found) if name not in (None, _NUMBER)]


def note_braces(text: str, where: str) -> None:
    """For text that is passed as it is, though it may be meant to hold a value."""
    for match in _PLACE_LIKE.finditer(text):
        if match["name"] is not None:
            common.note(f"{match[0]} is left as text: it stands for no value {where}")


def _parse(
    word: str, names: Collection[str], marker: str | None
) -> tuple[list[str], list[tuple[str, str]]]:
    """The word's places, each a name and a modifier, after the texts that surround them."""
    if marker is not None:
        return word.split(marker), [(WHOLE, "")] * word.count(marker)
    texts, places, position = [], [], 0
    for match in _ANY_BRACES.finditer(word):
        if match["name"] in names or match["name"] == _NUMBER:
            texts.append(word[position : match.start()])
            places.append((match["name"], match["modifier"]))
            position = match.end()
    texts.append(word[position:])
    note_braces(" ".join(texts), "here")
    return texts, places


class Template:
    def __init__(
        self, words: Sequence[str], names: Collection[str], *, marker: str | None, is_script: bool
    ) -> None:
        """Braces around anything but `names` are plain text, as all are if `marker` replaces `{}`.

        With `is_script`, the one word is a shell line. With no place for it, the value goes last.
        """
        self._words = [_parse(word, names, marker) for word in words]
        if not any(places for _, places in self._words):
            last = [f"{words[0].rstrip()} " if is_script else "", ""], [(WHOLE, "")]
            self._words = [last] if is_script else [*self._words, last]
        self._is_script = is_script
        self._scripts: dict[int, shell.Script] = {}
        script = (0, True) if is_script else shell.find_script([*words, "{}"][: len(self._words)])
        if script is not None and self._words[script[0]][1]:
            self._scripts[script[0]] = shell.Script(self._words[script[0]][0], is_posix=script[1])

    def fill(self, number: int, whole: Sequence[str], columns: Mapping[str, str]) -> Task:
        """A word that holds `{}` is repeated for each value in `whole`."""
        argv = []
        for at, (texts, places) in enumerate(self._words):
            if not places:
                argv.append(texts[0])
                continue
            groups = [
                [str(number)]
                if name == _NUMBER
                else list(map(_MODIFIERS[modifier], [columns[name]] if name else whole))
                for name, modifier in places
            ]
            if at in self._scripts:
                argv.append(self._scripts[at].fill(groups))
                continue
            for turn in range(max(map(len, groups))):
                word = texts[0]
                for group, text in zip(groups, texts[1:], strict=True):
                    word += group[turn % len(group)] + text
                argv.append(word)
        return {"command": argv[0]} if self._is_script else argv
