"""The table of operations: all that a target can be asked, and what each asking entails.

The guard, the registry, SSH and Ray decide by these properties, and each default is the safe one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeGuard, TypeVar

from runward._model.checks import OWNED

if TYPE_CHECKING:
    from runward._model import wire

Request = TypeVar("Request", bound=Mapping[str, Any])
Reply = TypeVar("Reply", bound=Mapping[str, Any])

OPERATIONS: dict[str, Operation[Any, Any]] = {}


class Operation(Generic[Request, Reply]):
    def __init__(
        self,
        name: str,
        *,
        mutates: bool = True,
        follows_default: bool = False,
        resend: Literal["never", "as_is", "by_id", "by_key"] = "never",
        doubt: str = "It may have taken effect on {}: look before sending it again.",
        specs: Callable[[Request], Iterable[wire.Spec]] = lambda request: (),
        timer: str = "",
        is_large: bool = False,
        on_ray: bool = False,
    ) -> None:
        self.name = name
        #: The guard judges and logs it, and a server sees it through even if its caller has gone.
        self.mutates = mutates
        #: It neither runs nor ends a program, so it needs no rule of its own in the guard.
        self.follows_default = follows_default
        #: What makes it safe to send again after a silence: that a repeat does no harm, that the
        #: request has the id of the work it makes, or a key, which is made up if it has none.
        self.resend = resend
        #: Every mapping of run fields in a request.
        self.specs = specs
        #: The request's key for how long it may take, which a second sending has less of.
        self.timer = timer
        #: Encoding a request may take too long for an event loop.
        self.is_large = is_large
        self.on_ray = on_ray
        self.makes_work = resend == "by_id"
        self._doubt = doubt if mutates else ""
        OPERATIONS[name] = self

    def matches(self, request: object, operation: object) -> TypeGuard[Request]:
        """Whether `operation` is this one, which tells a type checker what `request` is."""
        return operation is self

    def doubt_about(self, request: Request) -> str:
        """What to tell a caller whose request was sent, and has had no answer."""
        if not self.makes_work:
            return self._doubt.format(request.get("id"))
        remedy = (
            "repeat the call with its key"
            if request.get("key")
            else "look that up before starting it again"
        )
        return f"It may have started, or may yet start, as {request['id']}: {remedy}."

    def asks_for_owner(self, request: Request) -> bool:
        lifetimes = (spec.get("lifetime") for spec in self.specs(request))
        return not OWNED.isdisjoint([request.get("lifetime"), *lifetimes])


def _query(name: str, timer: str = "") -> Operation[Any, Any]:
    return Operation(name, mutates=False, resend="as_is", timer=timer, on_ray=True)


DESCRIBE: Operation[wire.Empty, wire.Description] = _query("describe")
WAIT: Operation[wire.Wait, wire.WaitReply] = _query("wait", timer="wait_s")
READ: Operation[wire.Read, wire.ReadReply] = _query("read")
READ_BYTES: Operation[wire.ReadBytes, wire.BytesReply] = _query("read_bytes")
LIST: Operation[wire.List, wire.ListReply] = _query("list")
TASKS: Operation[wire.Tasks, wire.TasksReply] = _query("tasks")
PROCESSES: Operation[wire.About, wire.ProcessesReply] = _query("processes")
DETAILS: Operation[wire.Details, wire.DetailsReply] = Operation(
    "details", mutates=False, resend="as_is"
)
READ_LINES: Operation[wire.ReadLines, wire.LinesReply] = Operation(
    "read_lines", mutates=False, resend="as_is"
)
COMPARE: Operation[wire.Compare, wire.CompareReply] = Operation(
    "compare",
    mutates=False,
    resend="as_is",
    specs=lambda request: request.get("tasks", ()),
    is_large=True,
    on_ray=True,
)
#: It only settles which ports these names will get, as a later start would.
RESERVE_PORTS: Operation[wire.ReservePorts, wire.PortsReply] = Operation(
    "reserve_ports", mutates=False, resend="as_is"
)

START: Operation[wire.Start, wire.StatusReply] = Operation(
    "start", resend="by_id", specs=lambda request: [request["spec"]]
)
START_BATCH: Operation[wire.StartBatch, wire.StatusReply] = Operation(
    "start_batch",
    resend="by_id",
    specs=lambda request: [request["options"]["defaults"], *request["tasks"]],
    is_large=True,
    on_ray=True,
)
ADD: Operation[wire.Add, wire.AddReply] = Operation(
    "add",
    resend="by_key",
    doubt="The tasks may have been added to {}: look at its total, or repeat it with its key.",
    specs=lambda request: request["tasks"],
    is_large=True,
    on_ray=True,
)
TUNE: Operation[wire.Tune, wire.StatusReply] = Operation(
    "tune",
    follows_default=True,
    resend="as_is",
    doubt="The change may not have reached {}: send it again.",
    on_ray=True,
)
FORGET: Operation[wire.Forget, wire.Empty] = Operation(
    "forget", resend="as_is", doubt="The tasks that {} had given may have been forgotten."
)
RETRY: Operation[wire.Retry, wire.StatusReply] = Operation(
    "retry", resend="by_key", doubt="{} may have been reopened.", on_ray=True
)
STOP: Operation[wire.Stop, wire.StopReply] = Operation(
    "stop",
    resend="by_key",
    doubt="The stop may not have reached {}: send it again.",
    timer="grace_s",
    on_ray=True,
)
RESTART: Operation[wire.Restart, wire.RestartReply] = Operation(
    "restart", doubt="{} may have been restarted: look at its attempt.", timer="grace_s"
)
SEND: Operation[wire.Send, wire.SendReply] = Operation(
    "send",
    doubt="The input may have reached {}: read its output before sending it again.",
    on_ray=True,
)
LIMIT: Operation[wire.Limit, wire.Limit] = Operation(
    "limit", follows_default=True, resend="as_is", doubt="", on_ray=True
)
