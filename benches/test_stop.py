"""What a stop costs, until it is acknowledged."""

import os
import signal
import subprocess
import time

import runward
from harness import interleave, timed
from support import processes

SLEEPER = ["sleep", "60"]


def await_sleep(pid):
    while processes.stat(pid)[0] != "S":
        time.sleep(0.0002)
    # For both contenders alike, so that each begins on an idle machine.
    time.sleep(0.002)


def ready_to_stop(sup):
    run = sup.start(SLEEPER)
    await_sleep(run.status().pid)
    return run


def stop(run):
    assert run.stop().acknowledged


def killpg_and_wait():
    process = subprocess.Popen(SLEEPER, start_new_session=True)
    await_sleep(process.pid)
    began = time.perf_counter()
    os.killpg(process.pid, signal.SIGTERM)
    process.wait()
    return time.perf_counter() - began


def test_kill(benchmark, figure, rounds, sup):
    theirs = []

    def set_up():
        theirs.append(killpg_and_wait())
        return [ready_to_stop(sup)], {}

    benchmark.pedantic(stop, setup=set_up, rounds=rounds(1000), warmup_rounds=5)
    samples = {"runward": benchmark.stats.stats.data, "killpg and wait": theirs[5:]}
    figure.ratio("Stop until acknowledged, against killpg and wait", samples, *samples, at_most=2)


def test_kill_by_another_client(figure, rounds, sup):
    with runward.Supervisor() as other:

        def ours():
            run = other.get(sup.start(SLEEPER).id)
            await_sleep(run.status().pid)
            return timed(lambda: stop(run))()

        samples = interleave({"runward": ours, "killpg and wait": killpg_and_wait}, rounds(1000), 5)
    figure.ratio("Stop by another client, against killpg and wait", samples, *samples, at_most=2.3)


def test_a_stop_among_strangers(figure, rounds, sup):
    def stops():
        runs = (ready_to_stop(sup) for _ in range(100))
        return [timed(lambda run=run: stop(run))() for run in runs]

    def among_strangers():
        strangers = [os.posix_spawnp("sleep", ["sleep", "300"], {}) for _ in range(5000)]
        try:
            await_sleep(strangers[-1])
            return stops()
        finally:
            for pid in strangers:
                os.kill(pid, signal.SIGKILL)
            for pid in strangers:
                os.waitpid(pid, 0)
            # The kernel frees them after they have been reaped.
            time.sleep(1)

    contenders = {"5,000 unrelated processes": among_strangers, "none": stops}
    samples = interleave(contenders, rounds(5), warm_up=0)
    figure.ratio("Stop among 5,000 unrelated processes, against none", samples, *samples, at_most=1)
