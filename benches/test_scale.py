"""Many stored runs, and many idle ones."""

import json
import time

import pytest

import peers
import runward
from harness import each_timed, interleave, proc_field
from support import processes
from support.installation import Installation

KERNEL_MEMORY = ("KernelStack", "PageTables", "Slab")
START_IDLE_RUNS = """
runs = [sup.start(["sleep", "600"]) for _ in range(int(sys.argv[1]))]
print([run.status().runner_pid for run in runs])
sys.stdin.readline()
assert all(run.stop().acknowledged for run in runs)
"""


def test_a_large_store(figure, rounds, tmp_path):
    counts = {"100,000 runs": 100_000, "1,000 runs": 1000}
    stores = {name: runward.Supervisor(tmp_path / str(count)) for name, count in counts.items()}

    def start(sup):
        return lambda: sup.start(peers.ARGV).wait()

    for name, sup in stores.items():
        each_timed(start(sup), rounds(counts[name]))()
    listings = interleave({name: each_timed(sup.list, 20) for name, sup in stores.items()}, 20)
    starts = interleave({name: each_timed(start(sup), 20) for name, sup in stores.items()}, 20)
    for sup in stores.values():
        sup.close()
    figure.ratio("Newest 50 of 100,000 runs, against 1,000", listings, *stores, at_most=2)
    figure.ratio("A start among 100,000 runs, against 1,000", starts, *stores, at_most=2)


def kernel_kib():
    return sum(proc_field("meminfo", name) for name in KERNEL_MEMORY)


def wake_ups(pids):
    counters = ("voluntary_ctxt_switches", "nonvoluntary_ctxt_switches")
    return sum(proc_field(f"{pid}/status", name) for pid in pids for name in counters)


@pytest.mark.parametrize(("count", "goal"), [(1000, 300), (5000, 200)])
def test_idle_runs(figure, count, goal):
    # What the last benchmark left is still being freed.
    time.sleep(3)
    with Installation() as copy:
        before = kernel_kib()
        with copy.python(START_IDLE_RUNS, str(count), ordinary_user=True) as host:
            runners = json.loads(host.stdout.readline())
            ours = {*runners, *map(processes.parent_of, runners)}
            time.sleep(1)
            kernel, woken = kernel_kib() - before, wake_ups(ours)
            shares = sum(proc_field(f"{pid}/smaps_rollup", "Pss") for pid in ours)
            time.sleep(3)
            woken = wake_ups(ours) - woken
        assert host.returncode == 0
    figure.value(f"PSS for each of {count:,} idle runs", shares / count, "KiB", at_most=goal)
    title = f"Kernel memory for each of {count:,}, the program's included"
    figure.value(title, kernel / count, "KiB")
    figure.value(f"Wake-ups of {count:,} idle runners in 3 s", woken, "in all", at_most=0)
