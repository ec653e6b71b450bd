"""`runward approve`: the owner's answer to requests that the policy holds back."""

from __future__ import annotations

import json
import sys

import click

from runward import _native
from runward._errors import DeniedError, InvalidArgumentError, NotFoundError
from runward._settings import resolve_home
from runward.cli import common
from runward.guard.approvals import Approval, Approvals


@click.command()
@click.argument("approval_id", metavar="[ID]", required=False)
@click.option("--yes", is_flag=True, help="Approve ID without a prompt.")
@click.option("--no", is_flag=True, help="Refuse ID without a prompt.")
@click.option("--list", "only_list", is_flag=True, help="Show what waits, and ask nothing.")
@common.json_option
def approve(approval_id: str | None, yes: bool, no: bool, only_list: bool, as_json: bool) -> None:
    """Answer requests that wait for the owner.

    After a yes, the same call from the same account works once.
    """
    if yes + no + only_list > 1:
        raise click.UsageError("Give only one of --yes, --no and --list.")
    if (yes or no) and approval_id is None:
        raise click.UsageError("--yes and --no answer one request: give its ID.")
    if _native.is_supervised():
        hint = "Use a terminal that runward did not start."
        raise DeniedError("a supervised run may not answer for the owner", hint)

    approvals = Approvals(resolve_home(None))
    chosen = approvals.waiting() if approval_id is None else [approvals.find(approval_id)]
    if yes or no:
        approvals.answer(chosen[0], yes=yes, by="owner")
        if as_json:
            common.print_json({**chosen[0].to_json(), "approved": yes})
        else:
            _show(chosen[0])
            _report(chosen[0], yes)
    elif as_json:
        common.print_json([approval.to_json() for approval in chosen])
    elif not chosen:
        print("Nothing waits for approval.")
    else:
        for approval in chosen:
            _show(approval)
            if not only_list:
                _ask(approvals, approval)


def _show(approval: Approval) -> None:
    print(approval.describe(with_env_values=True), end="\n\n")


def _report(approval: Approval, yes: bool) -> None:
    print(f"{approval.id} is {'approved for one call' if yes else 'refused'}.")


def _ask(approvals: Approvals, approval: Approval) -> None:
    while True:
        print(f"Approve {approval.id}? [y]es, [n]o, or Enter to leave it: ", end="", flush=True)
        if not (line := sys.stdin.readline()):
            print()
            hint = f"Answer with `runward approve {approval.id} --yes`, or --no."
            raise InvalidArgumentError("standard input ended before an answer", hint)
        answer = line.strip().lower()
        if not answer:
            return
        if answer in ("y", "yes", "n", "no"):
            break
        print(f"{json.dumps(answer)} is no answer.")
    try:
        approvals.answer(approval, yes=answer[0] == "y", by="owner")
    except NotFoundError as error:
        common.print_error(error)
        raise click.exceptions.Exit(1) from None
    _report(approval, answer[0] == "y")
