"""Requests about work that exists: retries, input, restarts and stops."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING

from runward._base.ops import Op, blocking
from runward._client.routing import expect
from runward._guard.audit import summary_of
from runward._guard.bounds import Reach
from runward._guard.examining.action import Action, program_of, without
from runward._guard.examining.judge import ALLOWED, Judge, naming_task
from runward._guard.launch import doubt_about_variables
from runward._guard.marks import Marks
from runward._guard.policy import Policy, Verdict, strictest
from runward._model import operations
from runward._model.fields import TALLIES
from runward._model.keystrokes import SIGNAL_KEYS, encode_key
from runward._model.results import BatchStatus, Status, id_of, status_from_wire
from runward._targets.base import Target
from runward._targets.local.target import LocalTarget

if TYPE_CHECKING:
    from runward._model import wire

_UNSUCCESSFUL = [tally for tally in TALLIES if tally != "succeeded"]


class ExistingWork:
    def __init__(self, policy: Policy, marks: Marks, judge: Judge) -> None:
        self._policy, self._bounds, self._marks, self._judge = policy, policy.bounds, marks, judge

    def retry(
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
            return Action(ALLOWED, {}, summary, adds, remember=remember)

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
            specs += [program_of(task, "name") for task in page["tasks"]]
            query["start"], more = page["next"], page["more"]
        doubt = steering or self._marks.doubt_about_variables(batch.id)
        verdict, position, spelled = yield from self._judge.on_programs(
            target, specs, program_of(status), doubt
        )
        exact = {"id": batch.id, "round": batch.round, "lifetime": request.get("lifetime")}
        exact |= {"env_from_file": from_files} if from_files else {}
        verdict = naming_task(verdict, specs[position].get("name")) if specs else verdict
        return Action(
            strictest([verdict, bounded]),
            without({**exact, **tuning, "only": request.get("only"), "tasks": spelled}),
            summary,
            adds,
            remember=remember,
        )

    def send(
        self, target: Target, scope: wire.Scope, request: wire.Send, status: wire.Status
    ) -> Op[Action]:
        run_id = request["id"] = expect(Status, status_from_wire(status, target.name)).id
        program, sent = program_of(status), without(request, "id")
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
            verdict, _, _ = yield from self._judge.on_programs(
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

    def restart(self, target: Target, request: wire.Restart, status: wire.Status) -> Op[Action]:
        run_id = request["id"] = expect(Status, status_from_wire(status, target.name)).id
        program = program_of(status)
        summary = {"id": run_id, **summary_of(program)}
        if status["state"] == "finished":
            return Action(Verdict("allow", "its new start is judged by itself"), {}, summary)

        verdict = ALLOWED
        if not self._policy.allows_everything:
            verdict, _, _ = yield from self._judge.on_programs(
                target, [program], {}, self._marks.doubt_about_variables(run_id)
            )
        verdicts = [verdict, self._verdict_on_earlier(run_id), self._stopping(status)]
        exact = {"id": run_id, "attempt": status.get("attempt"), **program}
        return Action(strictest(verdicts), exact, summary)

    def stop(self, request: wire.Stop, status: wire.Status) -> Action:
        work_id, program = id_of(status), program_of(status)
        manner = {"kill_after_s": request.get("kill_after_s"), "signal": request.get("signal")}
        exact = {"id": work_id, **program, **manner}
        summary = {"id": work_id, **summary_of(program), "signal": request.get("signal")}
        if self._policy.stop != "allow" or self._bounds.require_sandbox:
            request["id"] = work_id
        too_long = self._bounds.too_patient(request.get("kill_after_s") or 0)
        verdict = Verdict("deny", too_long) if too_long else self._stopping(status)
        return Action(verdict, without(exact), summary)

    def _verdict_on_earlier(
        self, work_id: str, *, runs_again: bool = True, stored: Reach | None = None
    ) -> Verdict:
        """On work whose request is not at hand. Ceilings do not bear on input to it."""
        if not self._bounds:
            return ALLOWED

        known = self._marks.reach_of(work_id)
        reach = known or Reach(False, None, {})
        reach = reach.joined(stored) if stored else reach
        reason = self._bounds.too_wide(reach)
        if runs_again:
            reason = reason or self._bounds.too_high(reach.limits)
        if reason is None:
            return ALLOWED
        return Verdict("ask", reason if known else "it was not started under these bounds")

    def _verdict_on_input(self, status: wire.Status) -> Verdict:
        # The owner may have added an unconfined task to a batch that was confined.
        if self._bounds.require_sandbox and not status.get("sandbox_enforced"):
            return Verdict("ask", "it is not sandboxed")
        return self._verdict_on_earlier(id_of(status), runs_again=False)

    def _beyond_approval(self, target: Target, program: wire.Spec, typed: wire.Spec) -> Verdict:
        """A rule that asks about what is typed, and not about the run, still does."""
        rest = self._policy.apart_from(self._judge.launch_of(target, program), target.name)
        verdict, _ = rest.judge([self._judge.launch_of(target, typed)], target.name)
        is_covered = verdict.decision == "allow"
        return Verdict("allow", "input to this run was approved") if is_covered else verdict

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
