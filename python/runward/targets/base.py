"""The interface of a target.

Every operation takes a scope and a request and gives a reply, all three plain JSON-like data
(`bytes` values apart), so that a remote target can carry them unchanged. Requests have been
checked by `runward._requests`. Statuses are in the core's wire form.

The scope has `workspace`, `account` (None for the owner, who sees all) and `strict` (work in
another workspace is not found). In a request, `id` names a run, a task or a batch.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar, Literal, TypeAlias

from runward._ops import Json, Op

Operation: TypeAlias = Literal[
    "describe", "start", "start_batch", "retry", "wait", "stop", "read", "read_bytes",
    "send", "list", "tasks", "processes", "limit",
]  # fmt: skip


class Target(ABC):
    kind: ClassVar[str]
    #: What `lifetime` defaults to in the foreground. Only local work can follow its starter.
    foreground_lifetime: ClassVar[str] = "detached"
    name: str

    @abstractmethod
    def call(self, operation: Operation, scope: Json, request: Json) -> Op[Json]:
        """Carries out one operation. `LocalTarget` documents each one's request and reply."""

    @abstractmethod
    def close(self) -> None:
        """Lets go of idle processes and connections. It stops no work, and calls may follow."""
