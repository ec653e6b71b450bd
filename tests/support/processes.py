"""The process table, read independently of the code under test."""

import contextlib
import ctypes
import os
import signal
import time
from collections import defaultdict

_PR_SET_CHILD_SUBREAPER = 36
# Called by number, because conda's Python is built without them.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434


def adopt_orphans():
    """After this, whatever we start stays our descendant, however it detaches."""
    assert ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def _system_call(*arguments):
    result = ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def open_pidfd(pid):
    return _system_call(_PIDFD_OPEN, pid, 0)


def signal_pidfd(pidfd, number):
    _system_call(_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


def stat(pid):
    """The fields of /proc/PID/stat from the state on, or None."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].decode().split() or None
    except OSError:
        return None


def is_alive(pid):
    """False for a zombie, which `kill(pid, 0)` would count."""
    fields = stat(pid)
    return fields is not None and (fields[0] not in "ZX" or int(fields[17]) > 1)


def parent_of(pid):
    return int(stat(pid)[1])


def command_line(pid):
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            return file.read().replace(b"\0", b" ").decode(errors="replace").strip()
    except OSError:
        return ""


def descendants(root=None, spared=()):
    """The live descendants of `root` (by default this process), but for the spared subtrees."""
    children = defaultdict(list)
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        if pid not in spared and (fields := stat(pid)):
            children[int(fields[1])].append(pid)
    found = list(children[root or os.getpid()])
    for pid in found:
        found.extend(children[pid])
    return {pid for pid in found if is_alive(pid)}


def reap_zombies():
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def end_leaks(spared=(), patience_s=10.0):
    """Waits for our descendants to end. Kills those that do not, and returns their commands."""
    deadline = time.monotonic() + patience_s
    while (left := descendants(spared=spared)) and time.monotonic() < deadline:
        time.sleep(0.005)
    leaked = [f"{pid}: {command_line(pid)}" for pid in left]
    while left and time.monotonic() < deadline + 5:
        for pid in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        left = descendants(spared=spared)
    reap_zombies()
    return leaked
