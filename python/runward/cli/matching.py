"""Which tasks of a `--resume`'s input a batch already has."""

from __future__ import annotations

import itertools
import json
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from runward._environment import resolve_batch
from runward._errors import ConflictError
from runward._results import BatchStatus
from runward._service import Service
from runward.cli import common, wording
from runward.cli.task_output import all_tasks

if TYPE_CHECKING:
    from runward import _wire as wire

#: With another of these, the same command does other work.
_SETTING = ("cwd", "env", "env_file", "input")
#: These say nothing of how a task is run, or are read anew each time.
_INCIDENTAL = {"argv", "command", "name", "labels", "title", "env_from_file", *_SETTING}


class _Earlier(NamedTuple):
    position: int
    name: str
    has_succeeded: bool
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
    is_local = batch.target == "local"
    resolved = specs
    if is_local:
        resolved = resolve_batch(defaults_of(service, batch), specs, service.home)[1]
    else:
        _require_told_apart(specs)

    given_names = {spec["name"] for spec in specs if "name" in spec}
    named: dict[str, _Earlier] = {}
    others: defaultdict[object, deque[_Earlier]] = defaultdict(deque)
    for task in _earlier_tasks(service, batch):
        if task.name in given_names:
            named[task.name] = task
        elif task.has_succeeded:
            others[task.work].appendleft(task)
        else:
            others[task.work].append(task)

    again, new, edited = dict[int, str](), [], []
    for spec, own in zip(specs, resolved, strict=True):
        work = _work_of(own, batch) if is_local else _command_of(own)
        found = named.pop(spec["name"], None) if "name" in spec else None
        if found is None and others.get(work):
            found = others[work].popleft()

        if found is None:
            new.append(spec)
        elif found.work != work:
            other = "another command, cwd, env or input"
            message = f"{batch.id} has a task named {found.name!r}, with {other}"
            raise ConflictError(message, "Rename the changed task, or start a new batch.")
        elif not found.has_succeeded:
            again[found.position] = found.name
            if found.manner is not None and found.manner != _manner_of(own):
                edited.append(found.name)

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

    for task, spec in zip(all_tasks(service, batch), stored, strict=False):
        work = _work_of(spec, batch) if spec else task.command or tuple(task.argv or ())
        manner = _manner_of(spec) if spec and not task.success else None
        yield _Earlier(task.index or 0, task.id.partition("/")[2], task.success, work, manner)


def _command_of(spec: wire.Spec) -> object:
    return spec.get("command") or tuple(spec["argv"])


def _setting_of(spec: Mapping[str, object]) -> dict[str, object]:
    return {name: spec[name] for name in _SETTING if spec.get(name)}


def _work_of(spec: wire.Spec, batch: BatchStatus) -> object:
    setting = _setting_of({**spec, "env": sorted(spec.get("env", ()))})
    if setting.get("cwd") == batch.cwd:
        del setting["cwd"]
    return (_command_of(spec), json.dumps(setting)) if setting else _command_of(spec)


def _manner_of(spec: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in spec.items() if name not in _INCIDENTAL}


def _require_told_apart(specs: list[wire.Spec]) -> None:
    """Another target shows only its tasks' names and commands."""
    settings: dict[object, object] = {}
    for spec in (spec for spec in specs if "name" not in spec):
        setting = _setting_of(spec)
        if settings.setdefault(_command_of(spec), setting) != setting:
            message = "on another target, tasks that share a command are told apart by name alone"
            raise ConflictError(message, "Give each a name, and start a new batch.")
    if any(_setting_of(spec) or _manner_of(spec) for spec in specs):
        common.note("on another target, a change to a task's other fields is not noticed")
