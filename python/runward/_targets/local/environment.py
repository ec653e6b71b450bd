"""A run's paths, `env_file` and `session`, resolved on the machine where it is to run."""

from __future__ import annotations

import io
import json
import os
import re
import stat
from typing import TYPE_CHECKING, NamedTuple, cast

from runward import _native
from runward._base.errors import InvalidArgumentError, LimitExceededError, StorageError
from runward._base.text import decode_file
from runward._model.requests import base_directory, resolve_directory
from runward._targets.local.sandbox import (
    FIELDS,
    inherited_by,
    lay_out,
    open_readable,
    resolve_paths,
)

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from runward._model import wire

_MAX_BYTES = 1 << 20
#: A first command that is a `cd` of the shell itself, and that runs nothing to find its argument.
_LEADING_CD = r"\s*cd([ \t][^;&|`(<>\n]*)?(2>\s*/dev/null\s*)?($|[;\n]|&&|\|\|)"
#: The fields of a task that depend on this machine, or bear on one that does.
_PLACED = FIELDS | {"cwd", "env_file", "env_from_file", "clear_env", "no_network", "scratch"}
#: With one of these of its own, a task may see less than its batch.
_NARROWING = ("hidden", "readable", "pass_env")


def read_env_file(
    path: str,
    preset: Mapping[str, str] | None = None,
    sandbox: _native.Sandbox | None = None,
    inherited: Mapping[str, str] = os.environ,
    sought: set[str] | None = None,
    *,
    odd_lines: list[int] | None = None,
    is_strict: bool = True,
) -> dict[str, str]:
    """The variables of a dotenv file. No error quotes it, since it holds secrets.

    Its `${...}` looks in `preset`, in its earlier lines, and then in `inherited`. The names
    that it seeks there are added to `sought`. A line that sets no variable is an error,
    unless there is an `odd_lines` to add its number to. With `is_strict`, so is a line that
    needs a variable which the sandbox withholds.
    """
    from dotenv.parser import parse_stream
    from dotenv.variables import Variable, parse_variables

    variables: dict[str, str] = {}
    for binding in parse_stream(io.StringIO(_read_text(path, sandbox))):
        written = binding.original.string
        name, value = binding.key, binding.value
        line = binding.original.line + written[: -len(written.lstrip())].count("\n")
        if binding.error or (name and (value is None or "=" in name or "\0" in name + value)):
            if odd_lines is not None:
                odd_lines.append(line)
                continue
            hint = "Write NAME=value, close its quotes, or begin a comment with #."
            raise InvalidArgumentError(f"{path}, line {line}: it does not set a variable", hint)
        if name is None or value is None:
            continue

        is_literal = written.partition("=")[2].lstrip().startswith("'")
        if "${" in value and not is_literal:
            own, atoms = {**variables, **(preset or {})}, list(parse_variables(value))
            known = {**inherited, **own}
            needed = {it.name for it in atoms if isinstance(it, Variable) and it.default is None}
            if is_strict and sandbox is not None:
                _require_inherited(needed - known.keys(), sandbox, f"{path}, line {line}")
            value = "".join(atom.resolve(known) for atom in atoms)
            if sought is not None:
                sought |= {atom.name for atom in atoms if isinstance(atom, Variable)} - own.keys()
        if len(value) > _MAX_BYTES:
            raise LimitExceededError(f"{path}: {name:.80} is over 1 MiB", "No program can take it.")
        variables[name] = value
    return variables


def _require_inherited(names: set[str], sandbox: _native.Sandbox, place: str) -> None:
    for name in sorted(names):
        if name in os.environ and not sandbox.passes(name):
            message = f"{place}: it uses ${{{name}}}, which a sandbox does not inherit"
            hint = f"Name it in pass_env, or write ${{{name}:-default}}."
            raise InvalidArgumentError(message, hint)


def _read_text(path: str, sandbox: _native.Sandbox | None) -> str:
    try:
        with open_readable(path, sandbox) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode) and path != os.devnull:
                raise InvalidArgumentError(f"env_file {path} is not a regular file", "Name one.")
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        hint = "A relative path is taken from the run's cwd."
        raise InvalidArgumentError(f"cannot read env_file {path}: {error.strerror}", hint) from None
    if len(content) > _MAX_BYTES:
        raise LimitExceededError(
            f"env_file {path} is over 1 MiB", "Check that it is the right file."
        )

    return decode_file(path, content)


