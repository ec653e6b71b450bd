"""What a batch's task costs, and that neither it nor a stop depends on the batch's size."""

import contextlib
import os
import subprocess
import time

import peers
from harness import each_timed, interleave, proc_field, timed
from support import eventually

SLEEPER = ["sleep", "120"]


def supervised(sup, task=peers.ARGV, **options):
    def run(count, at_once):
        def action():
            batch = sup.start_batch([task] * count, concurrency=at_once, **options)
            assert batch.wait().succeeded == count

        return timed(action)()

    return run


def per_task(run, count):
    return lambda: run(count, 2) / count


def test_against_xargs_and_the_floor(figure, rounds, sup, tmp_path):
    ours = {
        "argv": supervised(sup),
        "a plain command": supervised(sup, {"command": " ".join(peers.ARGV)}),
        "argv with max_failures": supervised(sup, max_failures=10),
    }
    runs = {**ours, "xargs": peers.xargs, "bare loop": peers.bare_loop(tmp_path)}
    samples = interleave({name: per_task(run, 10_000) for name, run in runs.items()}, rounds(9))
    for name in ours:
        pair = {each: samples[each] for each in ("xargs", name)}
        figure.ratio(f"Batch of {name}: throughput to xargs -P2", pair, *pair, at_least=1.55)
    for name, title in (
        ("xargs", "The bare loop: throughput to xargs -P2"),
        ("argv", "Cost a task, against the bare loop"),
    ):
        pair = {each: samples[each] for each in (name, "bare loop")}
        figure.ratio(title, pair, *pair)


def test_checksums_of_many_files(figure, rounds, sup, tmp_path):
    """Files of 1 KiB to 1 MiB, most of them small. Each contender keeps all the output."""
    files = [str(tmp_path / f"file{number}") for number in range(3000)]
    for number, name in enumerate(files):
        with open(name, "wb") as file:
            file.write(os.urandom(1024 << min(10, (number & -number).bit_length())))

    def ours():
        batch = sup.start_batch([{"command": f"sha256sum {name}"} for name in files], concurrency=2)
        assert batch.wait().succeeded == len(files)

    def xargs():
        with open(tmp_path / "sums", "wb") as sums:
            argv = ["xargs", "-P2", "-n1", "sha256sum"]
            subprocess.run(argv, input="\n".join(files).encode(), stdout=sums, check=True)

    samples = interleave({"xargs": timed(xargs), "runward": timed(ours)}, rounds(5))
    figure.ratio("sha256sum of 3,000 files: throughput to xargs -P2", samples, *samples)


def test_against_every_peer(figure, rounds, sup, tmp_path):
    contenders = {
        "runward": per_task(supervised(sup), 2000),
        "bare loop": per_task(peers.bare_loop(tmp_path), 2000),
        "xargs": per_task(peers.xargs, 2000),
        "subprocess": per_task(peers.threads, 2000),
        "asyncio": per_task(peers.event_loop, 2000),
    }
    with contextlib.ExitStack() as servers:
        contenders["HyperQueue"] = per_task(servers.enter_context(peers.hyperqueue(tmp_path)), 2000)
        if peers.is_installed("rush"):
            contenders["rush"] = per_task(peers.rush, 1000)
        if peers.is_installed("parallel"):
            contenders["GNU parallel"] = per_task(peers.parallel, 1000)
        if peers.is_installed("tsp"):
            queue = servers.enter_context(peers.task_spooler(tmp_path))
            contenders["task-spooler"] = per_task(queue, 500)
        if peers.is_installed("pueue"):
            contenders["pueue"] = per_task(servers.enter_context(peers.pueue(tmp_path)), 40)
        samples = interleave(contenders, rounds(5), warm_up=0)
    figure.ratio("Cost a task beside every peer", samples, "runward", "bare loop")


def test_the_cost_of_a_task_is_flat(figure, rounds, sup):
    sizes = {f"{count:,} tasks": per_task(supervised(sup), count) for count in (100_000, 10_000)}
    samples = interleave(sizes, rounds(3), warm_up=0)
    figure.ratio("Cost a task at 100,000, against 10,000", samples, *sizes, at_most=1.1)


def saturated(sup, queued, running):
    batch = sup.start_batch([SLEEPER] * running + [peers.ARGV] * queued, concurrency=running)
    eventually(lambda: batch.task(running - 1).status().state == "running", 60)
    return batch


def test_a_stop_ignores_the_queue(figure, rounds, sup):
    def stop(queued):
        batch = saturated(sup, queued, 64)
        time.sleep(0.3)
        began = time.perf_counter()
        assert batch.stop().status.stopped == queued + 64
        return time.perf_counter() - began

    contenders = {"100,000 queued": lambda: stop(100_000), "none queued": lambda: stop(0)}
    samples = interleave(contenders, rounds(15))
    title = "Stop of 64 running and 100,000 queued, against none queued"
    figure.ratio(title, samples, *contenders, at_most=1.5)


def test_a_million_queued(figure, rounds, sup):
    batches = {f"{count:,} tasks": saturated(sup, count - 2, 2) for count in (1_000_000, 1000)}
    statuses = {name: each_timed(batch.status, 100) for name, batch in batches.items()}
    samples = interleave(statuses, rounds(20))
    peak = proc_field(f"{batches['1,000,000 tasks'].status().keeper_pid}/status", "VmHWM")
    assert all(batch.stop().acknowledged for batch in batches.values())
    figure.value("Peak memory of the keeper of 1,000,000 tasks", peak / 1024, "MiB", at_most=200)
    figure.ratio("Status of 1,000,000 tasks, against 1,000", samples, *batches, at_most=2)
