"""The standard `subprocess`, with each program a run: recorded, and stopped as a whole tree.

The exceptions and constants are the standard module's own. Results and exceptions have `run_id`.
"""

from __future__ import annotations

import subprocess as standard
from subprocess import (
    DEVNULL,
    PIPE,
    STDOUT,
    CalledProcessError,
    SubprocessError,
    TimeoutExpired,
    list2cmdline,
)
from typing import Any, AnyStr

from runward.subprocess._launch import close
from runward.subprocess._popen import Popen, TimedPopen

__all__ = [
    "DEVNULL",
    "PIPE",
    "STDOUT",
    "CalledProcessError",
    "CompletedProcess",
    "Popen",
    "SubprocessError",
    "TimeoutExpired",
    "call",
    "check_call",
    "check_output",
    "close",
    "getoutput",
    "getstatusoutput",
    "list2cmdline",
    "run",
]


class CompletedProcess(standard.CompletedProcess[AnyStr]):
    #: None for one that was made by hand, as in a mock.
    run_id: str | None = None

    def check_returncode(self) -> None:
        try:
            super().check_returncode()
        except CalledProcessError as failure:
            vars(failure)["run_id"] = self.run_id
            raise


def run(
    *arguments: Any,
    input: str | bytes | None = None,
    capture_output: bool = False,
    timeout: float | None = None,
    check: bool = False,
    **options: Any,
) -> CompletedProcess[Any]:
    """As `subprocess.run`. A time-out or an interrupt ends the whole tree before it is raised."""
    if input is not None:
        _pipe(options, "stdin", "input")
    if capture_output:
        _pipe(options, "stdout", "capture_output")
        _pipe(options, "stderr", "capture_output")

    with TimedPopen(timeout, arguments, options) as process, process.killed_on_error():
        stdout, stderr = process.communicate(input, timeout)

    done = CompletedProcess(process.args, process.returncode, stdout, stderr)
    done.run_id = process.run_id
    if check:
        done.check_returncode()
    return done


def _pipe(options: dict[str, Any], stream: str, needed_by: str) -> None:
    if options.get(stream) is not None:
        raise ValueError(f"{stream} cannot be given together with {needed_by}")
    options[stream] = PIPE


def _call(*arguments: Any, timeout: float | None = None, **options: Any) -> CompletedProcess[Any]:
    with TimedPopen(timeout, arguments, options) as process, process.killed_on_error():
        done: CompletedProcess[Any] = CompletedProcess(process.args, process.wait(timeout))
    done.run_id = process.run_id
    return done


def call(*arguments: Any, **options: Any) -> int:
    return _call(*arguments, **options).returncode


def check_call(*arguments: Any, **options: Any) -> int:
    _call(*arguments, **options).check_returncode()
    return 0


def check_output(*arguments: Any, **options: Any) -> Any:
    if refused := options.keys() & {"stdout", "check"}:
        raise ValueError(f"check_output sets {refused.pop()} itself")
    if options.get("input", "") is None:
        is_text = any(map(options.get, ("text", "universal_newlines", "encoding", "errors")))
        options["input"] = "" if is_text else b""
    return run(*arguments, stdout=PIPE, check=True, **options).stdout


def getstatusoutput(
    cmd: str | bytes, *, encoding: str | None = None, errors: str | None = None
) -> tuple[int, str]:
    decoding = {"text": True, "encoding": encoding, "errors": errors}
    options: dict[str, Any] = {"shell": True, "stdout": PIPE, "stderr": STDOUT, **decoding}
    done = run(cmd, **options)
    return done.returncode, done.stdout.removesuffix("\n")


def getoutput(cmd: str | bytes, *, encoding: str | None = None, errors: str | None = None) -> str:
    return getstatusoutput(cmd, encoding=encoding, errors=errors)[1]
