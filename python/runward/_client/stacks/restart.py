"""Restarting one service of a stack, from its file as that is now."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from runward._base.errors import ConflictError
from runward._base.ops import Op, deadline_after, ready, time_until
from runward._client.hints import with_warnings
from runward._client.routing import Client, Ref
from runward._client.stacks import readiness, up
from runward._client.stacks.definition import StackFile
from runward._client.stacks.down import look_up
from runward._client.stacks.manifest import Member
from runward._client.waiting import wait_for_run
from runward._model.fields import DEFAULT_RESTART_GRACE_S
from runward._model.results import State, Status

if TYPE_CHECKING:
    from runward._model import wire

#: A run that has not started neither prints nor counts as quiet.
_UNTIL_STARTED: wire.Polling = {"until_output": "(?s).", "until_quiet_s": 0.001}


def restart_service(client: Client, name: str, member: Member, grace_s: float) -> Op[Status | Ref]:
    """Returns its new run, or else its unchanged one, whose next attempt the caller is to begin."""
    project = member.project()
    client = client.within(project.workspace)
    yield from client.admit_together(client.target("local"), [], [])
    if member.is_named_by_agent and not client.imposed.get("sandbox"):
        raise ConflictError(
            f"{name} came from {member.file}, which a sandboxed caller chose",
            "A restart would run that file with no sandbox. To do so, pass it to `up --file`.",
        )
    file = yield from up.load(client, project)
    if name not in file.services:
        raise ConflictError(f"{name} has left {file.path}", "Bring the stack up, which stops it.")

    # A short grace must not leave the service stopped, and with no successor.
    deadline = deadline_after(max(grace_s, DEFAULT_RESTART_GRACE_S))
    yield from _require_dependencies(client, file, name, deadline_after(grace_s))
    stack = yield from _Restart(client, project, file, [name], deadline).carry_out()
    if name not in stack.started:
        return stack.runs[name]

    waiting: wire.Polling = {**_UNTIL_STARTED, "wait_s": grace_s}
    woken = yield from wait_for_run(client, stack.runs[name], waiting)
    said = [f"{each} has a new run, because {why}." for each, why in stack.replaced.items()]
    return with_warnings(woken.status, [*said, *stack.warnings])


def _require_dependencies(
    client: Client, file: StackFile, name: str, deadline: float | None
) -> Op[None]:
    for other in file.select(file.services[name].depends_on):
        problem = "has not been started"
        if run := (yield from look_up(client, other)):
            one = readiness.Awaited(client, file, other, Ref.of(run))
            [standing] = yield from readiness.await_each([one], time_until(deadline))
            if standing.is_up:
                continue
            problem = standing.describe()
        hint = f"Nothing was restarted. Bring the stack up, as with `runward up {name}`."
        raise ConflictError(f"{name} depends on {other}, which {problem}", hint)


class _Restart(up.Submission):
    """Gives a new run only to the one service, and to those that were still waiting for it."""

    def _choose(self, present: Mapping[str, up.Present]) -> Op[dict[str, str]]:
        [name] = self._named
        found = present.get(name)
        if found is None or found.status.state in (State.FINISHED, State.STOPPING):
            return ready(self._with_followers({name: ""}, present))
        if found.is_same_request:
            return ready({})
        reason = self._change_in(name, found) or "its sandbox, defaults or ports differ"
        return ready(self._with_followers({name: reason}, present))

    def _about_outdated(self, present: Mapping[str, up.Present], started: list[str]) -> list[str]:
        """The others were only looked at as its dependencies, and nobody asked about them."""
        return []

    def _leaders(self, name: str, status: Status) -> Iterable[str]:
        return self._file.services[name].depends_on if up.awaits_first_start(status) else ()
