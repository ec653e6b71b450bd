"""The one place where a request is allowed, held for the owner or refused, and logged."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple

from runward._base.errors import DeniedError, Error, LimitExceededError, NotFoundError, StorageError
from runward._base.ops import Op, ready
from runward._client.routing import Client, Wrapper
from runward._guard.always import is_grant
from runward._guard.approvals import Approvals, AwaitingApprovalError
from runward._guard.audit import AuditLog
from runward._guard.capacity import DEFAULT_MAX_UNFINISHED, Capacity, size_of
from runward._guard.examining.action import Action
from runward._guard.examining.examiner import Examiner
from runward._guard.files import Records, digest
from runward._guard.hosts import HostQuestions
from runward._guard.marks import Marks
from runward._guard.policy import Policy, strictest
from runward._guard.source import PolicySource
from runward._model import operations
from runward._model.operations import Operation, Reply, Request
from runward._model.results import id_of
from runward._targets.base import Target

#: The core honours a key for at least this long.
_KEY_S = 86_400


class Caller(NamedTuple):
    #: None for the owner, who sees all work.
    account: str | None = None
    #: `stdio`, `token`, or the OAuth client's id.
    client: str | None = None
    tool: str | None = None
    may_write: bool = True
    #: The call stops all of a workspace's work, which is one question for the owner.
    stops_everything: bool = False


class Guard:
    """What all the calls to one server share."""

    def __init__(
        self, home: str, policy: Policy | PolicySource, *, read_only: bool = False
    ) -> None:
        self._source = policy
        self.read_only = read_only
        self.marks = Marks(home)
        self.approvals = Approvals(home)
        self.approvals.remove_expired()
        self.hosts = HostQuestions(home, self.approvals)
        self.audit = AuditLog(home)
        self.capacity = Capacity(home)
        #: The work that each idempotency key stands for.
        self.keyed_work = Records(home, "keys")

    def current_policy(self) -> Policy:
        return self._source if isinstance(self._source, Policy) else self._source.current()

    @property
    def problem(self) -> str | None:
        """Why the policy is not that of the settings as they stand."""
        return None if isinstance(self._source, Policy) else self._source.problem


class GuardedCall(Wrapper):
    """The guard of one call, which may take several requests."""

    def __init__(self, guard: Guard, caller: Caller, run_defaults: Mapping[str, Any]) -> None:
        self.guard, self.caller = guard, caller
        policy = guard.current_policy().for_account(caller.account)
        bounds = guard.hosts.with_approved(policy.bounds, caller.account)
        #: All the requests of the call are judged by this one policy.
        self.policy = dataclasses.replace(policy, bounds=bounds.with_defaults(run_defaults))
        #: What the owner has approved for this call.
        self.approved: list[Mapping[str, object]] = []
        #: By id: the starts that were only rehearsed, and the requests that were admitted together.
        self.rehearsed: dict[str, Action] = {}
        self.admitted: dict[str, Action] = {}

    def log(self, **fields: object) -> None:
        account, client, tool, *_ = self.caller
        self.guard.audit.write(account=account, client=client, tool=tool, **fields)

    def note_denied_target(self, name: str, error: DeniedError) -> None:
        self.log(target=name, decision="deny", reason=error.message)

    def dispatch(
        self,
        client: Client,
        target: Target,
        operation: Operation[Request, Reply],
        request: Request,
        proceed: Callable[[Request], Op[Reply]],
    ) -> Op[Reply]:
        if not operation.mutates or (operations.LIMIT.matches(request, operation) and not request):
            return self._asking_about_hosts(target, proceed(request))
        # The examiner may put an id in place of a name, which is of no use on another target.
        request = copy.copy(request)
        send = partial(proceed, request)
        guarded = _GuardedRequest(self, client, target, operation, request, send)
        return self._asking_about_hosts(target, guarded.carry_out())

    def _asking_about_hosts(self, target: Target, op: Op[Reply]) -> Op[Reply]:
        """A host that the reply shows to have been refused becomes a question for the owner."""
        reply = yield from op
        status = reply.get("status")
        may_ask = target.shares_files and self.caller.may_write and not self.guard.read_only
        if may_ask and status and "denied" in status:
            question = self.guard.hosts.ask(self.policy, self.caller.account, status)
            status["warnings"] = [*filter(None, [question]), *status.get("warnings", ())]
        return reply

    def admit_together(
        self, client: Client, target: Target, starts: Sequence[str], stops: Sequence[str]
    ) -> Op[None]:
        operation: Operation[Any, Any] = operations.START if starts else operations.STOP
        whole = _GuardedRequest(self, client, target, operation, {"id": None}, lambda: ready({}))
        return whole.admit_together(starts, stops)


def guarded(client: Client, guard: Guard, caller: Caller) -> Client:
    """A copy of the client for one call, with the guard as its last wrapper.

    Being last, the guard judges a request as it will be carried out, defaults and all.
    """
    call = GuardedCall(guard, caller, client.run_defaults)
    client = client.for_account(caller.account)
    client.wrappers = [*client.wrappers, call]
    client.imposed = call.policy.bounds.imposed
    client.within_bounds = partial(call.policy.bounds.filled, defaults={}, is_local=True)
    return client


class _GuardedRequest(Generic[Request, Reply]):
    """One request's way through the guard."""

    def __init__(
        self,
        call: GuardedCall,
        client: Client,
        target: Target,
        operation: Operation[Request, Reply],
        request: Request,
        dispatch: Callable[[], Op[Reply]],
    ) -> None:
        self._call = call
        self._guard, self._caller, self._scope = call.guard, call.caller, client.scope
        variables = client.run_defaults.get("env", ())
        self._examiner = Examiner(call.policy, call.guard.marks, variables)
        self._covers_input = False
        self._target, self._operation = target, operation
        self._request, self._dispatch = request, dispatch
        self._is_stop = operations.STOP.matches(request, operation)
        self._place = {
            "operation": operation.name,
            "target": target.name,
            "workspace": client.scope["workspace"],
        }
        self._cap = self._call.policy.max_unfinished
        if self._cap is None and self._caller.account is not None:
            self._cap = DEFAULT_MAX_UNFINISHED

    def _require_writer(self) -> None:
        if self._guard.read_only or not self._caller.may_write:
            reason = (
                "this server is read-only" if self._guard.read_only else "this token only reads"
            )
            self._log("deny", reason)
            raise DeniedError(reason, "Work can be listed, polled and awaited.")

    def _refuse_if_denied(self, action: Action) -> None:
        if action.verdict.decision == "deny":
            self._log("deny", action.verdict.reason, action)
            hint = "Nothing was done. Only the owner can change [policy] in config.toml."
            raise DeniedError(f"the policy denies this: {action.verdict.reason}", hint)

    def admit_together(self, starts: Sequence[str], stops: Sequence[str]) -> Op[None]:
        """One verdict and one approval for a stack. Each request is judged again when sent."""
        self._require_writer()
        actions = {run_id: self._call.rehearsed[run_id] for run_id in starts}
        for run_id in stops:
            actions[run_id] = yield from self._examiner.examine(
                self._target, operations.STOP, self._scope, {"id": run_id}
            )
        if not actions:
            return

        verdict = strictest([action.verdict for action in actions.values()])
        decisive = next(action for action in actions.values() if action.verdict is verdict)
        if name := decisive.exact.get("name"):
            verdict = verdict._replace(reason=f"for service {name}, {verdict.reason}")
        exact = {
            "services": [actions[run_id].exact for run_id in starts],
            "stops": [actions[run_id].exact for run_id in stops],
        }
        always = decisive.choices.get("always")
        choices = {"always": always} if is_grant(always) else {}
        whole = Action(verdict, exact, decisive.summary, len(starts) - len(stops), choices=choices)

        self._place["operation"] = "up" if starts else "down"
        self._refuse_if_denied(whole)
        if whole.adds > 0:
            yield from self._require_room(whole)
        if verdict.decision != "allow":
            self._admit(whole)
            self._call.admitted.update(actions)

    def carry_out(self) -> Op[Reply]:
        self._require_writer()
        action = yield from self._examiner.examine(
            self._target, self._operation, self._scope, self._request
        )
        self._place["workspace"] = action.workspace or self._place["workspace"]
        if self._request.get("rehearse"):
            self._call.rehearsed[self._request["id"]] = action
            return (yield from self._dispatch())

        self._refuse_if_denied(action)
        if not action.adds or (self._cap is None and action.verdict.decision == "allow"):
            self._admit(action)
            return (yield from self._act(action))
        turn = yield from self._guard.capacity.take_turn(self._caller.account, self._target)
        try:
            return (yield from self._add_work(action))
        finally:
            os.close(turn)

    def _add_work(self, action: Action) -> Op[Reply]:
        key = self._request.get("key")
        # The core keeps a retry's key where its batch is, so it says nothing of another batch.
        about = None if self._operation.makes_work else action.summary["id"]
        name = key and digest(self._caller.account, self._place, about, key)
        if name and (earlier := (yield from self._work_of_key(name))):
            # The core answers with that work or with a conflict, so nothing new can start.
            self._log("allow", "it repeats an idempotency key", action, id=earlier)
            return (yield from self._dispatch())
        # The cap comes first, so that an approval is not spent on a start that it refuses.
        yield from self._require_room(action)
        self._admit(action)
        if name and self._operation.makes_work:
            # Noted beforehand too, for a caller that goes away before the answer.
            self._guard.keyed_work.put(
                name, {"id": self._request["id"]}, time.time() + _KEY_S, synced=False
            )
        reply = yield from self._act(action)
        if name:
            with contextlib.suppress(StorageError):
                self._guard.keyed_work.put(
                    name, {"id": id_of(reply["status"])}, time.time() + _KEY_S, synced=False
                )
        return reply

    def _work_of_key(self, name: str) -> Op[str | None]:
        if record := self._guard.keyed_work.get(name):
            with contextlib.suppress(NotFoundError):
                return id_of((yield from self._target.status(self._scope, record["id"])))
        return None

    def _require_room(self, action: Action) -> Op[None]:
        if self._cap is None:
            return
        workspace = self._place["workspace"]
        unfinished = yield from self._guard.capacity.unfinished(
            self._target, self._scope, workspace
        )
        # To repeat the name of an unfinished run, or retry an unfinished batch, adds nothing.
        name = self._request.get("spec", {}).get("name")
        is_repeat = self._operation is not operations.ADD and any(
            id_of(each) == self._request["id"]
            or (name and (each.get("name"), each["workspace"]) == (name, workspace))
            for each in unfinished
        )
        used = sum(map(size_of, unfinished))
        if used + action.adds > self._cap and not is_repeat:
            reason = (
                f"this account has {used} unfinished runs and tasks on {self._target.name}, "
                f"and {action.adds} more would pass its cap of {self._cap}"
            )
            self._log("deny", reason, action)
            hint = "Wait for some or stop them. The cap is max_unfinished under [policy]."
            raise LimitExceededError(reason, hint)

    def _admit(self, action: Action) -> None:
        reason = action.verdict.reason
        if action.verdict.decision == "allow":
            try:
                self._log("allow", reason, action)
            except StorageError:
                # What fills the disk may be the very run that is being stopped.
                if not self._is_stop:
                    raise
            return
        earlier = self._call.admitted.pop(self._request.get("id", ""), None)
        if earlier is not None and earlier.exact == _apart_from_order(action.exact):
            self._log("allow", "it was approved with its stack", action)
            return

        exact, expiry_s = {**self._place, **action.exact}, self._call.policy.approval_expiry_s
        if self._is_stop and self._caller.stops_everything:
            manner = {name: exact.get(name) for name in ("kill_after_s", "signal")}
            exact = {**self._place, "id": "all unfinished work", **manner}
            if exact in self._call.approved:
                self._log("allow", "it was approved with the rest", action)
                return
        try:
            approval = self._guard.approvals.claim(
                self._caller.account, exact, reason, expiry_s, **action.choices
            )
        except LimitExceededError as error:
            self._log("deny", error.message, action)
            raise
        if approval.state == "waiting":
            self._log("ask", reason, action, approval_id=approval.id)
            raise AwaitingApprovalError(approval)
        if approval.state == "refused":
            self._log("deny", "it was refused", action, approval_id=approval.id)
            raise DeniedError(f"this request, {approval.id}, was refused", "Do not repeat it.")
        self._log("allow", "it was approved", action, approval_id=approval.id)
        self._call.approved.append(exact)
        self._covers_input = approval.with_input

    def _act(self, action: Action) -> Op[Reply]:
        """The log has the request already. It gets another line only if things go otherwise."""
        action.remember()
        expected = action.summary.get("id")
        try:
            reply = yield from self._dispatch()
        except Error as error:
            with contextlib.suppress(StorageError):
                self._log("failed", error.code, id=expected)
            raise
        if self._covers_input:
            # Not to a run that the start merely found under its name or key.
            with contextlib.suppress(StorageError):
                self._guard.marks.approve_input(str(expected), self._caller.account)
        if "status" in reply and (actual := id_of(reply["status"])) != expected:
            with contextlib.suppress(StorageError):
                self._log("repeated", f"it stands for {expected}", id=actual)
        return reply

    def _log(
        self, decision: str, reason: str, action: Action | None = None, **more: object
    ) -> None:
        summary = {**(action.summary if action else {}), **more}
        if decision in ("deny", "ask") and self._operation.makes_work:
            # No work will ever have this id.
            summary.pop("id", None)
        self._call.log(**self._place, decision=decision, reason=reason, **summary)


def _apart_from_order(exact: Mapping[str, object]) -> Mapping[str, object]:
    """The ids that a service waits for are new at each call, so no approval could name them."""
    order = ("after_ready", "after_success", "after_stored")
    return {name: value for name, value in exact.items() if name not in order}