def resolve_run(spec: wire.Spec, home: str, scope: wire.Scope) -> wire.Spec:
    """With real paths, its session and its file's variables. A second call adds nothing."""
    spec, exported = _in_session(spec, home, scope)
    given = spec.get("cwd")
    if FIELDS.isdisjoint(spec):
        spec = _with_link({**spec, "cwd": resolve_directory(given)}, given)
        return _with_env_file(_with_stamp(spec), None, exported=exported)

    if not spec.get("exact_paths"):
        spec = _with_link(resolve_paths(spec, resolve_directory(given)), given)
    return _with_env_file(_with_stamp(spec), lay_out(spec, home), exported=exported)


def _with_link(spec: wire.Spec, given: str | None) -> wire.Spec:
    """Notes a `cwd` that was given through a link, which a restart is to follow anew."""
    if given is None or given == spec["cwd"] or "session" in spec:
        return spec
    link = os.path.expanduser(given)
    if os.path.abspath(link) == spec["cwd"]:
        return spec
    return {**spec, "cwd_link": link if os.path.isabs(link) else os.path.join(os.getcwd(), link)}


def _with_stamp(spec: wire.Spec) -> wire.Spec:
    """Notes the state of a file that is about to be read, so that a restart can see a change."""
    if "env_file" not in spec or "env_from_file" in spec:
        return spec
    try:
        found = os.stat(path_of_env_file(spec))
    except OSError:
        # Reading it gives the error.
        return spec
    stamp = [os.path.expanduser(spec["env_file"]), f"{found.st_size} {found.st_mtime_ns}"]
    return {**spec, "env_file_stamp": stamp}


def resolve_batch(
    defaults: wire.Spec, tasks: list[wire.Spec], home: str
) -> tuple[wire.Spec, list[wire.Spec]]:
    """The same for a batch, whose own paths are taken from its own directory."""
    base = defaults["cwd"] if defaults.get("exact_paths") else base_directory(defaults, tasks)
    resolver = _Tasks(defaults, base, home)
    resolved = [task if _PLACED.isdisjoint(task) else resolver.resolve(task) for task in tasks]

    defaults = resolver.defaults
    # Where each task has a directory of its own, the batch's need not be fit for a sandbox.
    has_user = any(task.keys().isdisjoint(("cwd", "scratch")) for task in tasks)
    if "env_file" in defaults or not tasks or has_user:
        is_for_tasks = "sandbox" not in defaults and any("sandbox" in task for task in tasks)
        sandbox = None if is_for_tasks else lay_out(defaults, home)
        defaults = _with_env_file(defaults, sandbox)
    return defaults, resolved


class _Tasks:
    """Does once what many tasks have in common."""

    def __init__(self, defaults: wire.Spec, base: str, home: str) -> None:
        self.defaults: wire.Spec = {**defaults, "cwd": base}
        if not FIELDS.isdisjoint(defaults):
            self.defaults = resolve_paths(defaults, base)
        self._base, self._home = base, home
        self._known: dict[str, wire.Spec] = {}

    def resolve(self, task: wire.Spec) -> wire.Spec:
        if task.get("exact_paths"):
            return task
        own = cast("wire.Spec", {name: value for name, value in task.items() if name in _PLACED})
        key = repr(own)
        if key not in self._known:
            self._known[key] = self._place(own)
        return {**task, **self._known[key]}

    def _place(self, own: wire.Spec) -> wire.Spec:
        defaults, cwd = self.defaults, resolve_directory(own.get("cwd"), self._base)
        if FIELDS.isdisjoint(own) and FIELDS.isdisjoint(defaults):
            return _with_env_file({**own, "cwd": cwd}, None)

        is_narrower = own.get("sandbox") or not own.keys().isdisjoint(_NARROWING)
        if is_narrower and "env_file" in defaults and "env_file" not in own:
            # The batch may be able to read what this task cannot.
            own = {**own, "env_file": path_of_env_file(defaults)}
        own = resolve_paths(own, cwd, defaults.get("project"))
        whole: wire.Spec = {**defaults, **own}
        return _with_env_file(own, lay_out(whole, self._home), whole.get("clear_env"))


