"""From a request that changes something to what it would do, and the policy's verdict on that."""

from __future__ import annotations

import dataclasses
import time
from dataclasses import dataclass

from runward._fields import TALLIES
from runward._keys import SIGNAL_KEYS, encode_key
from runward._ops import Json, Op, blocking
from runward._requests import resolve_directory
from runward._results import BatchStatus, Status, status_from_wire
from runward._service import expect
from runward.guard.audit import summary_of
from runward.guard.files import Records
from runward.guard.launch import Launch, launches_of, steering_variable
from runward.guard.policy import Policy, Verdict, strictest
from runward.targets.base import Operation, Target
from runward.targets.local import LocalTarget

_ALLOWED = Verdict("allow", "the default is allow")
_UNSUCCESSFUL = [tally for tally in TALLIES if tally != "succeeded"]
_QUICK_TASKS = 16
#: As long as finished work is kept.
_MARK_S = 14 * 86_400


@dataclass(frozen=True)
class Action:
    verdict: Verdict
    #: What to carry out. A name in it has become the id that was judged.
    request: Json
    #: All that decides what would happen, for the owner to approve.
    exact: Json
    #: What may be logged.
    summary: Json
    #: How many runs and tasks it would add to the unfinished ones.
    adds: int = 0
    #: That of the existing work, which need not be the caller's.
    workspace: str | None = None


def id_of(status: Json) -> str:
    work_id: str = status.get("run_id") or status["batch_id"]
    return work_id


def _without(fields: Json, *names: str) -> Json:
    return {
        name: value for name, value in fields.items() if name not in names and value is not None
    }


def _program_of(status: Json) -> Json:
    return {name: status[name] for name in ("argv", "command", "cwd") if status.get(name)}


def _spelled_out(spec: Json, launch: Launch) -> Json:
    return _without({**spec, "cwd": launch.directory or spec.get("cwd"), "program": launch.program})


