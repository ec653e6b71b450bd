"""Which rules bear on each operation."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from runward._base.ops import Op, blocking
from runward._guard.examining.action import Action
from runward._guard.examining.existing_work import ExistingWork
from runward._guard.examining.judge import Judge
from runward._guard.examining.new_work import NewWork
from runward._guard.marks import Marks
from runward._guard.policy import Policy, Verdict
from runward._model import operations
from runward._model.operations import Operation
from runward._model.results import id_of
from runward._targets.base import Target

if TYPE_CHECKING:
    from runward._model import wire


class Examiner:
    def __init__(self, policy: Policy, marks: Marks, variables: Sequence[str]) -> None:
        judge = Judge(policy, variables)
        self._policy = policy
        self._new = NewWork(policy, marks, judge)
        self._existing = ExistingWork(policy, marks, judge)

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
            request["spec"] = self._new.settle_run(target, scope, request["spec"])
            return (yield from self._new.start(target, request, [request["spec"]]))
        if operations.START_BATCH.matches(request, operation):
            settle = partial(
                self._new.settle_batch, target, request["options"]["defaults"], request["tasks"]
            )
            defaults, request["tasks"] = yield from blocking(settle)
            request["options"] = {**request["options"], "defaults": defaults}
            return (
                yield from self._new.start(target, request, request["tasks"], request["options"])
            )
        default = Verdict(self._policy.default, f"the default is {self._policy.default}")
        if operation.follows_default and "id" not in request:
            return Action(default, request, request)

        about = cast("wire.About", request)
        status = yield from target.status(scope, about["id"])
        if operations.RETRY.matches(request, operation):
            action = yield from self._existing.retry(target, scope, request, status)
        elif operations.ADD.matches(request, operation):
            action = yield from self._new.add(target, scope, request, status)
        elif operations.SEND.matches(request, operation):
            action = yield from self._existing.send(target, scope, request, status)
        elif operations.STOP.matches(request, operation):
            action = self._existing.stop(request, status)
        elif operations.RESTART.matches(request, operation):
            action = yield from self._existing.restart(target, request, status)
        elif operation.follows_default:
            about["id"] = id_of(status)
            action = Action(default, request, request)
        else:
            action = Action(Verdict("deny", "it has no rules for this operation"), {}, {})
        return dataclasses.replace(action, workspace=status["workspace"])