def path_of_env_file(spec: wire.Spec) -> str:
    return os.path.join(spec.get("start_in", spec["cwd"]), os.path.expanduser(spec["env_file"]))


def _with_env_file(
    spec: wire.Spec,
    sandbox: _native.Sandbox | None,
    is_cleared: bool | None = None,
    exported: Sequence[str] = (),
) -> wire.Spec:
    """Adds the file's variables, unless it has been read: what a guard judged is what runs."""
    if "env_file" not in spec or "env_from_file" in spec:
        return spec
    hides_ours = sandbox is not None and spec.get("clear_env", is_cleared)
    inherited = inherited_by(sandbox)
    for name, is_set, value in (entry.partition("=") for entry in exported if not hides_ours):
        inherited.pop(name, None)
        inherited |= {name: value} if is_set else {}
    sought: set[str] = set()
    path = path_of_env_file(spec)
    variables = read_env_file(path, None, sandbox, inherited, sought, is_strict=not hides_ours)
    if sought and not hides_ours:
        spec = {**spec, "env_file_inherits": " ".join(f"${name}" for name in sorted(sought))}
    return {**spec, "env_from_file": [f"{name}={value}" for name, value in variables.items()]}


def _in_session(spec: wire.Spec, home: str, scope: wire.Scope) -> tuple[wire.Spec, Sequence[str]]:
    """Finds the session and its directory, and gives its variables for an `env_file` to name."""
    if "session" not in spec or "session_id" in spec:
        return spec, ()

    import hashlib

    # What a sandboxed command exports must not steer one that is not.
    whose = [scope["account"], scope["workspace"], spec["session"]]
    whose += ["sandboxed"] if spec.get("sandbox") else []
    spec = {**spec, "session_id": hashlib.sha256(json.dumps(whose).encode()).hexdigest()[:32]}
    path = os.path.join(home, "sessions", f"{spec['session_id']}.json")
    session = _read_session(path)
    given = os.path.expanduser(spec.get("cwd", ""))
    if os.path.isabs(given):
        return spec, session.exported

    spec["cwd_in_session"] = given
    if session.directory is None:
        return spec, session.exported
    start = _starting_place(spec, session.directory, session.logical_directory, given)
    if session.root is not None:
        spec["cwd"], spec["start_in"] = session.root, resolve_directory(start)
    else:
        spec["cwd"] = start
    return spec, session.exported


def starting_directory(spec: wire.Spec, home: str, scope: wire.Scope) -> str:
    """Where a run will start, with its session taken into account."""
    spec, _ = _in_session(spec, home, scope)
    return resolve_directory(spec.get("start_in") or spec.get("cwd"))


def _starting_place(spec: wire.Spec, directory: str, logical: str | None, given: str) -> str:
    """Where a session's command starts, when its `cwd` is empty or relative."""
    is_gone = not os.path.isdir(directory)
    if given and (is_gone or (logical and os.path.realpath(logical) == directory)):
        # As with `cd`, a `..` undoes the last step, even if that was through a link.
        place = os.path.normpath(os.path.join(logical or directory, given))
        if os.path.isdir(place):
            return place
    if not is_gone:
        return os.path.join(directory, given)

    if given or not re.match(_LEADING_CD, spec.get("command") or ""):
        message = f"the directory of the session {spec['session']!r} is gone: {directory}"
        raise InvalidArgumentError(message, "Begin the command with cd, or give an absolute cwd.")
    # The runner sees to it that nothing but the `cd` runs there.
    while not os.path.isdir(directory):
        directory = os.path.dirname(directory)
    return directory


class _Session(NamedTuple):
    directory: str | None = None
    #: The shell's name for it, if that goes through a link.
    logical_directory: str | None = None
    #: The directory beneath which a sandboxed command may write.
    root: str | None = None
    exported: Sequence[str] = ()


def _read_session(path: str) -> _Session:
    try:
        with open(path, "rb") as file:
            state = json.load(file)
        return _Session(state["cwd"], state.get("pwd"), state.get("root"), state.get("env", ()))
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        # The runner begins a damaged session anew, and warns of that.
        return _Session()
    except OSError as error:
        hint = "Remove that file to begin the session anew."
        raise StorageError(f"cannot read the session in {path}: {error}", hint) from None
