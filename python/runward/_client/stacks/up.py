"""Making what runs agree with the stack file. The runners see to the order of starting."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from runward._base.errors import ConflictError, Error
from runward._base.ops import Op, blocking
from runward._client.project import Project, find_project
from runward._client.routing import Client, Ref
from runward._client.stacks import changes
from runward._client.stacks.definition import StackFile
from runward._client.stacks.down import look_up, still_running, stop_in_order, unfinished
from runward._client.stacks.manifest import Manifest, Member
from runward._client.stacks.procfile import Procfile
from runward._client.stacks.variables import Variables
from runward._client.waiting import run_status
from runward._model import operations, requests
from runward._model.fields import STACK
from runward._model.results import State, Status, from_wire

if TYPE_CHECKING:
    from runward._model import wire

#: A handle of one of a service's last so many runs still restarts the service.
_REMEMBERED_RUNS = 20


class Submitted(NamedTuple):
    """A stack whose every service has a run."""

    #: Scoped to the project's workspace.
    client: Client
    project: Project
    file: StackFile
    #: Each comes after those that it depends on.
    runs: dict[str, Ref]
    #: The services that this call gave a new run.
    started: list[str]
    #: Those whose run it stopped: they had changed, or had left the file.
    stopped: list[str]
    #: Why each service that was up, or had done its work, was given a new run.
    replaced: dict[str, str]
    warnings: list[str]


class Present(NamedTuple):
    """The latest run of a service's name."""

    status: Status
    is_same_request: bool


def load(client: Client, project: Project) -> Op[StackFile]:
    """`client` is scoped to the project's workspace."""
    members = Manifest(client).read_up().values()
    port = next((each.inherited_port for each in members if each.file == project.stack_file), None)
    filled = client.run_defaults, client.within_bounds
    return blocking(lambda: StackFile(project, client.home, *filled, port))


def reserve_ports(client: Client, file: StackFile) -> Op[dict[str, int]]:
    """Those of the whole file, so that a service's request is the same whichever are named."""
    asked = {name: each.fields.get("port") for name, each in file.services.items()}
    request: wire.ReservePorts = {"names": [name for name in asked if asked[name] == "auto"]}
    request["preferred"] = file.preferred_ports
    reply = yield from client.dispatch(client.target("local"), operations.RESERVE_PORTS, request)
    fixed = {name: port for name, port in asked.items() if isinstance(port, int)}
    return fixed | dict(zip(request["names"], reply["ports"], strict=True))


def submit(
    client: Client, project: Project, names: object = None, deadline: float | None = None
) -> Op[Submitted]:
    """Once this has returned, the start goes on without the caller."""
    named: list[str] = [] if names is None else STACK["services"].check(names)
    client = client.within(project.workspace)
    # A caller who may change nothing is refused before any file is read.
    yield from client.admit_together(client.target("local"), [], [])
    file = yield from load(client, project)
    return (yield from Submission(client, project, file, file.named(named), deadline).carry_out())


def withdraw(stack: Submitted) -> Op[None]:
    """Stops the runs that this `up` started."""
    runs = {}
    for name in stack.started:
        if run := (yield from still_running(stack.client, stack.runs[name].id)):
            runs[name] = run
    members = {name: Member(each.depends_on) for name, each in stack.file.services.items()}
    yield from stop_in_order(stack.client, runs, members, None)


