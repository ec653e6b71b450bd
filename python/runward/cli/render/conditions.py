"""What `runward doctor` says of where it runs, and of what the state directory holds."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypedDict

from runward.cli.render import wording

_MAX_NAMED = 10
_RECENT_S = 7 * 86_400


class Finding(NamedTuple):
    check: str
    level: Literal["ok", "warning", "problem"]
    detail: str


class _Trouble(TypedDict):
    at_us: int
    role: str
    pid: int
    message: str


class _Unsupervised(TypedDict):
    at_us: int
    host: str
    reason: str


class Diagnosis(TypedDict):
    """The core's, which `client/diagnosis.rs` explains."""

    machine: str
    is_local_filesystem: bool
    other_machines: dict[str, int]
    whole_tree: bool
    has_pidfds: bool
    landlock: int
    sandbox_obstacle: str | None
    knows_unix_listeners: bool
    hang_ups: str | None
    denied_socket_calls: list[str]
    in_other_containers: list[str]
    from_deleted_installations: list[str]
    zombies: int
    damage: list[str]
    troubles: list[_Trouble]
    unsupervised: _Unsupervised | None


def judge(diagnosis: Diagnosis) -> Iterator[Finding]:
    host = (_machines, _containers, _kernel, _landlock, _sandbox, _installation)
    for part in (*host, _damage, _troubles, _shell):
        yield from part(diagnosis)


def _some(ids: Sequence[str]) -> str:
    more = f" and {len(ids) - _MAX_NAMED:,} more" if len(ids) > _MAX_NAMED else ""
    return ", ".join(ids[:_MAX_NAMED]) + more


def _machines(diagnosis: Diagnosis) -> Iterator[Finding]:
    name = os.environ.get("RUNWARD_MACHINE")
    this = diagnosis["machine"] + (f" ({name})" if name else "")
    is_local = diagnosis["is_local_filesystem"]
    if is_local:
        detail = f"{this}; the state is on a local filesystem, so locks tell what is alive"
    else:
        detail = f"{this}; the state is on a filesystem that other machines may share"
        if not name:
            detail += ". If this host name will not last, as in a container, set RUNWARD_MACHINE"
    yield Finding("machine", "ok", detail)

    for machine, count in diagnosis["other_machines"].items():
        detail = f"machine {machine} has unfinished work here ({count:,})"
        if not is_local:
            detail += f". If it is gone for good, run `runward forget {machine}`"
        yield Finding("machine", "warning", detail)


def _containers(diagnosis: Diagnosis) -> Iterator[Finding]:
    if os.getpid() == 1:
        detail = "this is pid 1: runward reaps its own keepers, and all work ends with this process"
        yield Finding("container", "warning", detail)
    if zombies := diagnosis["zombies"]:
        detail = (
            f"pid 1 has not reaped {wording.counted(zombies, 'ended runward-runner')}: "
            "give the container an init, as `docker run --init` does"
        )
        yield Finding("container", "warning", detail)
    if ids := diagnosis["in_other_containers"]:
        detail = (
            f"another container runs {_some(ids)}: reading and stopping work from here, "
            "but listing processes and waiting for a port do not"
        )
        yield Finding("container", "warning", detail)


def _kernel(diagnosis: Diagnosis) -> Iterator[Finding]:
    if diagnosis["whole_tree"] and not diagnosis["has_pidfds"]:
        detail = (
            "there are no pidfds: a stop still ends the whole tree, but a process outside the "
            "program's group is signalled only once its parent has gone"
        )
        yield Finding("kernel", "warning", detail)
    hang_ups = {"stuck": "stays hung up", "silent": "never reports a hang-up"}
    if fault := hang_ups.get(diagnosis["hang_ups"] or ""):
        yield Finding("kernel", "warning", f"a FIFO {fault} here, so waits use a timer")


def _landlock(diagnosis: Diagnosis) -> Iterator[Finding]:
    version = diagnosis["landlock"]
    if version == 0:
        detail = "this kernel has no Landlock, or it is turned off, so `sandbox` is unsupported"
        yield Finding("landlock", "warning", detail)
    elif obstacle := diagnosis["sandbox_obstacle"]:
        yield Finding("landlock", "warning", f"`sandbox` is unsupported: {obstacle}")
    elif not diagnosis["knows_unix_listeners"]:
        detail = (
            f"version {version}, but a sandbox cannot connect to its own Unix sockets: "
            "load the kernel's module unix_diag"
        )
        yield Finding("landlock", "warning", detail)
    else:
        detail = f"version {version}: a sandbox confines files, signals, sockets and hosts"
        yield Finding("landlock", "ok", detail)


def _sandbox(diagnosis: Diagnosis) -> Iterator[Finding]:
    if denied := diagnosis["denied_socket_calls"]:
        detail = f"a sandbox denies {', '.join(denied)}"
        if {"socketpair", "sendmsg"}.isdisjoint(denied):
            yield Finding(
                "sandbox", "warning", f"{detail}: local work runs, but SSH and Ray may not"
            )
        else:
            yield Finding("sandbox", "problem", f"{detail}: nothing can be started inside it")


def _installation(diagnosis: Diagnosis) -> Iterator[Finding]:
    if ids := diagnosis["from_deleted_installations"]:
        detail = (
            f"the installation that started {_some(ids)} has been deleted or replaced: "
            "that work goes on, but restart its host when you can"
        )
        yield Finding("version", "warning", detail)


def _damage(diagnosis: Diagnosis) -> Iterator[Finding]:
    damage = diagnosis["damage"]
    for sentence in damage[:_MAX_NAMED]:
        yield Finding("damage", "problem", sentence)
    if damage:
        detail = (
            f"{wording.counted(len(damage), 'item')} cannot be read, and the rest work. "
            "Use `chown -R` on what another user made, and delete what is damaged"
        )
        yield Finding("damage", "problem", detail)


def _shell(diagnosis: Diagnosis) -> Iterator[Finding]:
    last = diagnosis["unsupervised"]
    if last and (age_s := time.time() - last["at_us"] / 1e6) < _RECENT_S:
        detail = (
            f"a command of {last['host']} ran under plain bash {wording.duration(age_s)} ago, "
            f"and was not supervised: {last['reason']}"
        )
        yield Finding("shell", "warning", detail)


def _troubles(diagnosis: Diagnosis) -> Iterator[Finding]:
    for trouble in diagnosis["troubles"][-_MAX_NAMED:]:
        age_s = time.time() - trouble["at_us"] / 1e6
        if age_s < _RECENT_S:
            who = f"{trouble['role']} {trouble['pid']}, {wording.duration(age_s)} ago"
            yield Finding("troubles", "warning", f"{who}: {trouble['message']}")
