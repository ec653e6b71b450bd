"""The faults, where each applies, and how a case is written."""

from typing import NamedTuple

#: Made by the tracer, at a system call.
AT_CALLS = {
    "kill": "SIGKILL before the call",
    "kill-after": "SIGKILL as the call returns, before any write to shared memory",
    "freeze": "held before the call until all the others have gone as far as they can",
    "stall": "held for long enough that a start is sent elsewhere",
    "sigstop": "SIGSTOP to a runner, which the sweep never continues",
    "sigusr1": "SIGUSR1 to a runner",
    "emptied": "every file in the state directory's `live` is emptied",
    "full": "the disk is full from this call until the caller ends",
    "short": "the write stores half of its bytes",
    "torn": "the write stores half of its bytes, and then SIGKILL",
}
#: Made inside the caller, at a step of a Python call.
IN_PYTHON = {
    "interrupt": "KeyboardInterrupt, wherever the interpreter could raise one",
    "cancel": "an async call is cancelled while it waits",
    "cancel-late": "an async call is cancelled just as what it waited for arrives",
}
KINDS = AT_CALLS | IN_PYTHON
#: With no other faults than these, a scenario must go exactly as it does with none.
HARMLESS = {"freeze", "stall", "sigstop", "sigusr1"}
#: Left out unless a scenario asks for them: each is slow, or would repeat itself.
OPTIONAL = {"stall", "sigusr1", "emptied"}


class Fault(NamedTuple):
    kind: str
    #: `PROCESS:STEP:N` is the Nth time that this process takes this step. `+N` is the Nth change
    #: that a keeper or a runner makes after the fault before this one.
    point: str

    @property
    def role(self):
        return self.point.partition(":")[0].rstrip("0123456789")

    def __str__(self):
        return f"{self.kind}@{self.point}"


class Case(NamedTuple):
    scenario: str
    faults: tuple[Fault, ...] = ()

    @classmethod
    def parse(cls, text):
        scenario, *written = text.split(",")
        faults = tuple(Fault(*each.partition("@")[::2]) for each in written)
        if not all(fault.kind in KINDS for fault in faults):
            raise ValueError(text)
        return cls(scenario, faults)

    def __str__(self):
        return ",".join([self.scenario, *map(str, self.faults)])


def kinds_at(call, role, *, shares_memory, is_starting):
    """The faults that can lead to something new at this call."""
    applies = {
        "freeze": True,
        # Dying before a call that changes nothing is the same as dying before the next that does.
        "kill": call.changes or call.label == "exit",
        "kill-after": call.changes and shares_memory,
        "stall": call.changes and is_starting and role != "caller",
        "sigstop": call.changes and role == "runner",
        "sigusr1": call.changes and role == "runner",
        "emptied": call.changes,
        "full": call.room is not None,
        "short": call.length > 1,
        "torn": call.length > 1,
    }
    return [kind for kind, holds in applies.items() if holds]
