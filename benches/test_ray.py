"""A batch on a two-node Ray cluster, beside the same batch here and one Ray task a command."""

import os
import subprocess
import time

import pytest

from harness import interleave, timed
from support.ray_cluster import RayCluster

TASKS = 10_000
ARGV = ["/bin/true"]
CPUS = len(os.sched_getaffinity(0))

#: For each number that it reads, it runs so many commands and prints a line.
A_TASK_A_COMMAND = f"""
import subprocess, sys, ray
ray.init(sys.argv[1], log_to_driver=False, logging_level="ERROR")
run = ray.remote(max_retries=0)(lambda: subprocess.run({ARGV}, capture_output=True).returncode)
for line in sys.stdin:
    print(sum(code == 0 for code in ray.get([run.remote() for _ in range(int(line))])), flush=True)
"""


@pytest.fixture
def cluster(home):
    """The machine's CPUs, split between two nodes."""
    with RayCluster(max(CPUS // 2, 1), max(CPUS - CPUS // 2, 1)) as started:
        started.allow(home)
        yield started


def test_short_tasks(cluster, sup, figure, rounds):
    def batch_on(target):
        assert sup.start_batch([ARGV] * TASKS, target=target).wait().succeeded == TASKS

    def a_task_a_command():
        print(TASKS, file=plain.stdin, flush=True)
        assert int(plain.stdout.readline()) == TASKS

    cold_s = timed(lambda: sup.start_batch([ARGV] * CPUS, target="cluster").wait())()
    figure.value("Ray: a first small batch, which starts the driver and the actors", cold_s, "s")
    argv = [cluster.python, "-P", "-c", A_TASK_A_COMMAND, cluster.address]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(argv, cwd=cluster.home, **pipes) as plain:
        contenders = {
            "runward on Ray": timed(lambda: batch_on("cluster")),
            "runward, local": timed(lambda: batch_on("local")),
            "one Ray task a command": timed(a_task_a_command),
        }
        samples = interleave(contenders, rounds(5))
    title = f"Ray: throughput of {TASKS:,} short tasks, over that of"
    figure.ratio(
        f"{title} a local batch", samples, "runward, local", "runward on Ray", at_least=0.6
    )
    figure.ratio(
        f"{title} one Ray task a command",
        samples,
        "one Ray task a command",
        "runward on Ray",
        at_least=3,
    )


def coordinator_work(cluster, sup, tasks, concurrency):
    """Its CPU seconds, the tasks that ended and the chunks handed out, once it had warmed up."""
    batch = sup.start_batch(tasks, target="cluster", concurrency=concurrency)
    journal = cluster.state_directory / "head/batches" / batch.id / "journal.jsonl"

    def reading(once_ended):
        while batch.status().succeeded < once_ended:
            time.sleep(0.05)
        (pid,) = cluster.actors("Coordinator")
        # The kernel's id for the CPU clock of a whole process.
        cpu_s, lines = time.clock_gettime(~pid << 3 | 2), journal.read_bytes()
        return cpu_s, lines.count(b'"ended"'), lines.count(b'"handed"')

    before, after = reading(len(tasks) // 10), reading(len(tasks))
    return [late - early for early, late in zip(before, after, strict=True)]


def test_what_the_coordinator_spends(cluster, sup, figure, rounds):
    """Quick tasks travel hundreds to a chunk and slow ones nearly alone: two equations."""
    quick_s, quick_tasks, quick_chunks = coordinator_work(
        cluster, sup, [ARGV] * rounds(5 * TASKS), CPUS
    )
    slow_s, slow_tasks, slow_chunks = coordinator_work(
        cluster, sup, [["sleep", "0.1"]] * rounds(2000), 16
    )
    determinant = quick_tasks * slow_chunks - slow_tasks * quick_chunks
    task_s = (quick_s * slow_chunks - slow_s * quick_chunks) / determinant
    chunk_s = (quick_tasks * slow_s - slow_tasks * quick_s) / determinant
    figure.value("Ray: the coordinator's CPU time for a task", task_s * 1e6, "µs")
    figure.value("Ray: the coordinator's CPU time for a chunk", chunk_s * 1e6, "µs")
    figure.value("Ray: short tasks in a chunk", quick_tasks / quick_chunks, "tasks")
