"""What a name means on the command line: work in the project's workspace, or in `default`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence

import click

from runward._base.errors import (
    ConflictError,
    DeniedError,
    InvalidArgumentError,
    NotFoundError,
    StorageError,
    TargetUnreachableError,
)
from runward._base.ops import Op
from runward._client.namesakes import is_name
from runward._client.routing import Client, Ref, Wrapper
from runward._client.waiting import status_of, wait_until_gone
from runward._model.results import BatchStatus, State, Status


def project_workspace() -> str | None:
    """That of the current directory, unless the directory has been deleted."""
    from runward._client.project import find_project

    try:
        return find_project().workspace
    except InvalidArgumentError:
        return None


def workspace_of(text: str) -> str:
    """The workspace that `--workspace` means. No name has a slash or begins with `.` or `~`."""
    if "/" not in text and not text.startswith((".", "~")):
        return text

    from runward._client.project import find_project

    if not os.path.isdir(os.path.expanduser(text)):
        raise click.BadParameter(
            f"{text!r:.200} is not a directory."
            " Give a project's directory, or a name from `runward ps --all-workspaces`."
        )
    return find_project(text).workspace


def in_reach(client: Client) -> list[str]:
    """The workspaces that a command covers: the one that it named, or else both of these."""
    own = client.scope["workspace"]
    project = None if client.scope["strict"] else project_workspace()
    return [own, project] if project else [own]


def with_replicas(client: Client, references: Sequence[str], target: str | None) -> tuple[str, ...]:
    """The same references, with its replicas in place of the name of a service that has some."""
    if target not in (None, "local") or not any(map(is_name, references)):
        return tuple(references)

    from runward._client.stacks.manifest import replicas_of

    def expanded(reference: str) -> list[str]:
        for workspace in in_reach(client):
            # A damaged manifest must not stand in the way of a stop.
            with contextlib.suppress(StorageError):
                if replicas := replicas_of(client.within(workspace), reference):
                    return replicas
        return [reference]

    return tuple(each for reference in references for each in expanded(reference))


class ProjectNames(Wrapper):
    """Gives a name the meaning that it has on the command line."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn

    def resolve(self, client: Client, ref: Ref) -> Op[tuple[Client, Ref]]:
        has_one_place = client.scope["strict"] and ref.target is not None
        if has_one_place or not is_name(ref.id):
            return client, ref

        found = yield from _find(client.without(self), ref, self._warn)
        if found is None:
            # Every place has been asked. Asking one of them again gives the usual error.
            return client, Ref(ref.id, ref.target or "local")
        # The name is not replaced by the id, so that a repeat with a key is the same request.
        return client.within(found.workspace), Ref(ref.id, found.target)


def _find(client: Client, ref: Ref, warn: Callable[[str], None]) -> Op[Status | BatchStatus | None]:
    """The work that a name stands for, or for BATCH/TASK its batch, if there is any.

    Live work comes first, then finished work whose leftovers still run, and then the newest.
    Two live ones are an error.
    """
    name = ref.id.partition("/")[0]
    scopes = [client.within(workspace) for workspace in in_reach(client)]
    found = []
    for scope in scopes:
        found += yield from _look_up(scope, Ref(name, ref.target or "local"))
    if ref.target is None:
        found += yield from _started_elsewhere(scopes, name, found, warn)
    if ref.target is None and not found:
        # Only now is every target asked, since that may take a connection to each.
        for scope in scopes:
            found += yield from _look_up(scope, Ref(name))

    # Two targets may lead to one state directory.
    live = list({each.id: each for each in found if each.state is not State.FINISHED}.values())
    if len(live) > 1:
        places = " and ".join(f"{each.id} in {each.workspace} on {each.target}" for each in live)
        raise ConflictError(f"{name!r} is the name of {places}", "Give the id that you mean.")
    if not live and len(found) > 1:
        live = yield from _with_running_leftovers(client, found)
    return max(live or found, key=lambda each: each.created_at, default=None)


def _with_running_leftovers(
    client: Client, finished: Sequence[Status | BatchStatus]
) -> Op[list[Status | BatchStatus]]:
    keeping = []
    for work in finished:
        if work.leftovers_run_id if isinstance(work, Status) else work.leftovers_kept:
            _, is_gone = yield from wait_until_gone(client.within(work.workspace), Ref.of(work), 0)
            if not is_gone:
                keeping.append(work)
    return keeping


def _look_up(client: Client, ref: Ref) -> Op[list[Status | BatchStatus]]:
    try:
        return [(yield from status_of(client, ref))]
    except NotFoundError:
        return []


def _started_elsewhere(
    scopes: Sequence[Client],
    name: str,
    here: Sequence[Status | BatchStatus],
    warn: Callable[[str], None],
) -> Op[list[Status | BatchStatus]]:
    """Runs of that name which this machine remembers starting on other targets."""
    found = []
    for scope in scopes:
        if (pointer := scope.registry.pointer(scope.scope, name)) is None:
            continue
        try:
            found += yield from _look_up(scope, Ref(name, pointer.target))
        except (TargetUnreachableError, DeniedError):
            # A host that has gone for good must not keep the name from all later use.
            started_s = pointer.recorded_us / 1e6
            if not any(each.created_at.timestamp() > started_s for each in here):
                raise
            warn(f"{pointer.target} cannot be asked about its earlier run named {name}")
    return found
