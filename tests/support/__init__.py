"""Helpers that the tests and the benchmarks share."""

import os
import subprocess
import sys
import time

#: The installed command.
RUNWARD = os.path.join(os.path.dirname(sys.executable), "runward")


def cli(*arguments, input=b"", code=0):
    done = subprocess.run([RUNWARD, *arguments], input=input, capture_output=True)
    assert done.returncode == code, done.stderr
    return done


def eventually(condition, timeout_s=15.0):
    """Returns the first true value of `condition`. For what has no event to wait on."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


def python(code, *args, **options):
    """Starts another host process, with `sup` open on the test's home and its stdout piped."""
    prelude = "import os, signal, sys, time, runward\nsup = runward.Supervisor()\n"
    argv = [sys.executable, "-u", "-c", prelude + code, *args]
    return subprocess.Popen(argv, **{"stdout": subprocess.PIPE, "text": True, **options})