class Examiner:
    def __init__(self, home: str, policy: Policy) -> None:
        self._policy = policy
        # A status does not tell which variables its run was given. So work that was given none
        # that steer is marked, and input to any other, or its retry, is in doubt.
        self._plain = Records(home, "plain")

    def examine(
        self, target: Target, operation: Operation, scope: Json, request: Json
    ) -> Op[Action]:
        if operation in ("start", "start_batch"):
            return (yield from self._start(target, request))
        if operation == "limit":
            change = {"max_running": request["max_running"]}
            verdict = Verdict(self._policy.default, f"the default is {self._policy.default}")
            return Action(verdict, request, change, change)
        query = {"id": request["id"], "wait_s": 0}
        status = (yield from target.call("wait", scope, query))["status"]
        if operation == "retry":
            action = yield from self._retry(target, scope, request, status)
        elif operation == "send":
            action = yield from self._send(target, request, status)
        elif operation == "stop":
            action = self._stop(request, status)
        else:
            action = Action(Verdict("deny", f"it has no rules for {operation}"), request, {}, {})
        return dataclasses.replace(action, workspace=status["workspace"])

    def _judge(
        self, target: Target, specs: list[Json], defaults: Json, doubt: str | None = None
    ) -> Op[tuple[Verdict, int, list[Json]]]:
        """The verdict, the position of the spec that decided it, and the specs spelled out."""

        def judge() -> tuple[Verdict, int, list[Json]]:
            is_local = isinstance(target, LocalTarget)
            launches = launches_of(specs, defaults, is_local=is_local, doubt=doubt)
            verdict, position = self._policy.judge(launches, target.name)
            return verdict, position, list(map(_spelled_out, specs, launches))

        return judge() if len(specs) <= _QUICK_TASKS else (yield from blocking(judge))

    def _start(self, target: Target, request: Json) -> Op[Action]:
        is_batch = "tasks" in request
        specs = request["tasks"] if is_batch else [request["spec"]]
        options = request.get("options", {})
        defaults = options.get("defaults", {})
        if self._policy.allows_everything:
            # Nothing is looked up, but the log is to say where it ran.
            verdict, position, spelled = _ALLOWED, 0, specs[:1]
            if specs and isinstance(target, LocalTarget):
                base = resolve_directory(defaults.get("cwd"))
                spelled = [{**specs[0], "cwd": resolve_directory(specs[0].get("cwd"), base)}]
        else:
            verdict, position, spelled = yield from self._judge(target, specs, defaults)
        decisive = spelled[position] if spelled else {}
        env = [*defaults.get("env", ()), *decisive.get("env", ())]
        summary = {"id": request["id"], **summary_of({**defaults, **decisive, "env": env})}
        if not is_batch:
            exact = {**decisive, "idempotency_key": request.get("key")}
            return Action(verdict, request, _without(exact), summary, 1)
        exact = {**_without(options, "defaults"), **defaults, "idempotency_key": request.get("key")}
        return Action(
            _naming_task(verdict, decisive.get("name", position)),
            request,
            _without({**exact, "tasks": spelled}),
            {**summary, "tasks": len(specs)},
            len(specs),
        )

    def mark_if_plain(self, request: Json) -> None:
        """For a start that is about to be made."""
        specs = [request["spec"]] if "spec" in request else request["tasks"]
        is_judged_again = "tasks" in request or specs[0].get("stdin") in ("pipe", "pty")
        if self._policy.allows_by_program and is_judged_again:
            specs = [request.get("options", {}).get("defaults", {}), *specs]
            if not any(s.get("clear_env") or steering_variable(s.get("env", ())) for s in specs):
                self._plain.put(request["id"], {}, time.time() + _MARK_S)

    def _doubt_about(self, work_id: str) -> str | None:
        is_plain = self._plain.get(work_id.partition("/")[0]) is not None
        return None if is_plain else "its variables may have been overridden when it was started"

    def _retry(self, target: Target, scope: Json, request: Json, status: Json) -> Op[Action]:
        batch = expect(BatchStatus, status_from_wire(status, target.name))
        adds = batch.total - batch.succeeded
        summary = {"id": batch.id, "command": batch.command, "cwd": batch.cwd, "tasks": adds}
        if self._policy.allows_everything:
            return Action(_ALLOWED, request, {}, summary, adds)
        specs: list[Json] = []
        # Until it has finished, any task may yet be among those that a retry runs.
        tallies = _UNSUCCESSFUL if status["state"] == "finished" else []
        query: Json = {"id": batch.id, "tallies": tallies, "as_finished": False, "limit": 5000}
        page: Json = {"next": 0, "more": True}
        while page["more"]:
            page = yield from target.call("tasks", scope, {**query, "start": page["next"]})
            specs += [{"name": task.get("name"), **_program_of(task)} for task in page["tasks"]]
        doubt = self._doubt_about(batch.id)
        verdict, position, spelled = yield from self._judge(
            target, specs, {"cwd": batch.cwd}, doubt
        )
        exact = {"id": batch.id, "round": batch.round, "lifetime": request.get("lifetime")}
        return Action(
            _naming_task(verdict, specs[position]["name"]) if specs else verdict,
            request,
            _without({**exact, "tasks": spelled}),
            summary,
            adds,
        )

    def _send(self, target: Target, request: Json, status: Json) -> Op[Action]:
        run_id = expect(Status, status_from_wire(status, target.name)).id
        program, sent = _program_of(status), _without(request, "id")
        keys = sent.get("keys", ())
        pressed = "".join(encode_key(key, terminal=False, application_cursor=False) for key in keys)
        text = sent.get("text", "") + pressed
        interrupts = any(
            key in (text if status["stdin"] == "pty" else pressed) for key in SIGNAL_KEYS
        )
        verdicts = [self._stopping(status)] if "signal" in sent or interrupts else []
        if not sent.keys() <= {"signal", "pid"}:
            typed = {**program, "input": text}
            verdict, _, _ = yield from self._judge(target, [typed], {}, self._doubt_about(run_id))
            verdicts.append(verdict)
        summary = {
            "id": run_id,
            **summary_of({**program, **sent}),
            # Keys can spell a password as well as text can.
            "keys": len(keys) or None,
            **{name: sent.get(name) for name in ("eof", "signal", "pid")},
        }
        exact = {"id": run_id, **program, **sent}
        return Action(strictest(verdicts), {**request, "id": run_id}, exact, summary)

    def _stop(self, request: Json, status: Json) -> Action:
        work_id, program = id_of(status), _program_of(status)
        exact = {"id": work_id, **program, "kill_after_s": request.get("kill_after_s")}
        summary = {"id": work_id, **summary_of(program)}
        action = Action(self._stopping(status), request, _without(exact), summary)
        if self._policy.stop == "allow":
            return action
        return dataclasses.replace(action, request={**request, "id": work_id})

    def _stopping(self, status: Json) -> Verdict:
        if self._policy.stop == "allow":
            return Verdict("allow", "stops need no approval")
        if status["state"] == "finished":
            return Verdict("allow", "it has finished already")
        return Verdict("ask", "stops and signals need approval")


def _naming_task(verdict: Verdict, name: object) -> Verdict:
    if verdict.decision == "allow":
        return verdict
    return verdict._replace(reason=f"for task {name}, {verdict.reason}")
