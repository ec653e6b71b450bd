"""What a request would really execute, and where, worked out as the runner will."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import PurePath
from typing import TYPE_CHECKING, NamedTuple

from runward import _native
from runward._model.requests import base_directory, resolve_directory

if TYPE_CHECKING:
    from runward._model import wire

#: No program is executed with a longer name or PATH, and a search of one would take seconds.
_MAX_CHARS = (128 << 10) + 4096
#: Variables that make a program's name stand for other code.
_STEERING = re.compile(r"(PATH|LD_[^=]*|DYLD_[^=]*|GCONV_PATH|BASH_ENV|BASH_FUNC_[^=]*)=")
_SHELLS = frozenset(("sh", "ash", "bash", "dash", "ksh", "mksh", "zsh", "csh", "tcsh", "fish"))
#: Programs whose job is to execute their arguments.
_WRAPPERS = frozenset((
    "busybox", "chrt", "doas", "env", "flock", "ionice", "nice", "nohup", "setsid", "stdbuf",
    "sudo", "taskset", "time", "timeout", "watch", "xargs",
))  # fmt: skip
_QUOTING = re.compile(r"""['"\\]""")
_WORD = re.compile(r"[^\s;&|<>(){}`$=/]+")


class Launch(NamedTuple):
    #: `argv[0]`, or None for a shell `command`.
    word: str | None
    #: Where `word` is found, with no link followed. None if it is not, or it is remote.
    path: str | None
    #: The file that `path` leads to.
    program: str | None
    #: Links followed. None on a remote target, where it cannot be known.
    directory: str | None
    #: Why the program's name does not say what will run, if it does not.
    doubt: str | None
    #: The words that a shell or a wrapper such as `env` was given. They show the plain use of a
    #: program, and no disguise.
    mentions: frozenset[str] = frozenset()
    #: On a remote target, the `cwd` as the request gives it. It is `.` where none is given.
    remote_cwd: str | None = None

    # The rest are kept only for a policy that looks at them: they make each task a case of its own.
    arguments: tuple[str, ...] = ()
    #: The text that `mentions` come from.
    script: str = ""
    #: Those of the variables that the request sets.
    env_names: frozenset[str] = frozenset()
    has_input: bool = False

    @property
    def names(self) -> set[str]:
        return {os.path.basename(path) for path in (self.word, self.program) if path}

    @property
    def is_shell(self) -> bool:
        return self.word is None or bool(_SHELLS & self.names or _SHELLS & self.mentions)

    @property
    def runs_its_arguments(self) -> bool:
        return self.is_shell or os.path.basename(self.word or "") in _WRAPPERS


def words_in(script: str) -> list[str]:
    return _WORD.findall(_QUOTING.sub("", script))


def folders_of(search_path: str | None) -> list[str]:
    return (_native.DEFAULT_PATH if search_path is None else search_path).split(":")


def find_program(
    word: str, search_path: str | None, directory: str
) -> tuple[str, str] | tuple[None, None]:
    """Where it is found, and the file that this leads to."""
    if len(word) + len(search_path or "") > _MAX_CHARS:
        return None, None
    folders = _native.DEFAULT_PATH if search_path is None else search_path
    place = _native.find_program(os.fsencode(word), os.fsencode(folders), directory)
    if place is None:
        return None, None

    # Unlike normpath this keeps `..`, which a link before it gives another meaning.
    path = str(PurePath(directory, place))
    return path, os.path.realpath(path)


def variables_of(spec: wire.Spec, defaults: wire.Spec) -> list[str]:
    """The entries that a request is known to set. A later one wins."""
    from_file = spec.get("env_from_file", defaults.get("env_from_file", ()))
    return [*from_file, *defaults.get("env", ()), *spec.get("env", ())]


def defaults_of(options: wire.BatchOptions) -> wire.Spec:
    """A batch's defaults, with every value of its pool among the variables."""
    pooled = [
        f"{name}={each}" for name, values in options.get("pool", {}).items() for each in values
    ]
    defaults = options["defaults"]
    return {**defaults, "env": [*defaults.get("env", ()), *pooled]} if pooled else defaults


def imports_of(spec: wire.Spec, preload: Sequence[str]) -> wire.Spec | None:
    """The command that does what `preload` does for this task, if the task is a Python."""
    words = spec.get("argv") or _QUOTING.sub("", spec.get("command") or "").split(maxsplit=1)
    if not words or not os.path.basename(words[0]).startswith("python"):
        return None

    imports: wire.Spec = {**spec, "argv": [words[0], "-c", f"import {', '.join(preload)}"]}
    imports.pop("command", None)
    return imports


def doubt_about_variables(spec: wire.Spec, defaults: wire.Spec) -> str | None:
    """Why its variables or files could make a program's name stand for other code, if so."""
    if found := next(filter(None, map(_STEERING.match, variables_of(spec, defaults))), None):
        return f"it sets {found[1]}"
    if "files" in spec or "files" in defaults:
        return "its files may hold code that the program obeys"
    if "session" in spec:
        return "its session may have set any variable"
    if any("env_file" in each and "env_from_file" not in each for each in (spec, defaults)):
        return "its env_file is on another machine, and may set any variable"
    return None


def launches_of(
    specs: Sequence[wire.Spec],
    defaults: wire.Spec,
    *,
    is_local: bool,
    doubt: str | None = None,
    with_arguments: bool = False,
    inherited_path: str | None,
) -> list[Launch]:
    """One launch for each run or task, with a batch's `defaults` beneath it."""
    base = base_directory(defaults, specs) if is_local else None
    resolve, find = cache(partial(resolve_directory, base=base)), cache(find_program)
    launches = []
    for spec in specs:
        env = variables_of(spec, defaults)
        word = spec["argv"][0] if spec.get("argv") else None
        directory = resolve(spec.get("start_in") or spec.get("cwd")) if is_local else None
        path = program = None
        if word is not None and directory is not None:
            cleared = spec.get("clear_env", defaults.get("clear_env"))
            paths = [entry[5:] for entry in env if entry.startswith("PATH=")]
            search_path = paths[-1] if paths else None if cleared else inherited_path
            path, program = find(word, search_path, directory)
        why = doubt_about_variables(spec, defaults) or doubt
        launch = Launch(word, path, program, directory, why)
        fed = spec.get("input", defaults.get("input")) or ""
        if not is_local:
            cwd = PurePath(defaults.get("cwd", ""), spec.get("cwd", ""))
            launch = launch._replace(remote_cwd=str(cwd))
        if with_arguments and word:
            launch = launch._replace(
                arguments=tuple(spec["argv"][1:]),
                env_names=frozenset(entry.partition("=")[0] for entry in env),
                has_input=bool(fed),
            )
        if launch.runs_its_arguments:
            words = spec["argv"][1:] if word else [spec.get("command") or ""]
            files = {**defaults.get("files", {}), **spec.get("files", {})}
            script = _QUOTING.sub("", "\n".join([" ".join(words), fed, *files.values()]))
            mentions = frozenset(_WORD.findall(script))
            launch = launch._replace(mentions=mentions, script=script if with_arguments else "")
        launches.append(launch)
    return launches
