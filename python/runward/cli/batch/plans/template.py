"""A command with places for values: `{}`, `{column}`, `{#}`, `{%}`, and their path modifiers."""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from runward._base.errors import InvalidArgumentError
from runward._model.requests import Task
from runward.cli import common
from runward.cli.batch.plans import braces, shell
from runward.cli.batch.plans.braces import NUMBER, SLOT, WHOLE, Braces, Intent
from runward.cli.batch.plans.options import Option
from runward.cli.batch.plans.programs import Role

_MODIFIERS: dict[str, Callable[[str], str]] = {
    "": str,
    ".": lambda path: posixpath.splitext(path)[0],
    "/": lambda path: posixpath.basename(path.rstrip("/")) or path,
    "//": lambda path: posixpath.dirname(path.rstrip("/") or path) or ".",
    "/.": lambda path: _MODIFIERS["."](_MODIFIERS["/"](path)),
}
_STAYS_IN_QUOTES = re.compile(r"""[^'"`$\\\n]*""")
#: The values that stay data in code that we cannot quote for, by its role and whether it has the
#: place in quotes. Outside quotes, an interpreter is meant to read the value as an expression.
_INERT_VALUES = {
    (Role.CODE, True): _STAYS_IN_QUOTES,
    (Role.SHELL_CODE, True): _STAYS_IN_QUOTES,
    (Role.SHELL_CODE, False): re.compile(r"[\w@%+=:,./-]*"),
    (Role.ARITHMETIC, False): shell.WHOLE_NUMBER,
}
_PASS_APART = {
    Role.CODE: "Pass it as an argument after the code, and read it there, as from sys.argv.",
    Role.SHELL_CODE: "Pass it as an argument after the script. In place of ssh, use --target.",
    Role.ARITHMETIC: "A whole number is needed there.",
}


class Cells(list[str]):
    """The values that a command uses, with all of the row that they come from."""

    def __init__(self, values: Sequence[str], labels: dict[str, str]) -> None:
        super().__init__(values)
        self.labels = labels


class Values(NamedTuple):
    """What one task fills the places with."""

    number: int
    whole: Sequence[str]
    columns: Mapping[str, str]

    def at(self, place: Braces) -> list[str]:
        if place.name == NUMBER:
            return [str(self.number)]
        if place.name == SLOT:
            return [shell.SLOT]
        given = [self.columns[place.name]] if place.name else self.whole
        return list(map(_MODIFIERS[place.modifier], given))


class Command(NamedTuple):
    """What was typed, with the braces in it that may be placeholders."""

    words: Sequence[str]
    #: Whether the one word is a shell line.
    is_line: bool
    pairs: Sequence[Braces]
    options: Sequence[Option]

    @classmethod
    def parse(
        cls,
        words: Sequence[str],
        *,
        is_line: bool = False,
        marker: str | None = None,
        literals: Collection[str] = (),
        options: Sequence[Option] = (),
    ) -> Command:
        script = (0, True) if is_line else shell.find_script(words)
        in_options = [pair for option in options for pair in option.pairs]
        pairs = braces.find_in_command(
            words, script[0] if script else None, marker, literals, in_options
        )
        return cls(words, is_line, pairs, options)

    @property
    def all_pairs(self) -> list[Braces]:
        return [*self.pairs, *(pair for option in self.options for pair in option.pairs)]

    def names(self, *intents: Intent) -> list[str]:
        """Each once, and without `#` and `%`, which need no input."""
        names = dict.fromkeys(pair.name for pair in self.all_pairs if pair.intent in intents)
        return [name for name in names if name not in (NUMBER, SLOT)]


class _Cut(NamedTuple):
    """A text cut at its places. It has one more piece than places."""

    texts: list[str]
    places: list[Braces]

    @classmethod
    def of(cls, text: str, pairs: Iterable[Braces], names: Collection[str]) -> _Cut:
        places = [pair for pair in pairs if pair.name in names or pair.name in (NUMBER, SLOT)]
        starts = [0, *(place.start + len(place.text) for place in places)]
        ends = [*(place.start for place in places), len(text)]
        return cls([text[start:end] for start, end in zip(starts, ends, strict=True)], places)

    def fill(self, values: Values) -> list[str]:
        """A text that holds `{}` is repeated for each value of a group."""
        groups, copies = list(map(values.at, self.places)), []
        for turn in range(max(map(len, groups), default=1)):
            copy = self.texts[0]
            for group, text in zip(groups, self.texts[1:], strict=True):
                copy += group[turn % len(group)] + text
            copies.append(copy)
        return copies


