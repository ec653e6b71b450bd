"""A keeper loses its lock a moment before its runners lose their parent."""

import ctypes
import fcntl
import struct
from pathlib import Path

import pytest

from runward import _native
from support import eventually, processes

SYS_PIDFD_GETFD = 438


def release_lock_of(keeper):
    """Makes that moment last, through a copy of the keeper's own descriptor."""
    links = Path(f"/proc/{keeper}/fd").iterdir()
    number = next(int(link.name) for link in links if link.resolve().name == "roster")
    with open(_native.open_pidfd(keeper), "rb") as pidfd:
        copy = ctypes.CDLL(None).syscall(SYS_PIDFD_GETFD, pidfd.fileno(), number, 0)
    if copy < 0:
        pytest.skip("another process's descriptors cannot be copied here")
    with open(copy, "rb") as roster:
        fcntl.fcntl(roster, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_UNLCK, 0, 0, 1, 0))


def test_a_task_that_has_read_lost_never_starts(sup, tmp_path):
    started = tmp_path / "started"
    tasks = [{"argv": ["cat"], "stdin": "pipe"}, ["touch", str(started)]]
    batch = sup.start_batch(tasks, concurrency=1, timeout_s=30)
    eventually(lambda: batch.task(0).status().pid)
    keeper = batch.status().keeper_pid
    try:
        release_lock_of(keeper)
        assert batch.task(1).status().outcome == "lost"
    finally:
        batch.task(0).send(eof=True)

    eventually(lambda: not processes.is_alive(keeper))
    assert not started.exists()
    assert [task.outcome for task in batch.results()] == ["exited", "lost"]
