"""Output that a command was asked for and that is gone, which the command must not hide."""

from __future__ import annotations

import click

from runward._client.hints import why_missing
from runward._model.results import Status
from runward.cli import common

#: The exit code of `logs` and `results`. It is neither grep's "no match" nor a bad flag.
INCOMPLETE = 3
#: A pruned batch has a gap for each of its tasks, so only the first few are described.
_MAX_DESCRIBED = 10

partial_option = click.option(
    "--partial", is_flag=True, help="Succeed with what is stored, even if some output is gone."
)


class _Tally:
    gaps: int = 0
    is_tolerated: bool = False


#: A process carries out one command.
_tally = _Tally()


def tolerate() -> None:
    """Gaps are still described, but do not fail this command."""
    _tally.is_tolerated = True


def count() -> None:
    """For a gap that the output itself describes."""
    _tally.gaps += 1


def report(run: Status, stream: str, size: int) -> None:
    count()
    if _tally.gaps <= _MAX_DESCRIBED:
        common.note(
            f"{size:,} bytes of the {stream} of {run.id} are missing here: {why_missing(run)}"
        )
    elif _tally.gaps == _MAX_DESCRIBED + 1:
        common.note("more output is missing, and is not listed")


def is_failure() -> bool:
    return _tally.gaps > 0 and not _tally.is_tolerated


def fail_if_any() -> None:
    """Ends a command that has `--partial`, once it has printed all that is stored."""
    if is_failure():
        common.note("the output is incomplete; --partial accepts what is stored")
        raise SystemExit(INCOMPLETE)


def amend(code: int) -> int:
    """For a command that exits as its work did: success must also mean that no output is lost."""
    if code == 0 and is_failure():
        common.note("the work succeeded, but its output above is incomplete")
        return common.OWN_FAILURE
    return code
