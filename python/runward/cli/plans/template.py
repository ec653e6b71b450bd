"""A command with places for values: `{}`, `{column}`, `{#}`, `{%}`, and their path modifiers."""

from __future__ import annotations

import posixpath
import re
import shlex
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
_NUMBER, _SLOT = "#", "%"
_SLOT_SHOWN = "{%}"
#: Not `${HOME}`, `{{.Id}}`, `{print $1}`, `{a,b}`, `{1..3}` or `{ x }`: those are the program's.
_USUAL_NAME = r"(?!\w+\.\.)(?:[#%]|\w(?:[\w ()./%#&?-]*?[\w)%#?])??|)"
_ANY_NAME = r"[^{}\s](?:[^{}]*?[^{}\s])??"
#: GNU parallel's: `{..}`, `{+/}`, `{##}`, `{-1}`, `{:-x}`, `{/a/b}` and `{= s/a/b/ =}`.
_FOREIGN_NAME = r"\d*(?:[%#/^:+][^{}]+|\.\.\.?|,,|=.*?=)|-\d+"
KEEP_BRACES = "To leave braces to the program, also write {} where the line goes, or use -I."


class Cells(list[str]):
    """The values that a command uses, with all of the row that they come from."""

    def __init__(self, values: Sequence[str], labels: dict[str, str]) -> None:
        super().__init__(values)
        self.labels = labels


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
    return [name for name in dict.fromkeys(found) if name not in (None, _NUMBER, _SLOT)]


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
        if match["name"] in names or match["name"] in (_NUMBER, _SLOT):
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
        used = {name for _, places in self._words for name, _ in places}
        self.uses_slot = _SLOT in used
        if not used - {_SLOT}:
            texts, places = self._words.pop() if is_script else ([""], [])
            lead = f"{texts[-1].rstrip()} " if is_script else ""
            self._words.append(([*texts[:-1], lead, ""], [*places, (WHOLE, "")]))
        self._is_script = is_script
        self._scripts: dict[int, shell.Script] = {}
        script = (0, True) if is_script else shell.find_script([*words, "{}"][: len(self._words)])
        if script is not None and self._words[script[0]][1]:
            self._scripts[script[0]] = shell.Script(self._words[script[0]][0], is_posix=script[1])

    @property
    def is_verbatim(self) -> bool:
        """Whether a task is the same text around copies of one value."""
        places = {place for _, places in self._words for place in places}
        return not self._scripts and places == {(WHOLE, "")}

    def fill(self, number: int, whole: Sequence[str], columns: Mapping[str, str]) -> Task:
        """A word that holds `{}` is repeated for each value in `whole`."""
        argv = self._words_for(number, whole, columns, shell.Script.fill)
        if self._is_script:
            return {"command": argv[0]}
        if self.uses_slot and any(shell.SLOT in word for word in argv):
            return {"command": shell.with_slot(argv)}
        return argv

    def title(self, number: int, whole: Sequence[str], columns: Mapping[str, str]) -> str | None:
        """The task as its author would write it, if what is run reads otherwise."""
        if not (self._scripts or self.uses_slot):
            return None
        argv = self._words_for(number, whole, columns, shell.Script.spell_out)
        argv = [word.replace(shell.SLOT, _SLOT_SHOWN) for word in argv]
        return argv[0] if self._is_script else shlex.join(argv)

    def size_with(self, value: str) -> int:
        """At most how many bytes one more value adds to the command line."""
        size, total = len(common.exact_bytes(value)), 0
        for at, (texts, places) in enumerate(self._words):
            copies = sum(name == WHOLE for name, _ in places)
            if at in self._scripts:
                # Each place may need a variable of its own, and refers to it.
                total += copies * (size + 4 * value.count("'") + 28)
            elif copies:
                total += len(common.exact_bytes("".join(texts))) + len(places) * max(size, 7) + 1
        return total

    def _words_for(
        self,
        number: int,
        whole: Sequence[str],
        columns: Mapping[str, str],
        fill_script: Callable[[shell.Script, list[list[str]]], str],
    ) -> list[str]:
        argv, own = [], {_NUMBER: str(number), _SLOT: shell.SLOT}
        for at, (texts, places) in enumerate(self._words):
            if not places:
                argv.append(texts[0])
                continue
            groups = [
                [own[name]]
                if name in own
                else list(map(_MODIFIERS[modifier], [columns.get(name, "")] if name else whole))
                for name, modifier in places
            ]
            if at in self._scripts:
                argv.append(fill_script(self._scripts[at], groups))
                continue
            for turn in range(max(map(len, groups))):
                word = texts[0]
                for group, text in zip(groups, texts[1:], strict=True):
                    word += group[turn % len(group)] + text
                argv.append(word)
        return argv
