"""Use that is easy to miss still counts against `max_cpu_s` and `max_memory_mb`."""

import sys

import pytest

BURN_IN_CHILDREN = """
import os, signal, sys, time
if sys.argv[1] == "ignored":
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for _ in range(20):
    reader, writer = os.pipe()
    if not os.fork():
        while time.process_time() < 0.2:
            pass
        os._exit(0)
    os.close(writer)
    os.read(reader, 1)
"""

AFTER_THE_MAIN_THREAD = """
import ctypes, threading, time
def hold():
    while open("/proc/self/stat").read().rpartition(") ")[2][0] != "Z":
        time.sleep(0.01)
    held = b"x" * (130 << 20)
    time.sleep(20)
    ctypes.CDLL(None)._exit(0)
threading.Thread(target=hold).start()
ctypes.CDLL(None).pthread_exit(None)
"""

IN_A_MEMFD = """
import ctypes, os, time
memory = ctypes.CDLL(None).memfd_create(b"held", 0)
for _ in range(130):
    os.write(memory, b"x" * (1 << 20))
time.sleep(20)
"""

IN_A_MAPPED_MEMFD = """
import ctypes, mmap, os, time
memory = ctypes.CDLL(None).memfd_create(b"held", 0)
os.ftruncate(memory, 60 << 20)
mapped = mmap.mmap(memory, 0)
for _ in range(60):
    mapped.write(b"x" * (1 << 20))
time.sleep(0.3)
"""


@pytest.mark.parametrize("children", ["unreaped", "ignored"])
def test_the_cpu_of_children_that_nobody_waits_for_counts(sup, children):
    done = sup.run([sys.executable, "-c", BURN_IN_CHILDREN, children], max_cpu_s=0.5)
    assert (done.outcome, done.signal) == ("limit", "SIGTERM")
    assert done.cpu_s >= 0.5


@pytest.mark.parametrize("code", [AFTER_THE_MAIN_THREAD, IN_A_MEMFD], ids=["thread", "memfd"])
def test_memory_that_the_process_table_does_not_show_counts(sup, code):
    done = sup.run([sys.executable, "-c", code], max_memory_mb=100)
    assert (done.outcome, done.signal) == ("limit", "SIGTERM")


def test_a_mapped_memfd_counts_once(sup):
    assert sup.run([sys.executable, "-c", IN_A_MAPPED_MEMFD], max_memory_mb=100).success


def test_a_peak_between_two_samples_is_over_the_limit_every_time(sup):
    brief = ["dd", "if=/dev/zero", "of=/dev/null", "bs=12M", "count=1"]
    batch = sup.start_batch([brief] * 20, max_memory_mb=10)
    batch.wait()
    endings = {(task.outcome, task.error.partition(":")[0]) for task in batch.results()}
    assert endings == {("limit", "max_memory_mb")}
    assert batch.status().failed == 20
