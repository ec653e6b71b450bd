"""Which tasks of a `--resume`'s input a batch already has."""

from __future__ import annotations

import itertools
import json
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from runward import _sandbox
from runward._environment import path_of_env_file
from runward._errors import ConflictError
from runward._requests import resolve_directory
from runward._results import BatchStatus
from runward._service import Service
from runward.cli import common, wording
from runward.cli.task_output import all_tasks

if TYPE_CHECKING:
    from runward import _wire as wire

#: With another of these, the same command does other work.
_SETTING = ("cwd", "env", "env_file", "input")
#: These say nothing of how a task is run, or are read anew each time.
_INCIDENTAL = {
    "argv",
    "command",
    "name",
    "labels",
    "title",
    "env_from_file",
    "exact_paths",
    *_SETTING,
}


class _Earlier(NamedTuple):
    position: int
    name: str
    has_succeeded: bool
    command: object
    work: object
    #: Its other fields, where they can be seen.
    manner: Mapping[str, object] | None


def defaults_of(service: Service, batch: BatchStatus) -> wire.Spec:
    """Empty for a batch on another target, which does not tell them."""
    if batch.target != "local":
        return {}
    return service.registry.local.options_of(service.scope, batch.id)["defaults"]


def match(
    service: Service, batch: BatchStatus, specs: list[wire.Spec]
) -> tuple[dict[int, str], list[wire.Spec]]:
    """The names of the batch's tasks that are to run again, by index, and the new tasks.

    Work that stands several times is matched as often: by name, and then the successes first.
    """
    defaults, earlier = defaults_of(service, batch), list(_earlier_tasks(service, batch))
    if batch.target == "local":
        resolved = [_with_real_paths(spec, defaults) for spec in specs]
        works = [_work_of(spec, defaults) for spec in resolved]
    else:
        resolved, works = specs, list(map(_command_of, specs))
        _require_told_apart(specs, earlier)

    named = {task.name: task for task in earlier}
    found = [named.pop(spec.get("name", ""), None) for spec in specs]
    # Then by the command alone: `--add-to` gives tasks a cwd and env that their lines do not have.
    for key_of in (attrgetter("work"), attrgetter("command")):
        waiting: defaultdict[object, deque[_Earlier]] = defaultdict(deque)
        for task in sorted(named.values(), key=lambda task: not task.has_succeeded):
            waiting[key_of(task)].append(task)
        for at, work in enumerate(works):
            if found[at] is None and waiting.get(work):
                found[at] = named.pop(waiting[work].popleft().name)

    again, new, edited = dict[int, str](), [], []
    for spec, own, work, same in zip(specs, resolved, works, found, strict=True):
        if same is None:
            new.append(spec)
        elif work not in (same.work, same.command):
            other = "another command, cwd, env or input"
            message = f"{batch.id} has a task named {same.name!r}, with {other}"
            raise ConflictError(message, "Rename the changed task, or start a new batch.")
        elif not same.has_succeeded:
            again[same.position] = same.name
            if same.manner is not None and (same.work, same.manner) != (work, _manner_of(own)):
                edited.append(same.name)

    if edited:
        common.note(
            f"the changed fields of {wording.counted(len(edited), 'task')}, such as {edited[0]!r},"
            " are not taken: a task runs again as it was first given"
        )
    return again, new


def _earlier_tasks(service: Service, batch: BatchStatus) -> Iterable[_Earlier]:
    stored: Iterable[wire.Spec | None] = itertools.repeat(None)
    if batch.target == "local":
        stored = service.registry.local.stored_tasks(service.scope, batch.id)

    defaults = defaults_of(service, batch)
    for task, spec in zip(all_tasks(service, batch), stored, strict=False):
        command = task.command or tuple(task.argv or ())
        work = _work_of(spec, defaults) if spec else command
        manner = _manner_of(spec) if spec and not task.success else None
        name = task.id.partition("/")[2]
        yield _Earlier(task.index or 0, name, task.success, command, work, manner)


def _with_real_paths(spec: wire.Spec, defaults: wire.Spec) -> wire.Spec:
    """As it would be stored. No file is read: those of a task that has succeeded may be gone."""
    if spec.keys().isdisjoint(("cwd", "writable", "hidden")):
        return spec
    return _sandbox.resolve_paths(spec, resolve_directory(spec.get("cwd"), defaults["cwd"]))


def _command_of(spec: wire.Spec) -> object:
    return spec.get("command") or tuple(spec["argv"])


def _setting_of(spec: Mapping[str, object]) -> dict[str, object]:
    return {name: spec[name] for name in _SETTING if spec.get(name)}


def _work_of(spec: wire.Spec, defaults: wire.Spec) -> object:
    """Its command, with whatever setting it does not share with its batch."""
    setting = _setting_of({**spec, "env": sorted(spec.get("env", ()))})
    if setting.get("cwd") == defaults["cwd"]:
        del setting["cwd"]
    if "env_file" in defaults and setting.get("env_file") == path_of_env_file(defaults):
        del setting["env_file"]
    return (_command_of(spec), json.dumps(setting)) if setting else _command_of(spec)


def _manner_of(spec: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in spec.items() if name not in _INCIDENTAL}


def _require_told_apart(specs: list[wire.Spec], earlier: list[_Earlier]) -> None:
    """Another target shows only its tasks' names and commands."""
    given, stored = Counter(map(_command_of, specs)), Counter(task.command for task in earlier)
    settings: dict[object, object] = {}
    for spec in (spec for spec in specs if "name" not in spec):
        command, setting = _command_of(spec), _setting_of(spec)
        is_mixed = settings.setdefault(command, setting) != setting
        if is_mixed and stored[command] not in (0, given[command]):
            message = "on another target, tasks that share a command are told apart by name alone"
            hint = (
                "Use `runward retry` for the old ones, and give the new ones a batch of their own."
            )
            raise ConflictError(message, hint)
    if any(_setting_of(spec) or _manner_of(spec) for spec in specs):
        common.note("on another target, a change to a task's other fields is not noticed")
