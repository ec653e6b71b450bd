"""What a request would really execute, and where, worked out as the runner will."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from functools import cache, partial
from typing import NamedTuple

from runward._ops import Json
from runward._requests import resolve_directory

#: Where the runner looks when a run has no PATH.
_DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
#: Variables that make a program's name stand for other code.
_STEERING = re.compile(r"(PATH|LD_[^=]*|DYLD_[^=]*|GCONV_PATH|BASH_ENV|BASH_FUNC_[^=]*)=")
_SHELLS = frozenset(("sh", "ash", "bash", "dash", "ksh", "mksh", "zsh", "csh", "tcsh", "fish"))
_WORD = re.compile(r"[^\s;&|<>(){}`$=/]+")


class Launch(NamedTuple):
    #: `argv[0]`, or None for a shell `command`.
    word: str | None
    #: The file that `word` leads to, links followed. None if there is none, or it is remote.
    program: str | None
    #: Links followed. None on a remote target, where it cannot be known.
    directory: str | None
    #: Why the program's name does not say what will run, if it does not.
    doubt: str | None
    #: The shell code that it was given, if any.
    script: str = ""

    @property
    def names(self) -> set[str]:
        return {os.path.basename(path) for path in (self.word, self.program) if path}

    @property
    def is_shell(self) -> bool:
        return self.word is None or not _SHELLS.isdisjoint(self.names)

    def mentions(self, name: str) -> bool:
        """Whether the shell code has this word. It catches plain use, and no disguise."""
        return name in _WORD.findall(re.sub(r"""['"\\]""", "", self.script))


def find_program(word: str, search_path: str | None, directory: str) -> str | None:
    folders = (
        [""] if "/" in word else (_DEFAULT_PATH if search_path is None else search_path).split(":")
    )
    for folder in folders:
        path = os.path.join(directory, folder, word)
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return os.path.realpath(path)
    return None


def steering_variable(env: Iterable[str]) -> str | None:
    return next((found[1] for entry in env if (found := _STEERING.match(entry))), None)


def launches_of(
    specs: Iterable[Json], defaults: Json, *, is_local: bool, doubt: str | None = None
) -> list[Launch]:
    """One launch for each run or task, with a batch's `defaults` beneath it."""
    base = resolve_directory(defaults.get("cwd")) if is_local else None
    resolve, find = cache(partial(resolve_directory, base=base)), cache(find_program)
    inherited_path = os.environ.get("PATH")
    launches = []
    for spec in specs:
        env = [*defaults.get("env", ()), *spec.get("env", ())]
        word = spec["argv"][0] if spec.get("argv") else None
        directory = resolve(spec.get("cwd")) if is_local else None
        program = None
        if word is not None and directory is not None:
            cleared = spec.get("clear_env", defaults.get("clear_env"))
            paths = [entry[5:] for entry in env if entry.startswith("PATH=")]
            search_path = paths[-1] if paths else None if cleared else inherited_path
            program = find(word, search_path, directory)
        steering = steering_variable(env)
        launch = Launch(word, program, directory, f"it sets {steering}" if steering else doubt)
        if launch.is_shell:
            words = spec["argv"][1:] if word else [spec.get("command") or ""]
            fed = spec.get("input", defaults.get("input")) or ""
            launch = launch._replace(script="\n".join([*words, fed]))
        launches.append(launch)
    return launches
