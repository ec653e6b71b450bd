"""Requests that wait for the owner. A yes is bound to one exact request, and is used up by it."""

from __future__ import annotations

import dataclasses
import json
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from runward._errors import ApprovalRequiredError, LimitExceededError, NotFoundError
from runward._ops import Json
from runward._requests import new_id
from runward.guard.audit import AuditLog
from runward.guard.files import Records, digest, locked, timestamp

MAX_PER_ACCOUNT = 32
MAX_IN_ALL = 256


@dataclass(frozen=True)
class Approval:
    id: str
    state: Literal["waiting", "approved", "refused"]
    account: str | None
    reason: str
    #: All that decides what would happen. The same account and request have the same approval.
    request: Mapping[str, object]
    created: float
    expiry_s: float

    def to_json(self) -> Json:
        flat = {
            "approval_id": self.id,
            "account": self.account,
            "reason": self.reason,
            "created_at": timestamp(self.created),
            "expires_at": timestamp(self.created + self.expiry_s),
            **self.request,
        }
        return {name: value for name, value in flat.items() if value is not None}

    def describe(self, *, with_env_values: bool) -> str:
        """The whole request, a field a line. Values are ASCII JSON, so nothing in them can hide."""
        return "\n".join(_lines(self.to_json(), with_env_values))


def _lines(fields: Json, with_env_values: bool, indent: str = "") -> Iterator[str]:
    for name, value in fields.items():
        if name in ("tasks", "services", "stops"):
            for index, each in enumerate(value):
                yield f"{name.removesuffix('s')} {index}:"
                yield from _lines(each, with_env_values, "  ")
            continue
        if name in ("env", "env_from_file") and not with_env_values:
            value = [entry.partition("=")[0] for entry in value]
        yield f"{indent}{name}: {json.dumps(value)}"


class AwaitingApprovalError(ApprovalRequiredError):
    def __init__(self, approval: Approval) -> None:
        super().__init__(
            f"{approval.id} waits for the owner, because {approval.reason}",
            f"Nothing was done. Ask the owner to run `runward approve {approval.id}` in a "
            "terminal of their own, then repeat this call unchanged.",
        )
        self.approval = approval


class Approvals:
    def __init__(self, home: str) -> None:
        self._records = Records(home, "approvals")
        self._lock = os.path.join(home, "guard", "approvals.lock")
        self._audit = AuditLog(home)

    def _get(self, name: str) -> Approval | None:
        record = self._records.get(name)
        return None if record is None else Approval(**record)

    def _put(self, approval: Approval) -> None:
        name = _name(approval.account, approval.request)
        self._records.put(name, vars(approval), time.time() + approval.expiry_s)

    def claim(
        self, account: str | None, request: Mapping[str, object], reason: str, expiry_s: float
    ) -> Approval:
        """The request's approval, which is filed if there is none and used up if it is a yes."""
        name = _name(account, request)
        with locked(self._lock):
            approval = self._get(name)
            if approval is None:
                self._require_room(account)
                now = time.time()
                approval = Approval(new_id("a"), "waiting", account, reason, request, now, expiry_s)
                self._put(approval)
            elif approval.state == "approved":
                self._records.remove(name)
        return approval

    def _require_room(self, account: str | None) -> None:
        names, prefix = self._records.sweep(), digest(account)
        own = sum(name.startswith(prefix) for name in names)
        if own >= MAX_PER_ACCOUNT or len(names) >= MAX_IN_ALL:
            hint = "Wait until some are used or expire. The owner answers with `runward approve`."
            raise LimitExceededError("too many requests are already before the owner", hint)

    def waiting(self) -> list[Approval]:
        """Oldest first."""
        if not os.path.isdir(self._records.directory):
            return []
        with locked(self._lock):
            found = [self._get(name) for name in self._records.sweep()]
        waiting = [each for each in found if each is not None and each.state == "waiting"]
        return sorted(waiting, key=lambda approval: approval.created)

    def find(self, approval_id: str) -> Approval:
        for approval in self.waiting():
            if approval.id == approval_id:
                return approval
        raise _not_waiting(approval_id)

    def answer(self, approval: Approval, *, yes: bool, by: str) -> None:
        """The answer lasts as long again as the request could wait."""
        state: Literal["approved", "refused"] = "approved" if yes else "refused"
        with locked(self._lock):
            present = self._get(_name(approval.account, approval.request))
            if present is None or (present.id, present.state) != (approval.id, "waiting"):
                raise _not_waiting(approval.id)
            self._audit.write(
                account=approval.account,
                operation="answer",
                decision=state,
                approval_id=approval.id,
                by=by,
            )
            self._put(dataclasses.replace(approval, state=state))


def _name(account: str | None, request: Mapping[str, object]) -> str:
    return f"{digest(account)}-{digest(request)}"


def _not_waiting(approval_id: str) -> NotFoundError:
    hint = "It may have expired or been answered. `runward approve --list` shows those that wait."
    return NotFoundError(f"no request {approval_id!r:.80} is waiting", hint)