class Template:
    def __init__(self, command: Command, names: Collection[str]) -> None:
        """Only braces around one of `names` are places. With no place, any value goes last."""
        self._is_line = command.is_line
        self._words = [
            _Cut.of(word, (pair for pair in command.pairs if pair.word == at), names)
            for at, word in enumerate(command.words)
        ]
        self._options = [(it, _Cut.of(it.text, it.pairs, names)) for it in command.options]

        places = [place for word in self._words for place in word.places]
        in_options = {place.name for _, cut in self._options for place in cut.places}
        self.uses_slot = SLOT in in_options or any(place.name == SLOT for place in places)
        self.fields = {option.field for option in command.options}
        # `-e GPU={%}` says nothing of where the value goes, so the value is still added.
        if names and not places and not in_options - {NUMBER, SLOT}:
            self._append_value(command.words)

        self._in_code = [
            (place, _INERT_VALUES[place.role, place.is_quoted])
            for word in self._words
            for place in word.places
            if (place.role, place.is_quoted) in _INERT_VALUES and place.name != SLOT
        ]
        self._scripts: dict[int, shell.Script] = {}
        words = [*command.words, "{}"][: len(self._words)]
        script = (0, True) if self._is_line else shell.find_script(words)
        if script is not None and self._words[script[0]].places:
            self._scripts[script[0]] = shell.Script(
                self._words[script[0]].texts, is_posix=script[1]
            )

    def _append_value(self, words: Sequence[str]) -> None:
        lead = f"{words[0].rstrip()} " if self._is_line else ""
        # The value may land in code, as in `ssh HOST rm`. No command holds the marker, a NUL.
        whole = [f"{lead}\0"] if self._is_line else [*words, "\0"]
        (place,) = Command.parse(whole, is_line=self._is_line, marker="\0").pairs
        self._words[len(whole) - 1 :] = [_Cut([lead, ""], [place])]

    @property
    def is_verbatim(self) -> bool:
        """Whether a task is the same text around copies of one value."""
        places = {(place.name, place.modifier) for word in self._words for place in word.places}
        return places == {(WHOLE, "")} and not (self._scripts or self._options or self._in_code)

    @property
    def is_rewritten(self) -> bool:
        """Whether what `fill` gives reads otherwise than `as_typed`."""
        return bool(self._scripts or self._options or self.uses_slot)

    def fill(self, values: Values) -> Task:
        self._require_inert(values)
        argv = self._argv(values, shell.Script.fill)
        if not (self._is_line or self._options or self.uses_slot):
            return argv

        task: dict[str, Any] = {}
        statements = []
        for option, text in self._filled_options(values):
            if shell.SLOT in text:
                statements.append(option.as_shell(text))
            elif option.field == "env":
                task.setdefault("env", {})[option.variable] = text
            else:
                task[option.field] = text

        if self._is_line:
            return {"command": "; ".join([*statements, argv[0]]), **task}
        if statements or any(shell.SLOT in word for word in argv):
            program = f"exec -- {' '.join(map(shell.quote, argv))}"
            return {"command": "; ".join([*statements, program]), **task}
        return {"argv": argv, **task}

    def title(self, values: Values) -> str | None:
        """The command as its author would write it, if what is run reads otherwise."""
        return self._spelled_out(values) if self._scripts or self.uses_slot else None

    def as_typed(self, values: Values) -> str:
        """A line that a shell would run with the task's effect, its options included."""
        line = self._spelled_out(values)
        if not self._options:
            return line
        statements = [option.as_shell(text) for option, text in self._filled_options(values)]
        # On the same line, a comment would hide the closing bracket.
        closing = "\n)" if self._is_line and "#" in line else ")"
        return f"({'; '.join([*statements, line])}{closing}"

    def size_with(self, value: str) -> int:
        """At most how many bytes one more value adds to the command line."""
        size, total = len(common.exact_bytes(value)), 0
        for at, (texts, places) in enumerate(self._words):
            copies = sum(place.name == WHOLE for place in places)
            if at in self._scripts:
                # Each place may need a variable of its own, and refers to it.
                total += copies * (size + 4 * value.count("'") + 28)
            elif copies:
                total += len(common.exact_bytes("".join(texts))) + len(places) * max(size, 7) + 1
        return total

    def _require_inert(self, values: Values) -> None:
        for place, inert in self._in_code:
            for value in values.at(place):
                if not inert.fullmatch(value):
                    message = f"{value!r:.80} would be read as code, and not as a value"
                    raise InvalidArgumentError(message, _PASS_APART[place.role])

    def _filled_options(self, values: Values) -> list[tuple[Option, str]]:
        return [(option, option.checked(cut.fill(values)[0])) for option, cut in self._options]

    def _spelled_out(self, values: Values) -> str:
        argv = self._argv(values, shell.Script.spell_out)
        argv = [word.replace(shell.SLOT, "{%}") for word in argv]
        return argv[0] if self._is_line else shlex.join(argv)

    def _argv(
        self, values: Values, fill_script: Callable[[shell.Script, list[list[str]]], str]
    ) -> list[str]:
        argv = []
        for at, word in enumerate(self._words):
            if not word.places:
                argv.append(word.texts[0])
            elif at in self._scripts:
                argv.append(fill_script(self._scripts[at], list(map(values.at, word.places))))
            else:
                argv += word.fill(values)
        return argv
