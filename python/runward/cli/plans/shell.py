"""Values for a shell script, which must never become part of its code.

Each is assigned, quoted, to a variable ahead of the script, and its place in the script refers to
the variable. If we misjudge the quotes around that place, the value is still only data.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence

from runward._errors import InvalidArgumentError

_POSIX_SHELLS = frozenset(("sh", "bash", "dash", "ash", "ksh", "mksh", "zsh"))
#: These also take a script after -c, in a language that we cannot be sure of.
_OTHER_SHELLS = frozenset(("fish", "csh", "tcsh", "nu", "pwsh", "su", "runuser"))
_OPTION_WITH_VALUE = re.compile(r"[-+][A-Za-z]*[oO]|--rcfile|--init-file")
_SCRIPT_OPTION = re.compile(r"-[A-Za-z]*c[A-Za-z]*|--command")
_TOKENS = re.compile(r"\\.|\$?\(\(|\$\(|\$'|\$\[|<<<|<<|(?<![^\s;])#|.", re.S)
_AS_ARGUMENT = """Pass the value after the script, as in: sh -c 'echo "$1"' sh {}"""
_ARITHMETIC = "$(("
#: Stands for the task's slot, which is known only once it runs. No value can hold a NUL.
SLOT = "\0"
_SLOT_REFERENCE = "${RUNWARD_SLOT}"
_CLOSERS: dict[str, tuple[str, ...]] = {"'": ("'",), "$'": ("'", "$'"), '"': ('"',), "`": ("`",)}
_CLOSERS |= {"#": ("\n",), "(": (")",), "$(": (")",), _ARITHMETIC: (")", "]")}


def find_script(words: Sequence[str]) -> tuple[int, bool] | None:
    """Which word a shell in the command would run as code, and whether that shell is POSIX."""
    for at, word in enumerate(words):
        program = os.path.basename(word)
        if program in _OTHER_SHELLS:
            for later in range(at + 1, len(words) - 1):
                if _SCRIPT_OPTION.fullmatch(words[later]):
                    return later + 1, False
        elif program == "flock":
            # Its -c follows the lock's name, and goes to $SHELL.
            names = [word for word in words[at + 1 : -2] if not re.match(r"[-\d]", word)]
            if len(names) < 2 and words[at + 1 :][-2:-1] in (["-c"], ["--command"]):
                return len(words) - 1, False
        elif program in _POSIX_SHELLS:
            takes_script, later = False, at + 1
            while later < len(words) and words[later].startswith(("-", "+")):
                takes_script |= bool(_SCRIPT_OPTION.fullmatch(words[later]))
                later += 2 if _OPTION_WITH_VALUE.fullmatch(words[later]) else 1
            if takes_script and later < len(words):
                return later, True
    return None


class Script:
    def __init__(self, texts: Sequence[str], *, is_posix: bool) -> None:
        """`texts` is the script, cut at each place for a value."""
        if not is_posix:
            hint = "Pass the value as an argument after the script, or use sh -c."
            raise InvalidArgumentError("that shell would read a value in its script as code", hint)
        if not "".join(texts).strip():
            hint = "To run each line as a command, give only the file: runward batch FILE"
            raise InvalidArgumentError("a value is never run as a shell script", hint)
        self._texts = texts
        self._quotes = _enclosures(texts)

    def fill(self, values: Sequence[Sequence[str]]) -> str:
        """`values` has those for each place, of which there may be several."""
        variables: dict[str, str] = {}
        script = self._texts[0]
        for group, quote, text in zip(values, self._quotes, self._texts[1:], strict=True):
            references = []
            for value in group:
                if value == SLOT:
                    references.append(_SLOT_REFERENCE)
                    continue
                # Arithmetic evaluates what a variable holds, commands included.
                if quote == _ARITHMETIC and not re.fullmatch(r"[-+]?[0-9]+", value):
                    message = f"{value!r:.80} is not a whole number, and stands in shell arithmetic"
                    raise InvalidArgumentError(message, "Correct it, or take it out of $((...)).")
                references.append(f"${{{variables.setdefault(value, f'_rw{len(variables) + 1}')}}}")
            if quote in ('"', _ARITHMETIC):
                script += " ".join(references)
            elif quote in ("'", "$'"):
                script += f"""'"{" ".join(references)}"{quote}"""
            else:
                script += " ".join(f'"{reference}"' for reference in references)
            script += text
        assigned = " ".join(f"{name}={shlex.quote(value)}" for value, name in variables.items())
        return f"{assigned}; {script}" if assigned else script

    def spell_out(self, values: Sequence[Sequence[str]]) -> str:
        """With the values in their places, for people to read. It is never run."""
        script = self._texts[0]
        for group, quote, text in zip(values, self._quotes, self._texts[1:], strict=True):
            is_quoted = quote in ('"', "'", "$'") or SLOT in group
            script += " ".join(group if is_quoted else map(shlex.quote, group)) + text
        return script


def with_slot(argv: Sequence[str]) -> str:
    """A shell line that runs `argv`, with the slot in each place for it."""

    def quoted(word: str) -> str:
        return f'"{_SLOT_REFERENCE}"'.join(map(shlex.quote, word.split(SLOT)))

    return f"exec -- {' '.join(map(quoted, argv))}"


def _enclosures(texts: Sequence[str]) -> list[str]:
    """For each place between two texts, the innermost quote or bracket that is open there."""
    stack, found = [""], []
    for text in texts[:-1]:
        position = 0
        while token := _TOKENS.match(text, position):
            # In single quotes, even a backslash is one plain character.
            piece = text[position] if stack[-1] == "'" else token[0]
            position += len(piece)
            _advance(stack, piece)
        found.append(stack[-1])
    return found


def _advance(stack: list[str], token: str) -> None:
    inside = stack[-1]
    if token in _CLOSERS.get(inside, ()):
        stack.pop()
    elif inside in ("'", "$'", "#"):
        pass
    elif token in ("$(", "`"):
        stack.append(token)
    elif token in ("$((", "$[") or (inside == _ARITHMETIC and token in ("((", "(", "[")):
        stack += [_ARITHMETIC] * (2 if token.endswith("((") else 1)
    elif inside in ('"', _ARITHMETIC):
        pass
    elif token == "((":
        stack += [_ARITHMETIC] * 2
    elif token in _CLOSERS:
        stack.append(token)
    elif token == "<<":
        message = "a value cannot be put in or after a here-document"
        raise InvalidArgumentError(message, _AS_ARGUMENT)
