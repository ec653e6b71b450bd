"""What a request would do, as the owner and the audit log are told of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from runward._guard.policy import Verdict

if TYPE_CHECKING:
    from runward._model import wire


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


def without(fields: Mapping[str, object], *names: str) -> dict[str, object]:
    return {
        name: value for name, value in fields.items() if name not in names and value is not None
    }


def program_of(status: wire.Status, *more: str) -> wire.Spec:
    program = {name: status.get(name) or None for name in ("argv", "command", "cwd", *more)}
    return cast("wire.Spec", without(program))