class Submission:
    """One `up`. A restart makes other choices, and takes the same steps."""

    def __init__(
        self,
        client: Client,
        project: Project,
        file: StackFile,
        named: list[str],
        deadline: float | None,
    ) -> None:
        self._client, self._project, self._file = client, project, file
        self._named, self._deadline = named, deadline
        self._target = client.target("local")
        usual = [name for name, service in file.services.items() if service.autostart]
        self._wanted = file.select(named or usual)
        self._ids = {name: requests.new_id("r") for name in file.services}
        self._manifest = Manifest(client)
        self._differences: dict[str, changes.Difference] = {}
        self._is_named_by_agent = bool(client.imposed.get("sandbox")) and (
            file.path != find_project(project.root).stack_file
        )

    def carry_out(self) -> Op[Submitted]:
        lock = yield from self._manifest.lock(self._deadline)
        try:
            return (yield from self._reconcile())
        finally:
            os.close(lock)

    def _reconcile(self) -> Op[Submitted]:
        self._members = self._manifest.read()
        yield from self._take_in_running_extras()
        asked = set(self._wanted)
        yield from self._take_in_waiting_dependants()

        self._ports = yield from reserve_ports(self._client, self._file)
        yield from blocking(self._make_requests)
        present = yield from self._look()
        reasons = yield from self._choose(present)
        to_start = [name for name in self._wanted if name in reasons]

        for name in to_start:
            self._requests[name].require_whole()

        removed = self._removed()
        still_up = [name for name in removed if not self._members[name].is_down]
        to_stop = yield from unfinished(self._client, [*to_start, *still_up])
        yield from self._client.admit_together(
            self._target, [self._ids[name] for name in to_start], [r.id for r in to_stop.values()]
        )
        yield from self._require_free_ports(to_start, to_stop.values())
        yield from self._stop(to_stop)

        self._ids |= {name: present[name].status.id for name in present if name not in to_start}
        self._record(to_start, removed, present)
        yield from self._start(to_start)

        awaited = [name for name in self._wanted if name in asked or name in to_start]
        return Submitted(
            self._client,
            self._project,
            self._file,
            runs={name: Ref(self._ids[name], self._target.name) for name in awaited},
            started=to_start,
            stopped=list(to_stop),
            replaced={name: reasons[name] for name in to_start if reasons[name]},
            warnings=[
                *self._file.warnings,
                *self._about_ports(to_start),
                *self._about_lost_sandboxes(to_start),
                *self._about_outdated(present, to_start),
            ],
        )

    def _take_in_running_extras(self) -> Op[None]:
        """A service without `autostart` that is running is kept up to date like the rest."""
        if not self._named:
            others = (self._file.services.keys() & self._members.keys()) - set(self._wanted)
            others = {name for name in others if not self._members[name].is_down}
            running = yield from unfinished(self._client, others)
            self._wanted = self._file.select([*self._wanted, *running])

    def _take_in_waiting_dependants(self) -> Op[None]:
        """They wait for a run by its id, so they would be skipped if that were replaced."""
        for name, definition in self._file.services.items():
            if name not in self._wanted and set(definition.depends_on) & set(self._wanted):
                run = yield from look_up(self._client, name)
                if run is not None and awaits_first_start(run):
                    self._wanted = self._file.select([*self._wanted, name])

    def _make_requests(self) -> None:
        self._variables = Variables(self._file, self._ports)
        self._requests = {name: self._variables.request(name) for name in self._wanted}

    def _removed(self) -> list[str]:
        """The services that have left the file. Those of a file that was named belong to that."""
        return [
            name
            for name, member in self._members.items()
            if not self._named
            and name not in self._file.services
            and (member.file == self._file.path or not member.is_named_file)
        ]

    def _require_free_ports(self, to_start: list[str], to_stop: Collection[Status]) -> Op[None]:
        """A start would find that out only after the stops."""
        asked = (self._file.services[name].fields.get("port") for name in to_start)
        fixed = {port for port in asked if isinstance(port, int)}
        if not (fixed and to_stop):
            return

        for run in to_stop:
            seen = yield from run_status(self._client, Ref.of(run), details=True)
            fixed -= {seen.port, *(seen.ports or ())}
        request: wire.ReservePorts = {"names": [], "must_be_free": sorted(fixed)}
        yield from self._client.dispatch(self._target, operations.RESERVE_PORTS, request)

    def _look(self) -> Op[dict[str, Present]]:
        """A rehearsal takes a start's own way, so it meets the same defaults and refusals."""
        earlier = (each.port_variables for each in self._members.values())
        port_variables = set(self._variables.of_ports).union(*earlier)

        present = {}
        for name, request in self._requests.items():
            start: wire.Start = {"id": self._ids[name], "spec": {**request.spec}, "rehearse": True}
            reply = cast("wire.RehearsalReply", (yield from self._dispatch_start(name, start)))
            if reply["status"] is None:
                continue

            status = from_wire(Status, reply["status"], target=self._target.name)
            present[name] = Present(status, reply["is_same_request"])
            member = self._members.get(name)
            if not reply["is_same_request"] and member and member.run_ids[-1:] == [status.id]:
                difference = changes.compare(
                    self._file,
                    name,
                    request,
                    member,
                    port_variables,
                    is_from_server=self._client.is_server,
                )
                self._differences[name] = difference
        return present

    def _choose(self, present: Mapping[str, Present]) -> Op[dict[str, str]]:
        """The services that need a new run. Each has a reason, unless it was not up."""
        reasons = {}
        for name in self._wanted:
            reason = yield from self._why_anew(name, present.get(name))
            if reason is not None:
                reasons[name] = reason
        return self._with_followers(reasons, present)

    def _with_followers(
        self, reasons: dict[str, str], present: Mapping[str, Present]
    ) -> dict[str, str]:
        while more := {
            name: f"{leaders[0]} is started anew"
            for name in present.keys() - reasons.keys()
            if (
                leaders := [it for it in self._leaders(name, present[name].status) if it in reasons]
            )
        }:
            reasons = reasons | more
        return reasons

    def _why_anew(self, name: str, present: Present | None) -> Op[str | None]:
        """None if its run can stay."""
        if present is None:
            return ""

        status, member = present.status, self._members.get(name)
        if status.state is State.FINISHED or status.awaits_change:
            is_done = self._file.services[name].once and has_succeeded(status)
            if not is_done or member is None or member.is_down:
                return ""
            return "it was named" if name in self._named else self._change_in(name, present)
        if status.state is State.STOPPING:
            return "it was stopping"
        if awaits_first_start(status) and member is not None and member.last_id is not None:
            is_cut_short = (yield from look_up(self._client, member.last_id)) is None
            return "an earlier up was cut short" if is_cut_short else self._change_in(name, present)
        return self._change_in(name, present)

    def _change_in(self, name: str, present: Present) -> str | None:
        if present.is_same_request:
            return None
        if (difference := self._differences.get(name)) is None:
            return "it was started by another request"
        return difference.describe() if difference.decisive else None

    def _leaders(self, name: str, status: Status) -> Iterable[str]:
        """The services with which a run that could stay has to be made anew."""
        services = self._file.services
        if status.state is not State.FINISHED:
            # It waits for their old runs by id.
            return services[name].depends_on if awaits_first_start(status) else ()
        if self._file.is_procfile:
            return ()
        dependants = [each for each in services if name in services[each].depends_on]
        return [*services[name].depends_on, *dependants]

    def _about_ports(self, started: list[str]) -> list[str]:
        source = self._file.source
        return [
            f"{name} has port {self._ports[name]}, because its usual port {usual} is taken."
            for name, usual in self._file.preferred_ports.items()
            if name in started and self._ports[name] != usual
            if isinstance(source, Procfile) and source.uses_its_port(name)
        ]

    def _about_lost_sandboxes(self, started: list[str]) -> list[str]:
        confined = {name for name, it in self._members.items() if it.is_confined and not it.is_down}
        names = [it for it in started if it in confined and not self._requests[it].is_confined]
        if not names:
            return []
        return [f"The new run of {changes.listed(names)} has no sandbox. The one before had one."]

    def _about_outdated(self, present: Mapping[str, Present], started: list[str]) -> list[str]:
        """Warnings about services that were left running, though a new run would differ."""
        left = {
            name: difference
            for name, difference in self._differences.items()
            if name not in started and present[name].status.state is not State.FINISHED
        }
        warnings = []
        if names := [name for name in left if left[name].has_other_sandbox]:
            warnings.append(
                f"Only the sandbox differs for {changes.listed(names)}, so nothing was replaced"
                " for that. A restart applies this caller's sandbox settings."
            )
        if names := [name for name in left if left[name].unknown_ports]:
            ports = sorted({port for name in names for port in left[name].unknown_ports})
            warnings.append(
                f"{changes.listed(names)} started without {changes.listed(ports)}."
                " Restart any that needs it."
            )
        return warnings

    def _stop(self, runs: Mapping[str, Status]) -> Op[None]:
        ended = yield from stop_in_order(self._client, runs, self._members, self._deadline)
        if slow := [name for name, run in ended.items() if run.state is not State.FINISHED]:
            message = f"the earlier run of {', '.join(slow)} has not ended yet"
            raise ConflictError(message, "Nothing was started. Bring the stack up again.")

    def _record(
        self, to_start: list[str], removed: list[str], present: Mapping[str, Present]
    ) -> None:
        """Before the starts, so that `down` finds whatever a crash leaves."""
        members = {name: member for name, member in self._members.items() if name not in removed}
        for name, definition in self._file.services.items():
            member = members.get(name, Member([]))._replace(depends_on=definition.depends_on)
            if name in to_start:
                members[name] = self._as_started(name, member, self._ids[to_start[-1]])
            elif name in self._members and self._is_named_by_agent:
                # The owner's restart of a service must go on reading the file that it came from.
                continue
            elif name in present and present[name].is_same_request:
                is_down = member.is_down and present[name].status.state is State.FINISHED
                members[name] = self._as_started(name, member, member.last_id)._replace(
                    is_down=is_down
                )
            elif name in present:
                members[name] = member._replace(**self._origin())
            elif name in members:
                members[name] = member
        if members != self._members:
            self._manifest.write(members)

    def _origin(self) -> dict[str, Any]:
        owners_files = {each.file for each in self._members.values() if not each.is_named_by_agent}
        return {
            "root": self._project.root,
            "file": self._file.path,
            "is_named_file": self._project.is_named_file,
            "is_named_by_agent": self._is_named_by_agent and self._file.path not in owners_files,
            "inherited_port": self._file.inherited_port,
        }

    def _as_started(self, name: str, member: Member, last_id: str | None) -> Member:
        definition, request, run_id = (
            self._file.services[name],
            self._requests[name],
            self._ids[name],
        )
        port = str(self._ports.get(name))
        # The user's own value of such a variable stands, and is no business of the manifest's.
        given = [each for each in definition.port_variables if request.variables.get(each) == port]
        return member._replace(
            **self._origin(),
            last_id=last_id,
            group=definition.group,
            run_ids=list(dict.fromkeys([*member.run_ids, run_id]))[-_REMEMBERED_RUNS:],
            digests=changes.digests_of(request, run_id),
            is_confined=request.is_confined,
            is_from_server=self._client.is_server,
            port_variables=dict.fromkeys(given, port),
            is_down=False,
        )

    def _start(self, names: list[str]) -> Op[None]:
        """All of them or none: each waits until the last has been accepted."""
        sent = []
        try:
            for name in names:
                spec = self._after_dependencies(name)
                spec["after_stored"] = self._ids[names[-1]]
                sent.append(self._ids[name])
                reply = yield from self._dispatch_start(name, {"id": sent[-1], "spec": spec})

                status = from_wire(Status, reply["status"], target=self._target.name)
                if (status.id, status.port) != (sent[-1], self._ports.get(name)):
                    message = f"service {name!r}: its name or its port was taken meanwhile"
                    raise ConflictError(message, "Bring the stack up again.")
        except GeneratorExit:
            raise
        except BaseException:
            yield from self._take_back(sent)
            raise

    def _take_back(self, run_ids: list[str]) -> Op[None]:
        for run_id in reversed(run_ids):
            # Past the policy on stops: these are this call's own, and it has failed.
            stop: wire.Stop = {"id": run_id, "grace_s": 5}
            with contextlib.suppress(Error):
                yield from self._target.call(operations.STOP, self._client.scope, stop)

    def _after_dependencies(self, name: str) -> wire.Spec:
        services = self._file.services
        ready = [self._ids[each] for each in services[name].depends_on if not services[each].once]
        done = [self._ids[each] for each in services[name].depends_on if services[each].once]
        return {**self._requests[name].spec, "after_ready": ready, "after_success": done}

    def _dispatch_start(self, name: str, request: wire.Start) -> Op[wire.StatusReply]:
        try:
            return (yield from self._client.dispatch(self._target, operations.START, request))
        except Error as error:
            error.message = f"service {name!r}: {error.message}"
            raise


def has_succeeded(status: Status) -> bool:
    """A watched run does not finish when its program does."""
    return status.success or (status.awaits_change is True and status.error is None)


def awaits_first_start(status: Status) -> bool:
    return status.state is State.QUEUED and status.attempt == 1 and status.restart_at is None
