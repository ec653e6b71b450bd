"""A run's `env_file` and `session`, resolved on the machine where it is to run."""

from __future__ import annotations

import io
import json
import os
import stat
from functools import cache, partial
from typing import TYPE_CHECKING

from runward._decoding import decode_file
from runward._errors import InvalidArgumentError, LimitExceededError, StorageError
from runward._requests import base_directory, resolve_directory

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from runward import _wire as wire

_MOST_BYTES = 1 << 20


def read_env_file(path: str, preset: Mapping[str, str] | None = None) -> dict[str, str]:
    """The variables of a dotenv file. No error quotes it, since it holds secrets.

    Its `${...}` looks in `preset`, in its earlier lines, and then in our environment.
    """
    from dotenv.parser import parse_stream
    from dotenv.variables import parse_variables

    variables: dict[str, str] = {}
    for binding in parse_stream(io.StringIO(_read_text(path))):
        written = binding.original.string
        name, value = binding.key, binding.value
        if binding.error or (name and (value is None or "=" in name or "\0" in name + value)):
            line = binding.original.line + written[: -len(written.lstrip())].count("\n")
            hint = "Write NAME=value, close its quotes, or begin a comment with #."
            raise InvalidArgumentError(f"{path}, line {line}: it does not set a variable", hint)
        if name is None or value is None:
            continue

        is_literal = written.partition("=")[2].lstrip().startswith("'")
        if "${" in value and not is_literal:
            known = {**os.environ, **variables, **(preset or {})}
            value = "".join(atom.resolve(known) for atom in parse_variables(value))
        if len(value) > _MOST_BYTES:
            raise LimitExceededError(f"{path}: {name:.80} is over 1 MiB", "No program can take it.")
        variables[name] = value
    return variables


def _read_text(path: str) -> str:
    try:
        # A FIFO with no writer would otherwise hold the call for ever.
        with open(
            path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)
        ) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode) and path != os.devnull:
                raise InvalidArgumentError(f"env_file {path} is not a regular file", "Name one.")
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        hint = "A relative path is taken from the run's cwd."
        raise InvalidArgumentError(f"cannot read env_file {path}: {error.strerror}", hint) from None
    if len(content) > _MOST_BYTES:
        raise LimitExceededError(
            f"env_file {path} is over 1 MiB", "Check that it is the right file."
        )

    return decode_file(path, content)


def resolve_run(spec: wire.Spec, home: str, scope: wire.Scope) -> wire.Spec:
    """With an absolute `cwd`, its session and its file's variables. A second call adds nothing."""
    spec = _in_session(spec, home, scope)
    directory = resolve_directory(spec.get("cwd"))
    return _with_env_file({**spec, "cwd": directory}, directory)


def resolve_batch(defaults: wire.Spec, tasks: list[wire.Spec]) -> tuple[wire.Spec, list[wire.Spec]]:
    """Reads each `env_file` once, from the directory of the batch or of the task that names it."""
    if "env_file" not in defaults and not any("env_file" in task for task in tasks):
        return defaults, tasks
    base, read = base_directory(defaults, tasks), cache(read_env_file)
    resolve = cache(partial(resolve_directory, base=base))
    return _with_env_file(defaults, base, read), [
        _with_env_file(task, resolve(task.get("cwd")), read) for task in tasks
    ]


def _with_env_file(
    spec: wire.Spec, directory: str, read: Callable[[str], dict[str, str]] = read_env_file
) -> wire.Spec:
    """Adds the file's variables, unless it has been read: what a guard judged is what runs."""
    if "env_file" not in spec or "env_from_file" in spec:
        return spec
    variables = read(os.path.join(directory, os.path.expanduser(spec["env_file"])))
    return {**spec, "env_from_file": [f"{name}={value}" for name, value in variables.items()]}


def _in_session(spec: wire.Spec, home: str, scope: wire.Scope) -> wire.Spec:
    """Finds the session and its directory. Its variables are the runner's to read and to store."""
    if "session" not in spec or "session_id" in spec:
        return spec

    import hashlib

    whose = json.dumps([scope["account"], scope["workspace"], spec["session"]])
    spec = {**spec, "session_id": hashlib.sha256(whose.encode()).hexdigest()[:32]}
    directory = _session_directory(os.path.join(home, "sessions", f"{spec['session_id']}.json"))
    given = os.path.expanduser(spec.get("cwd", ""))
    if os.path.isabs(given):
        return spec
    if directory is not None and not os.path.isdir(directory):
        message = f"the directory of the session {spec['session']!r} is gone: {directory}"
        raise InvalidArgumentError(message, "Give an absolute cwd, which moves the session there.")

    spec["cwd_in_session"] = given
    if directory is not None:
        spec["cwd"] = os.path.join(directory, given)
    return spec


def _session_directory(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            directory: str | None = json.load(file)["cwd"]
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError) as error:
        hint = "Remove that file to begin the session anew."
        raise StorageError(f"cannot read the session in {path}: {error}", hint) from None
    return directory
