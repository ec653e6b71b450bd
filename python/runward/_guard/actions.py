"""From a request that changes something to what it would do, and the policy's verdict on that."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from runward._base.ops import Op, blocking
from runward._client.routing import expect
from runward._guard.always import grant_for, offer_for
from runward._guard.audit import summary_of
from runward._guard.bounds import Reach
from runward._guard.launch import (
    Launch,
    defaults_of,
    doubt_about_variables,
    imports_of,
    launches_of,
    variables_of,
)
from runward._guard.marks import Marks
from runward._guard.policy import Policy, Verdict, strictest
from runward._guard.spelling import as_argv, with_direct_program
from runward._model import operations
from runward._model.fields import SIDE_COMMANDS, TALLIES
from runward._model.keystrokes import SIGNAL_KEYS, encode_key
from runward._model.operations import Operation
from runward._model.requests import base_directory, resolve_directory
from runward._model.results import BatchStatus, Status, id_of, status_from_wire
from runward._targets.base import Target
from runward._targets.local.target import LocalTarget

if TYPE_CHECKING:
    from runward._model import wire

_ALLOWED = Verdict("allow", "the default is allow")
_UNSUCCESSFUL = [tally for tally in TALLIES if tally != "succeeded"]
#: These fields of a run say nothing more to the owner.
_OUR_OWN = (
    *("session_id", "cwd_in_session", "exact_paths"),
    *("cwd_link", "pins_cwd", "same_inherited", "env_file_inherits", "env_file_stamp"),
    *("env_default_names", "stack_env_files"),
)
_QUICK_TASKS = 16


@dataclass(frozen=True)
class Action:
    verdict: Verdict
    #: All that decides what would happen, for the owner to approve.
    exact: Mapping[str, object]
    #: What may be logged.
    summary: Mapping[str, object]
    #: How many runs and tasks it would add to the unfinished ones.
    adds: int = 0
    #: That of the existing work, which need not be the caller's.
    workspace: str | None = None
    #: What else the owner may answer than yes or no: fields of an `Approval`.
    choices: Mapping[str, object] = dataclasses.field(default_factory=dict)
    #: To be called once it is let in, and before it is carried out.
    remember: Callable[[], None] = lambda: None


def _without(fields: Mapping[str, object], *names: str) -> dict[str, object]:
    return {
        name: value for name, value in fields.items() if name not in names and value is not None
    }


def _program_of(status: wire.Status, *more: str) -> wire.Spec:
    program = {name: status.get(name) or None for name in ("argv", "command", "cwd", *more)}
    return cast("wire.Spec", _without(program))


def _spelled_out(spec: wire.Spec, launch: Launch) -> wire.Spec:
    found = {"cwd": launch.directory or spec.get("cwd"), "program": launch.program}
    return cast("wire.Spec", _without({**spec, **found}))


class Examiner:
    def __init__(self, policy: Policy, marks: Marks, variables: Sequence[str]) -> None:
        """`variables` are entries that all work inherits, over this process's own."""
        self._policy, self._bounds, self._marks = policy, policy.bounds, marks
        paths = [entry.removeprefix("PATH=") for entry in variables if entry.startswith("PATH=")]
        path = paths[-1] if paths else os.environ.get("PATH")
        self._launches_of = partial(launches_of, inherited_path=path)

    def _launch_of(self, target: Target, spec: wire.Spec) -> Launch:
        return self._launches_of([spec], {}, is_local=target.shares_files, with_arguments=True)[0]

    def examine(
        self,
        target: Target,
        operation: Operation[Any, Any],
        scope: wire.Scope,
        request: Mapping[str, object],
    ) -> Op[Action]:
        """A name in `request` becomes the id that was judged. What has no rules is denied."""
        # What is read here stays in the request, so a file cannot change between verdict and start.
        if operations.START.matches(request, operation):
            request["spec"] = self._settle_run(target, scope, request["spec"])
            return (yield from self._start(target, request, [request["spec"]]))
        if operations.START_BATCH.matches(request, operation):
            settle = partial(
                self._settle_batch, target, request["options"]["defaults"], request["tasks"]
            )
            defaults, request["tasks"] = yield from blocking(settle)
            request["options"] = {**request["options"], "defaults": defaults}
            return (yield from self._start(target, request, request["tasks"], request["options"]))
        default = Verdict(self._policy.default, f"the default is {self._policy.default}")
        if operation.follows_default and "id" not in request:
            return Action(default, request, request)

        about = cast("wire.About", request)
        status = yield from target.status(scope, about["id"])
        if operations.RETRY.matches(request, operation):
            action = yield from self._retry(target, scope, request, status)
        elif operations.ADD.matches(request, operation):
            action = yield from self._add(target, scope, request, status)
        elif operations.SEND.matches(request, operation):
            action = yield from self._send(target, scope, request, status)
        elif operations.STOP.matches(request, operation):
            action = self._stop(request, status)
        elif operations.RESTART.matches(request, operation):
            action = yield from self._restart(target, request, status)
        elif operation.follows_default:
            about["id"] = id_of(status)
            action = Action(default, request, request)
        else:
            action = Action(Verdict("deny", "it has no rules for this operation"), {}, {})
        return dataclasses.replace(action, workspace=status["workspace"])

    def _settle_run(self, target: Target, scope: wire.Scope, spec: wire.Spec) -> wire.Spec:
        """The run as it is to be judged, and then carried out."""
        spec = self._bounds.filled(spec, {}, is_local=target.shares_files)
        spec = target.resolve_run(spec, scope)
        may_be_linked = "cwd_link" in spec if target.shares_files else "cwd" in spec
        if may_be_linked and (self._bounds or not self._policy.allows_everything):
            # The verdict is on this directory, wherever a link on the way to it leads later.
            spec = {**spec, "pins_cwd": True}
        return self._respelled(target, {}, [spec])[0]

    def _settle_batch(
        self, target: Target, defaults: wire.Spec, tasks: list[wire.Spec]
    ) -> tuple[wire.Spec, list[wire.Spec]]:
        fill = partial(self._bounds.filled, is_local=target.shares_files)
        defaults = fill(defaults, {})
        # A task that is only a program inherits all of that.
        tasks = [fill(task, defaults) if len(task) > 1 else task for task in tasks]
        return self._settle_tasks(target, defaults, tasks)

    def _settle_tasks(
        self, target: Target, defaults: wire.Spec, tasks: list[wire.Spec]
    ) -> tuple[wire.Spec, list[wire.Spec]]:
        defaults, tasks = target.resolve_batch(defaults, tasks)
        return defaults, self._respelled(target, defaults, tasks)

    def _respelled(
        self, target: Target, defaults: wire.Spec, specs: list[wire.Spec]
    ) -> list[wire.Spec]:
        if self._policy.plain_commands:
            specs = list(map(as_argv, specs))
        if self._policy.allows_by_program and target.shares_files:
            base = base_directory(defaults, specs)
            specs = [with_direct_program(spec, base) for spec in specs]
        return specs

    def _judge(
        self, target: Target, specs: list[wire.Spec], defaults: wire.Spec, doubt: str | None = None
    ) -> Op[tuple[Verdict, int, list[wire.Spec]]]:
        """The verdict, the position of the spec that decided it, and the specs spelled out."""

        def judge() -> tuple[Verdict, int, list[wire.Spec]]:
            launches = self._launches_of(
                specs,
                defaults,
                is_local=target.shares_files,
                doubt=doubt,
                with_arguments=self._policy.judges_arguments,
            )
            verdict, position = self._policy.judge(launches, target.name)
            return verdict, position, list(map(_spelled_out, specs, launches))

        return judge() if len(specs) <= _QUICK_TASKS else (yield from blocking(judge))

    def _start(
        self,
        target: Target,
        request: wire.Launch,
        specs: list[wire.Spec],
        options: wire.BatchOptions | None = None,
        *,
        is_addition: bool = False,
    ) -> Op[Action]:
        defaults: wire.Spec = defaults_of(options) if options else {}
        # Neither another machine nor a keeper tells all that an added task inherits.
        is_unseen = is_addition and (not target.shares_files or "env_file" in defaults)
        doubt = self._marks.doubt_about_variables(request["id"]) if is_unseen else None
        if self._policy.allows_everything:
            # Nothing is looked up, but the log is to say where it ran.
            verdict, position, spelled = _ALLOWED, 0, specs[:1]
            if specs and target.shares_files:
                base = base_directory(defaults, specs)
                spelled = [{**specs[0], "cwd": resolve_directory(specs[0].get("cwd"), base)}]
        else:
            verdict, position, spelled = yield from self._judge(target, specs, defaults, doubt)
            if options is None:
                verdict = yield from self._with_side_commands(target, specs[0], verdict)
        decisive: wire.Spec = spelled[position] if spelled else {}
        if options is not None:
            verdict = _naming_task(verdict, decisive.get("name", position))
        preload = options.get("preload", []) if options else []
        if preload and not self._policy.allows_everything:
            on_imports = yield from self._judge_preload(target, specs, defaults, doubt, preload)
            verdict = strictest([verdict, on_imports])

        reach = None
        if self._bounds:
            # The batch's own file is read under the batch's own fields.
            own: list[wire.Spec] = [{}] if options and "env_file" in defaults else []
            measure = partial(
                Reach.of, [*specs, *own] or [{}], defaults, is_local=target.shares_files
            )
            reach = measure() if len(specs) <= _QUICK_TASKS else (yield from blocking(measure))
            verdict = strictest([verdict, self._verdict_on(reach)])
            if options and (reason := self._bounds.unbound_imports(options)):
                # With no reach remembered, a retry is asked about too.
                verdict, reach = strictest([verdict, Verdict("ask", reason)]), None
        remember = partial(
            self._remember, request["id"], specs, defaults, reach, is_addition, bool(preload)
        )

        env = variables_of(decisive, defaults)
        summary = {"id": request["id"], **summary_of({**defaults, **decisive, "env": env})}
        if options is None:
            exact = {**decisive, "idempotency_key": request.get("key")}
            exact = _without(exact, *_OUR_OWN)
            choices = self._choices(target, specs[0], reach) if verdict.decision == "ask" else {}
            return Action(verdict, exact, summary, 1, choices=choices, remember=remember)
        exact = {**_without(options, "defaults"), **defaults, "idempotency_key": request.get("key")}
        if is_addition:
            exact = {"id": request["id"], "idempotency_key": request.get("key")}
        return Action(
            verdict,
            _without({**exact, "tasks": spelled}, "exact_paths"),
            {**summary, "tasks": len(specs), "preload": preload or None},
            max(len(specs), int(not is_addition and options.get("open", False))),
            choices=self._granting(reach) if verdict.decision == "ask" else {},
            remember=remember,
        )

    def _add(
        self, target: Target, scope: wire.Scope, request: wire.Add, status: wire.Status
    ) -> Op[Action]:
        request["id"] = expect(BatchStatus, status_from_wire(status, target.name)).id
        options = target.options_of(scope, request["id"])

        def settle() -> list[wire.Spec]:
            fill = partial(self._bounds.filled, is_local=target.shares_files)
            tasks = [fill(task, options["defaults"]) for task in request["tasks"]]
            return self._settle_tasks(target, options["defaults"], tasks)[1]

        request["tasks"] = yield from blocking(settle)
        launch: wire.Launch = {"id": request["id"], "key": request["key"]}
        return (yield from self._start(target, launch, request["tasks"], options, is_addition=True))

    def _verdict_on(self, reach: Reach) -> Verdict:
        if reason := self._bounds.too_high(reach.limits):
            return Verdict("deny", reason)
        if reason := self._bounds.too_wide(reach):
            return Verdict("ask", reason)
        return Verdict("allow", "it is within the bounds")

    def _verdict_on_earlier(
        self, work_id: str, *, runs_again: bool = True, stored: Reach | None = None
    ) -> Verdict:
        """On work whose request is not at hand. Ceilings do not bear on input to it."""
        if not self._bounds:
            return _ALLOWED

        known = self._marks.reach_of(work_id)
        reach = known or Reach(False, None, {})
        reach = reach.joined(stored) if stored else reach
        reason = self._bounds.too_wide(reach)
        if runs_again:
            reason = reason or self._bounds.too_high(reach.limits)
        if reason is None:
            return _ALLOWED
        return Verdict("ask", reason if known else "it was not started under these bounds")

    def _choices(self, target: Target, spec: wire.Spec, reach: Reach | None) -> dict[str, object]:
        launch = self._launch_of(target, spec)
        by_rules, _ = dataclasses.replace(self._policy, default="allow").judge(
            [launch], target.name
        )
        if by_rules.decision != "allow":
            always: object = f"{by_rules.reason}, and the strictest rule wins"
        elif wide := reach and self._bounds.too_wide(reach):
            always = self._granting(reach).get("always", f"{wide}, which no rule can allow")
        elif side := next((name for name in SIDE_COMMANDS if name in spec), None):
            always = f"its {side} is a shell command"
        else:
            offer = offer_for(self._policy, launch, target.name)
            always = offer if isinstance(offer, str) else offer._asdict()
        return {"always": always, "takes_input": spec.get("stdin") in ("pipe", "pty")}

    def _granting(self, reach: Reach | None) -> dict[str, object]:
        grant = reach and grant_for(self._bounds, reach)
        return {"always": grant._asdict()} if grant else {}

    def _with_side_commands(self, target: Target, spec: wire.Spec, verdict: Verdict) -> Op[Verdict]:
        """A probe or a stop command is judged as a run of its own would be, in the same place."""
        verdicts = [verdict]
        for name in SIDE_COMMANDS:
            if line := spec.get(name):
                side = cast("wire.Spec", {**_without(spec, "argv", "input"), "command": line})
                own, _, _ = yield from self._judge(target, [side], {})
                verdicts.append(own._replace(reason=f"for {name}, {own.reason}"))
        return strictest(verdicts)

    def _judge_preload(
        self,
        target: Target,
        specs: list[wire.Spec],
        defaults: wire.Spec,
        doubt: str | None,
        preload: list[str],
    ) -> Op[Verdict]:
        """It is judged as `python -c "import ..."` would be, with each task's Python and place."""
        imports = [found for spec in specs if (found := imports_of(spec, preload))]
        if not imports:
            return _ALLOWED
        verdict, _, _ = yield from self._judge(target, imports, defaults, doubt)
        return verdict._replace(reason=f"for preload, {verdict.reason}")

    def _remember(
        self,
        work_id: str,
        specs: list[wire.Spec],
        defaults: wire.Spec,
        reach: Reach | None,
        is_addition: bool,
        has_preload: bool,
    ) -> None:
        if reach is not None:
            (self._marks.widen_reach if is_addition else self._marks.note_reach)(work_id, reach)
        elif is_addition:
            self._marks.widen_reach(work_id, Reach(False, None, {}))
        if not is_addition and not self._policy.allows_by_program:
            return

        # A retry is judged by the tasks' statuses, which do not show a preload.
        is_steered = has_preload or any(
            each.get("clear_env") or doubt_about_variables(each, {}) for each in (defaults, *specs)
        )
        if is_steered:
            self._marks.forget_plain(work_id)
        elif not is_addition:
            self._marks.note_plain(work_id)

    def _retry(
        self, target: Target, scope: wire.Scope, request: wire.Retry, status: wire.Status
    ) -> Op[Action]:
        if "batch_id" not in status and "/" in status["run_id"]:
            batch_id, _, name = status["run_id"].partition("/")
            request["only"], status = [name], (yield from target.status(scope, batch_id))
        batch = expect(BatchStatus, status_from_wire(status, target.name))
        request["id"] = batch.id
        adds = min(batch.total - batch.succeeded, len(request.get("only", ())) or batch.total)
        summary = {"id": batch.id, "command": batch.command, "cwd": batch.cwd, "tasks": adds}
        from_files: list[str] = []
        if isinstance(target, LocalTarget):
            files = yield from blocking(partial(target.read_env_files, scope, request))
            request["env_files"] = files
            readings = [files.get("of_batch", []), *files["readings"]]
            from_files = [entry for reading in readings for entry in reading]
        steering = doubt_about_variables({"env_from_file": from_files}, {})
        # Tasks that are added later get the same variables.
        remember = partial(self._marks.forget_plain, batch.id) if steering else lambda: None

        stored = None
        if self._bounds and isinstance(target, LocalTarget):
            # The owner may have added tasks, of which the guard has no mark.
            defaults = target.options_of(scope, batch.id)["defaults"]
            tasks = target.stored_tasks(scope, batch.id)
            stored = yield from blocking(lambda: Reach.of(tasks, defaults, is_local=True))
        bounded = self._verdict_on_earlier(batch.id, stored=stored)
        tuning = request.get("tuning", {})
        if "timeout_s" in tuning:
            asked = {**self._bounds.ceilings, "timeout_s": tuning["timeout_s"] or math.inf}
            if reason := self._bounds.too_high(asked):
                bounded = Verdict("deny", reason)
        if self._policy.allows_everything and bounded.decision == "allow":
            return Action(_ALLOWED, {}, summary, adds, remember=remember)

        specs: list[wire.Spec] = []
        # Until it has finished, any task may yet be among those that a retry runs.
        tallies = _UNSUCCESSFUL if status["state"] == "finished" else []
        query: wire.Tasks = {
            "id": batch.id,
            "tallies": tallies,
            "as_finished": False,
            "start": 0,
            "limit": 5000,
        }
        more = True
        while more:
            page = yield from target.call(operations.TASKS, scope, query)
            specs += [_program_of(task, "name") for task in page["tasks"]]
            query["start"], more = page["next"], page["more"]
        doubt = steering or self._marks.doubt_about_variables(batch.id)
        verdict, position, spelled = yield from self._judge(
            target, specs, _program_of(status), doubt
        )
        exact = {"id": batch.id, "round": batch.round, "lifetime": request.get("lifetime")}
        exact |= {"env_from_file": from_files} if from_files else {}
        verdict = _naming_task(verdict, specs[position].get("name")) if specs else verdict
        return Action(
            strictest([verdict, bounded]),
            _without({**exact, **tuning, "only": request.get("only"), "tasks": spelled}),
            summary,
            adds,
            remember=remember,
        )

    def _send(
        self, target: Target, scope: wire.Scope, request: wire.Send, status: wire.Status
    ) -> Op[Action]:
        run_id = request["id"] = expect(Status, status_from_wire(status, target.name)).id
        program, sent = _program_of(status), _without(request, "id")
        keys = request.get("keys", ())
        pressed = "".join(encode_key(key, terminal=False, application_cursor=False) for key in keys)
        text = request.get("text", "") + pressed
        interrupts = any(
            key in (text if status.get("stdin") == "pty" else pressed) for key in SIGNAL_KEYS
        )
        verdicts = [self._stopping(status)] if "signal" in sent or interrupts else []
        if "signal" in sent and "ready" in status:
            # A service that a signal ends may be restarted.
            verdicts.append(self._verdict_on_earlier(run_id))
        if not sent.keys() <= {"signal", "pid"}:
            typed: wire.Spec = {**program, "input": text}
            verdict, _, _ = yield from self._judge(
                target, [typed], {}, self._marks.doubt_about_variables(run_id)
            )
            verdict = strictest([verdict, self._verdict_on_input(status)])
            if verdict.decision == "ask" and self._marks.is_input_approved(
                run_id, scope["account"]
            ):
                verdict = self._beyond_approval(target, program, typed)
            verdicts.append(verdict)
        logged: wire.Spec = {**program, "input": request["text"]} if "text" in request else program
        summary = {
            "id": run_id,
            **summary_of(logged),
            # Keys can spell a password as well as text can.
            "keys": len(keys) or None,
            **{name: sent.get(name) for name in ("eof", "signal", "pid")},
        }
        exact = {"id": run_id, **program, **sent}
        choices = {"takes_input": not sent.keys() <= {"signal", "pid"}}
        return Action(strictest(verdicts), exact, summary, choices=choices)

    def _verdict_on_input(self, status: wire.Status) -> Verdict:
        # The owner may have added an unconfined task to a batch that was confined.
        if self._bounds.require_sandbox and not status.get("sandbox_enforced"):
            return Verdict("ask", "it is not sandboxed")
        return self._verdict_on_earlier(id_of(status), runs_again=False)

    def _beyond_approval(self, target: Target, program: wire.Spec, typed: wire.Spec) -> Verdict:
        """A rule that asks about what is typed, and not about the run, still does."""
        rest = self._policy.apart_from(self._launch_of(target, program), target.name)
        verdict, _ = rest.judge([self._launch_of(target, typed)], target.name)
        is_covered = verdict.decision == "allow"
        return Verdict("allow", "input to this run was approved") if is_covered else verdict

    def _restart(self, target: Target, request: wire.Restart, status: wire.Status) -> Op[Action]:
        run_id = request["id"] = expect(Status, status_from_wire(status, target.name)).id
        program = _program_of(status)
        summary = {"id": run_id, **summary_of(program)}
        if status["state"] == "finished":
            return Action(Verdict("allow", "its new start is judged by itself"), {}, summary)

        verdict = _ALLOWED
        if not self._policy.allows_everything:
            verdict, _, _ = yield from self._judge(
                target, [program], {}, self._marks.doubt_about_variables(run_id)
            )
        verdicts = [verdict, self._verdict_on_earlier(run_id), self._stopping(status)]
        exact = {"id": run_id, "attempt": status.get("attempt"), **program}
        return Action(strictest(verdicts), exact, summary)

    def _stop(self, request: wire.Stop, status: wire.Status) -> Action:
        work_id, program = id_of(status), _program_of(status)
        manner = {"kill_after_s": request.get("kill_after_s"), "signal": request.get("signal")}
        exact = {"id": work_id, **program, **manner}
        summary = {"id": work_id, **summary_of(program), "signal": request.get("signal")}
        if self._policy.stop != "allow" or self._bounds.require_sandbox:
            request["id"] = work_id
        too_long = self._bounds.too_patient(request.get("kill_after_s") or 0)
        verdict = Verdict("deny", too_long) if too_long else self._stopping(status)
        return Action(verdict, _without(exact), summary)

    def _stopping(self, status: wire.Status) -> Verdict:
        if self._bounds.require_sandbox and status.get("has_unconfined_stop"):
            # The caller may have written the script that this command runs.
            return Verdict("ask", "its stop_command is not sandboxed")
        if self._policy.stop == "allow":
            return Verdict("allow", "stops need no approval")
        if status["state"] == "finished" and not _may_have_kept(status):
            return Verdict("allow", "it has finished already")
        return Verdict("ask", "stops and signals need approval")


def _may_have_kept(status: wire.Status) -> bool:
    """Whether a stop of finished work may end leftovers."""
    # A task's status does not say what its earlier attempts kept.
    is_retried_task = status.get("index") is not None and status.get("attempt") != 1
    return is_retried_task or bool(status.get("leftovers_run_id") or status.get("leftovers_kept"))


def _naming_task(verdict: Verdict, name: object) -> Verdict:
    if verdict.decision == "allow":
        return verdict
    return verdict._replace(reason=f"for task {name}, {verdict.reason}")
