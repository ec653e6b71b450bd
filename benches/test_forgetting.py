"""An open batch that forgets its tasks: what it still takes for each, on disk and in memory.

`RUNWARD_BENCH_TASKS=100000` sets the number of tasks.
"""

import os
import sys
import time

import pytest

import peers
from harness import proc_field

TASKS = int(os.environ.get("RUNWARD_BENCH_TASKS", "3000"))
TASKS_AN_ADD = 200
PROGRAM = f"# {'x' * 4000}\nprint('y' * 4000)"
KINDS = {
    "/bin/true": ({"argv": peers.ARGV}, {}),
    "a warm task with 4 KB in and out": (
        {"argv": [sys.executable, "main.py"], "files": {"main.py": PROGRAM}},
        {"warm": True},
    ),
}


def bytes_now(home, keeper):
    found = [path.lstat() for path in (home / "batches").rglob("*")]
    return {
        "Disk": sum(each.st_blocks * 512 for each in found),
        "The caller's memory": proc_field("self/status", "RssAnon") * 1024,
        "The keeper's memory": proc_field(f"{keeper}/status", "RssAnon") * 1024,
    }


@pytest.mark.parametrize("kind", KINDS)
def test_growth(figure, sup, home, kind):
    task, options = KINDS[kind]
    adds = [[task] * TASKS_AN_ADD] * (TASKS // TASKS_AN_ADD)
    total, began = len(adds) * TASKS_AN_ADD, time.perf_counter()
    samples = []

    with sup.start_batch(adds.pop(), open=True, concurrency=2, **options) as batch:
        keeper = batch.status().keeper_pid
        for taken in range(TASKS_AN_ADD, total + 1, TASKS_AN_ADD):
            if adds:
                batch.add(adds.pop())
            results = batch.as_completed(output=True, forget=True)
            assert all(next(results).success for _ in range(TASKS_AN_ADD))
            samples.append((taken, bytes_now(home, keeper)))
    seconds = time.perf_counter() - began

    # The first tasks fill buffers and caches, which do not grow further.
    (early, before), (late, after) = samples[len(samples) // 4], samples[-3]
    for name in before:
        growth = (after[name] - before[name]) / (late - early)
        figure.value(f"{name} for each forgotten task: {kind}", growth, "bytes")
    figure.value(f"Time for each forgotten task: {kind}", seconds / total * 1000, "ms")
