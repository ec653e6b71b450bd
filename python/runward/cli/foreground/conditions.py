"""Waiting for a run's `--until-*` condition, and the exit code for how that wait ended."""

from __future__ import annotations

import sys

from runward._base.ops import Op
from runward._client import hints
from runward._client.output import last_lines
from runward._client.routing import Client, Given, Ref, expect
from runward._client.waiting import has_printed, wait_for
from runward._model.fields import WAITING
from runward._model.results import BatchStatus, State, Status
from runward.cli import common
from runward.cli.foreground import exit_codes
from runward.cli.render import wording


def await_condition(client: Client, run: Status, waits: Given) -> Op[tuple[Status, int]]:
    """The status, and an exit code that is 0 only if what was awaited came about."""
    status = expect(Status, (yield from wait_for(client, Ref.of(run), WAITING.pick(waits))))
    exit_codes.warn(status)
    return status, (yield from judge_wait(client, status, waits))


def judge_wait(client: Client, status: Status, waits: Given) -> Op[int]:
    """The exit code for a wait that ended with this status."""
    if status.woke_on == "awaits_change":
        common.note(wording.sentence(status))
        return status.previous_exit_code or common.OWN_FAILURE
    if status.woke_on not in (None, "finished", "timeout"):
        return 0
    if not status.success:
        report_wait(status)
        if "until_ready" in waits:
            for line in (yield from last_lines(client, Ref.of(status))).splitlines():
                print(f"  | {common.visible(line.expandtabs())}", file=sys.stderr)
        return exit_codes.exit_code(status)
    if "until_quiet_s" in waits or waits.keys().isdisjoint(
        ("until_output", "until_port", "until_ready")
    ):
        return 0

    if "until_output" in waits:
        if (yield from has_printed(client, status, waits["until_output"], waits.get("cursor"))):
            return 0
        for hint in hints.about_gaps(status):
            common.note(hint)
    common.note(f"{wording.sentence(status)}, and the condition was never met")
    return common.OWN_FAILURE


def report_wait(status: Status | BatchStatus) -> None:
    if status.state is State.FINISHED:
        common.note(wording.sentence(status))
    else:
        why = f"; {status.error}" if isinstance(status, Status) and status.error else ""
        common.note(f"the wait ran out: {status.id} is still {status.state}{why}")
