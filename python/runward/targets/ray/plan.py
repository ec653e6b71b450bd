"""A batch's tasks: checking how they depend on each other, storing them, and reading them back."""

from __future__ import annotations

import graphlib
import json
import mmap
from array import array
from collections.abc import Iterable, Mapping

from runward._errors import InvalidArgumentError
from runward._ops import Json
from runward.targets.ray import store

_SHOWN_COMMAND_CHARS = 200


def _dependencies(total: int, linked: Mapping[int, Json]) -> dict[int, set[int]]:
    """What each task waits for. `linked` has every task with a name or with `depends_on`."""
    names: dict[str, int] = {}

    def find(name: str) -> int | None:
        if name in names:
            return names[name]
        index = int(name) if name.isdecimal() else total
        is_unnamed = index < total and str(index) == name and "name" not in linked.get(index, ())
        return index if is_unnamed else None

    for index, task in linked.items():
        if "name" in task:
            if (other := find(task["name"])) is not None:
                first, second = sorted((other, index))
                raise InvalidArgumentError(
                    f'tasks {first} and {second} are both named "{task["name"]}"',
                    "Give each task its own name; an unnamed task is called by its index.",
                )
            names[task["name"]] = index
    needs: dict[int, set[int]] = {}
    for index, task in linked.items():
        for name in task.get("depends_on", ()):
            if (needed := find(name)) is None:
                raise InvalidArgumentError(
                    f'task "{task.get("name", index)}" depends on "{name}", '
                    "which is not in the batch",
                    "`depends_on` takes task names; an unnamed task is called by its index.",
                )
            needs.setdefault(index, set()).add(needed)
    return needs


def check(tasks: list[Json]) -> None:
    linked = {at: task for at, task in enumerate(tasks) if "name" in task or "depends_on" in task}
    try:
        graphlib.TopologicalSorter(_dependencies(len(tasks), linked)).prepare()
    except graphlib.CycleError as cycle:
        index = cycle.args[1][0]
        raise InvalidArgumentError(
            f'task "{tasks[index].get("name", index)}" is on a cycle of dependencies',
            "Remove one `depends_on` of the cycle.",
        ) from None


def save(directory: store.BatchDirectory, header: Json, tasks: list[Json]) -> None:
    """`header` has `place`, `concurrency`, `request` and `options`."""
    first = tasks[0] if tasks else {}
    command = first.get("command") or " ".join(first.get("argv", ()))
    shown = "".join(char if char.isprintable() else "?" for char in command[:_SHOWN_COMMAND_CHARS])
    shown += "..." * (len(command) > _SHOWN_COMMAND_CHARS)
    header = {**header, "created_us": store.now_us(), "total": len(tasks), "command": shown}
    store.publish(directory.plan, "\n".join([*map(store.encode, [header, *tasks]), ""]).encode())


class Plan:
    """A stored plan. The tasks themselves stay on disk."""

    def __init__(self, directory: store.BatchDirectory) -> None:
        linked = {}
        with open(directory.plan, "rb") as file:
            self.header: Json = json.loads(file.readline())
            self._offsets = array("Q", [file.tell()])
            for index, line in enumerate(file):
                self._offsets.append(self._offsets[-1] + len(line))
                if b'"name"' in line or b'"depends_on"' in line:
                    task = json.loads(line)
                    linked[index] = {key: task[key] for key in task.keys() & {"name", "depends_on"}}
            self._content = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        self.total: int = self.header["total"]
        self.options: Json = self.header["options"]
        self.dependencies = _dependencies(self.total, linked)

    def lines(self, tasks: Iterable[int]) -> bytes:
        offsets = self._offsets
        return b"".join([self._content[offsets[task] : offsets[task + 1]] for task in tasks])

    def name(self, task: int) -> str:
        return str(json.loads(self.lines([task])).get("name", task))
