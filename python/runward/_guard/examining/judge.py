"""The verdict of the policy's rules on programs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, cast

from runward._base.ops import Op, blocking
from runward._guard.examining.action import without
from runward._guard.launch import Launch, launches_of
from runward._guard.policy import Policy, Verdict
from runward._targets.base import Target

if TYPE_CHECKING:
    from runward._model import wire

ALLOWED = Verdict("allow", "the default is allow")
#: To look at more than these is worth a thread's hand-over, to keep an event loop free.
QUICK_TASKS = 16


class Judge:
    def __init__(self, policy: Policy, variables: Sequence[str]) -> None:
        """`variables` are entries that all work inherits, over this process's own."""
        self._policy = policy
        paths = [entry.removeprefix("PATH=") for entry in variables if entry.startswith("PATH=")]
        path = paths[-1] if paths else os.environ.get("PATH")
        self._launches_of = partial(launches_of, inherited_path=path)

    def launch_of(self, target: Target, spec: wire.Spec) -> Launch:
        return self._launches_of([spec], {}, is_local=target.shares_files, with_arguments=True)[0]

    def on_programs(
        self, target: Target, specs: list[wire.Spec], defaults: wire.Spec, doubt: str | None = None
    ) -> Op[tuple[Verdict, int, list[wire.Spec]]]:
        """The verdict, the position of the spec that decided it, and the specs spelled out."""

        def judge() -> tuple[Verdict, int, list[wire.Spec]]:
            launches = self._launches_of(
                specs,
                defaults,
                is_local=target.shares_files,
                doubt=doubt,
                with_arguments=self._policy.judges_arguments,
            )
            verdict, position = self._policy.judge(launches, target.name)
            return verdict, position, list(map(_spelled_out, specs, launches))

        return judge() if len(specs) <= QUICK_TASKS else (yield from blocking(judge))


def _spelled_out(spec: wire.Spec, launch: Launch) -> wire.Spec:
    found = {"cwd": launch.directory or spec.get("cwd"), "program": launch.program}
    return cast("wire.Spec", without({**spec, **found}))


def naming_task(verdict: Verdict, name: object) -> Verdict:
    if verdict.decision == "allow":
        return verdict
    return verdict._replace(reason=f"for task {name}, {verdict.reason}")
