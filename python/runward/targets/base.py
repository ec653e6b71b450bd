"""The interface of a target. Its requests have been checked by `runward._service`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

from runward._ops import Op
from runward.targets.operations import WAIT, Operation, Reply, Request

if TYPE_CHECKING:
    from runward import _wire as wire


class Target(ABC):
    kind: ClassVar[str]
    #: What `lifetime` defaults to in the foreground. Only local work can follow its starter.
    foreground_lifetime: ClassVar[str] = "detached"
    name: str

    @abstractmethod
    def call(
        self, operation: Operation[Request, Reply], scope: wire.Scope, request: Request
    ) -> Op[Reply]:
        """Carries out one operation."""

    def status(self, scope: wire.Scope, reference: str) -> Op[wire.Status]:
        request: wire.Wait = {"id": reference, "wait_s": 0}
        return (yield from self.call(WAIT, scope, request))["status"]

    @abstractmethod
    def close(self) -> None:
        """Lets go of idle processes and connections. It stops no work, and calls may follow."""
