"""Requests that start a run, a batch or further tasks."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import TYPE_CHECKING, cast

from runward._base.ops import Op, blocking
from runward._client.routing import expect
from runward._guard.always import grant_for, offer_for
from runward._guard.audit import summary_of
from runward._guard.bounds import Reach
from runward._guard.examining.action import Action, without
from runward._guard.examining.judge import ALLOWED, QUICK_TASKS, Judge, naming_task
from runward._guard.launch import defaults_of, doubt_about_variables, imports_of, variables_of
from runward._guard.marks import Marks
from runward._guard.policy import Policy, Verdict, strictest
from runward._guard.spelling import as_argv, with_direct_program
from runward._model.fields import SIDE_COMMANDS
from runward._model.requests import base_directory, resolve_directory
from runward._model.results import BatchStatus, status_from_wire
from runward._targets.base import Target

if TYPE_CHECKING:
    from runward._model import wire

#: These fields of a run say nothing more to the owner.
_OUR_OWN = (
    *("session_id", "cwd_in_session", "exact_paths"),
    *("cwd_link", "pins_cwd", "same_inherited", "env_file_inherits", "env_file_stamp"),
    *("env_default_names", "stack_env_files"),
)


class NewWork:
    def __init__(self, policy: Policy, marks: Marks, judge: Judge) -> None:
        self._policy, self._bounds, self._marks, self._judge = policy, policy.bounds, marks, judge

    def settle_run(self, target: Target, scope: wire.Scope, spec: wire.Spec) -> wire.Spec:
        """The run as it is to be judged, and then carried out."""
        spec = self._bounds.filled(spec, {}, is_local=target.shares_files)
        spec = target.resolve_run(spec, scope)
        may_be_linked = "cwd_link" in spec if target.shares_files else "cwd" in spec
        if may_be_linked and (self._bounds or not self._policy.allows_everything):
            # The verdict is on this directory, wherever a link on the way to it leads later.
            spec = {**spec, "pins_cwd": True}
        return self._respelled(target, {}, [spec])[0]

    def settle_batch(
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

    def start(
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
            verdict, position, spelled = ALLOWED, 0, specs[:1]
            if specs and target.shares_files:
                base = base_directory(defaults, specs)
                spelled = [{**specs[0], "cwd": resolve_directory(specs[0].get("cwd"), base)}]
        else:
            verdict, position, spelled = yield from self._judge.on_programs(
                target, specs, defaults, doubt
            )
            if options is None:
                verdict = yield from self._with_side_commands(target, specs[0], verdict)
        decisive: wire.Spec = spelled[position] if spelled else {}
        if options is not None:
            verdict = naming_task(verdict, decisive.get("name", position))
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
            reach = measure() if len(specs) <= QUICK_TASKS else (yield from blocking(measure))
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
            exact = without(exact, *_OUR_OWN)
            choices = self._choices(target, specs[0], reach) if verdict.decision == "ask" else {}
            return Action(verdict, exact, summary, 1, choices=choices, remember=remember)
        exact = {**without(options, "defaults"), **defaults, "idempotency_key": request.get("key")}
        if is_addition:
            exact = {"id": request["id"], "idempotency_key": request.get("key")}
        return Action(
            verdict,
            without({**exact, "tasks": spelled}, "exact_paths"),
            {**summary, "tasks": len(specs), "preload": preload or None},
            max(len(specs), int(not is_addition and options.get("open", False))),
            choices=self._granting(reach) if verdict.decision == "ask" else {},
            remember=remember,
        )

    def add(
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
        return (yield from self.start(target, launch, request["tasks"], options, is_addition=True))

    def _verdict_on(self, reach: Reach) -> Verdict:
        if reason := self._bounds.too_high(reach.limits):
            return Verdict("deny", reason)
        if reason := self._bounds.too_wide(reach):
            return Verdict("ask", reason)
        return Verdict("allow", "it is within the bounds")

    def _choices(self, target: Target, spec: wire.Spec, reach: Reach | None) -> dict[str, object]:
        launch = self._judge.launch_of(target, spec)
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
                side = cast("wire.Spec", {**without(spec, "argv", "input"), "command": line})
                own, _, _ = yield from self._judge.on_programs(target, [side], {})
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
            return ALLOWED
        verdict, _, _ = yield from self._judge.on_programs(target, imports, defaults, doubt)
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
