"""From what a caller passed to the checked request that a target is given."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from runward import _native
from runward._base.errors import Error, InvalidArgumentError, LimitExceededError
from runward._base.ops import T
from runward._model.checks import PATH_MAX
from runward._model.fields import (
    PLACEMENT,
    POLL,
    PROGRAM,
    READ,
    RUN,
    SERVICE,
    SIDE_COMMANDS,
    TASK,
    check_all,
)
from runward._types import Word

if TYPE_CHECKING:
    from runward._model import shapes, wire

Args: TypeAlias = Sequence[Word] | str | bytes
Task: TypeAlias = Sequence[Word] | Mapping[str, object]
#: A workspace, a target and a key.
Placement: TypeAlias = tuple[str | None, str | None, str | None]


def new_id(kind: str) -> str:
    return f"{kind}-{os.urandom(6).hex()}"


def with_program(
    args: Args | None, shell: bool, fields: Mapping[str, object]
) -> Mapping[str, object]:
    """Folds Python's positional argument into the `argv` or `command` field."""
    if args is None:
        return fields
    is_line = isinstance(args, str | bytes)
    if is_line and not shell:
        hint = "Pass shell=True to run it with bash, or pass a list such as ['ls', '-l']."
        raise InvalidArgumentError("a command was given as one string without shell=True", hint)
    if shell and not is_line:
        raise InvalidArgumentError("shell=True takes one string", "Leave it out to run a list.")
    if "argv" in fields or "command" in fields:
        raise InvalidArgumentError("the program was given twice", "Give one of argv and command.")
    return {"command" if is_line else "argv": args, **fields}


def _require_program(spec: wire.Spec) -> wire.Spec:
    if ("argv" in spec) == ("command" in spec):
        hint = "argv is a program and its arguments; command is a line for the shell."
        raise InvalidArgumentError("exactly one of argv and command is needed", hint)
    if "command" in spec and not spec["command"].strip():
        raise InvalidArgumentError("command is empty", "Give a line for the shell.")
    return spec


def check_run(fields: Mapping[str, object]) -> tuple[wire.Spec, Placement]:
    checked = check_all(RUN, fields)
    placement = take_placement(checked)
    if not checked.keys().isdisjoint(SERVICE):
        _check_service(checked)
    if "session" in checked and checked.get("scratch"):
        hint = "A session keeps its directory, and a scratch directory is removed. Leave one out."
        raise InvalidArgumentError("scratch and files do not go with session", hint)
    return _require_program(checked), placement


def _check_service(spec: Mapping[str, Any]) -> None:
    for name in ("ready_http", "health_http"):
        if name in spec and "port" not in spec:
            hint = 'It is a path on the run\'s own port: give a number, or "auto".'
            raise InvalidArgumentError(f"{name} needs port", hint)
    for name in SIDE_COMMANDS:
        if name in spec and not spec[name].strip():
            raise InvalidArgumentError(f"{name} is empty", "Give a line for the shell.")
    for name in ("watch", "watch_ignore"):
        if name in spec:
            _native.check_globs(name, spec[name])
    if "ready_output" in spec:
        _native.check_pattern(spec["ready_output"])
        if spec.get("max_output_bytes") == 0:
            hint = "It is looked for in what is stored."
            raise InvalidArgumentError("ready_output needs max_output_bytes above 0", hint)


def take_placement(checked: dict[str, Any]) -> Placement:
    """Removes the fields that say where work goes, and not what it is."""
    take = checked.pop
    return take("workspace", None), take("target", None), take("idempotency_key", None)


def too_many_tasks() -> LimitExceededError:
    return LimitExceededError(f"a batch has at most {_native.MAX_TASKS:,} tasks", "Split it.")


def within_task_limit(items: Iterable[T]) -> list[T]:
    """All the items, each of which makes a task. They may be endless."""
    taken = list(itertools.islice(items, _native.MAX_TASKS + 1))
    if len(taken) > _native.MAX_TASKS:
        raise too_many_tasks()
    return taken


def check_tasks(tasks: Iterable[Task], placement: Mapping[str, object]) -> list[wire.Spec]:
    """Checks each task alone. The keeper checks names and dependencies, before anything starts."""
    if isinstance(tasks, str | bytes | Mapping) or not isinstance(tasks, Iterable):
        raise InvalidArgumentError("tasks must be a list", "Each is an argv list or a mapping.")
    if isinstance(tasks, Sequence) and len(tasks) > _native.MAX_TASKS:
        raise too_many_tasks()
    argv = PROGRAM["argv"]
    checked: list[wire.Spec] = []
    for index, task in enumerate(tasks):
        if index == _native.MAX_TASKS:
            raise too_many_tasks()
        try:
            if type(task) is list or not isinstance(task, Mapping):
                checked.append({"argv": argv.check(task)})
            else:
                own = {
                    name: value
                    for name, value in task.items()
                    if not _is_placement(name, value, placement)
                }
                checked.append(_require_program(check_all(TASK, own)))
        except Error as error:
            name = task.get("name") if isinstance(task, Mapping) else None
            name = name if isinstance(name, str) else index
            raise type(error)(f"task {name!r:.140}: {error.message}", error.hint) from None
    return checked


def _is_placement(name: str, value: object, placement: Mapping[str, object]) -> bool:
    if name not in PLACEMENT:
        return False
    if value is not None and value != placement.get(name):
        raise InvalidArgumentError(f"{name} applies to a whole batch", "Give it as an option.")
    return True


def check_poll(given: shapes.Poll) -> wire.Polling:
    """Checks a wait and a read in full, so that it can be done before a start or an input."""
    checked = POLL.check(given)
    _check_search(checked)
    if "until_output" in checked:
        _native.check_pattern(checked["until_output"])
    return cast("wire.Polling", checked)


def check_read(given: shapes.Read) -> shapes.CheckedRead:
    checked = READ.check(given)
    _check_search(checked)
    return checked


def _check_search(reading: shapes.CheckedRead) -> None:
    if "grep" not in reading:
        return
    if (view := reading.get("view")) in ("screen", "tail"):
        raise InvalidArgumentError(f"grep does not apply to the {view} view", "Leave one out.")
    _native.check_pattern(reading["grep"])


def resolve_directory(cwd: str | None, base: str | None = None) -> str:
    """The absolute directory, links followed, that a run on this machine would be started in."""
    # Resolving takes time in the square of the length, and no such directory could be entered.
    if cwd is not None and len(cwd) > PATH_MAX:
        message = f"cwd is longer than {PATH_MAX} characters"
        raise InvalidArgumentError(message, "Check the path.")
    try:
        if cwd is None:
            return base or os.getcwd()
        return os.path.realpath(os.path.join(base or "", os.path.expanduser(cwd)))
    except FileNotFoundError:
        hint = "Change to another, or pass an absolute cwd."
        raise InvalidArgumentError("the current directory no longer exists", hint) from None


def base_directory(defaults: wire.Spec, specs: Sequence[wire.Spec]) -> str:
    """What the `cwd` of each of `specs` is resolved from. It may be gone if none has need of it."""
    try:
        return resolve_directory(defaults.get("cwd"))
    except InvalidArgumentError:
        own = (os.path.expanduser(spec.get("cwd", "")) for spec in specs)
        if "cwd" in defaults or not all(map(os.path.isabs, own)):
            raise
        return "/"
