"""A sandbox's paths, made real on the machine where the run will start."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, BinaryIO

from runward import _native
from runward._base.errors import InvalidArgumentError
from runward._model.fields import CACHES

if TYPE_CHECKING:
    from runward._model import wire

#: Each field that means nothing without one of some others.
_NEEDS = {
    **dict.fromkeys(("writable", "readable", "hidden", "pass_env", "allow_hosts"), ("sandbox",)),
    "allow_ports": ("no_network", "sandbox"),
}
FIELDS = frozenset({"sandbox", *_NEEDS})
#: These decide which files and variables a sandbox can see.
LAYOUT_FIELDS = (
    *("cwd", "scratch", "project", "writable", "readable", "hidden"),
    *("clear_env", "pass_env", "env_default_names"),
)


def _check_needs(spec: Mapping[str, object]) -> None:
    """An explicit false is let through: that is how one task opts out of its batch's sandbox."""
    for name, others in _NEEDS.items():
        if spec.get(name) and spec.keys().isdisjoint(others):
            needed = " or ".join(others)
            hint = f"Set {needed} too: without it, nothing is restricted."
            raise InvalidArgumentError(f"{name} needs {needed}", hint)


def resolve_paths(spec: wire.Spec, cwd: str, project: str | None = None) -> wire.Spec:
    """With `writable` and `readable` as real paths, and `hidden` as absolute ones.

    `cwd` must be real. That is done once. From then on a link in them is refused, so what was
    judged is granted.
    """
    if spec.get("exact_paths"):
        return spec
    resolved: wire.Spec = {**spec, "cwd": cwd, "exact_paths": True}
    if "hidden" in spec:
        # The core follows these links itself, and refuses one that the run could replace.
        resolved["hidden"] = [_absolute(path, cwd) for path in spec["hidden"]]
    given = {
        name: [_absolute(path, cwd) for path in paths if path != CACHES]
        for name, paths in (("writable", spec.get("writable")), ("readable", spec.get("readable")))
        if paths is not None
    }
    real = {name: [os.path.realpath(path) for path in paths] for name, paths in given.items()}
    changeable = [cwd, spec.get("project", project or cwd), *real.get("writable", ())]
    for name, paths in given.items():
        for path, target in zip(paths, real[name], strict=True):
            if link := planted_link(path, target, changeable):
                raise InvalidArgumentError(
                    f"{name} goes through {link}, a link that the run itself could change",
                    f"If {target} is what you mean, name that.",
                )

    if "writable" in spec:
        resolved["writable"] = real["writable"] + [CACHES] * (CACHES in spec["writable"])
    if "readable" in spec:
        resolved["readable"] = real["readable"]
    return resolved


def lay_out(spec: wire.Spec, home: str) -> _native.Sandbox | None:
    """The sandbox of a resolved spec, if it has one. It raises if there can be no such sandbox."""
    _check_needs(spec)
    if not spec.get("sandbox"):
        return None
    return _native.Sandbox(home, json.dumps({name: spec.get(name) for name in LAYOUT_FIELDS}))


def inherited_by(sandbox: _native.Sandbox | None) -> dict[str, str]:
    """This process's variables that a run would inherit. A `${NAME}` may see no others."""
    if sandbox is None:
        return dict(os.environ)
    return {name: value for name, value in os.environ.items() if sandbox.passes(name)}


def open_readable(path: str, sandbox: _native.Sandbox | None) -> BinaryIO:
    """Opens a file on a run's behalf, unless its sandbox would keep it from that."""
    if sandbox is not None:
        return open(path, "rb", opener=lambda name, _: sandbox.open_readable(name))
    # A FIFO with no writer would otherwise hold the call for ever.
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


def _absolute(path: str, cwd: str) -> str:
    return os.path.join(cwd, os.path.expanduser(path))


def is_within(path: str, directory: str) -> bool:
    return os.path.commonpath([path, directory]) == directory


def planted_link(path: str, target: str, writable: list[str]) -> str | None:
    """A link on the way that leads out of `writable`. A run could have pointed it anywhere."""
    while path != (parent := os.path.dirname(path)):
        if os.path.islink(path):
            place = os.path.realpath(parent)
            holders = [each for each in writable if is_within(place, each)]
            if holders and not any(is_within(target, each) for each in holders):
                return path
        path = parent
    return None
