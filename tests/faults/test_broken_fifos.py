"""Kernels whose FIFOs stay hung up, or never report it. The switch makes listeners behave so."""

import os
import signal

import pytest

from support import eventually, processes, python
from support.trees import gated

WAITER = """
run, cpu_s, began = sup.get(sys.argv[1]), time.process_time(), time.monotonic()
run.wait(0.5)
print((time.process_time() - cpu_s) / (time.monotonic() - began))
print(run.wait(50, until_output="news").woke_on)
print(run.wait(50).outcome)
"""


@pytest.fixture(params=["stuck", "silent"])
def broken(request, home):
    """The environment of a host on such a kernel."""
    return os.environ | {"RUNWARD_FORCE_FIFO": request.param}


def test_a_wait_neither_spins_nor_oversleeps(sup, broken, tmp_path):
    run = sup.start(f"{gated(tmp_path / 'go')}; echo news; sleep 30", shell=True)
    with python(WAITER, run.id, env=broken) as waiter:
        assert float(waiter.stdout.readline()) < 0.2
        (tmp_path / "go").touch()
        assert waiter.stdout.readline() == "output\n"
        assert run.status().state == "running"
        os.kill(run.status().runner_pid, signal.SIGKILL)
        assert waiter.stdout.readline() == "lost\n"


def test_a_queued_runner_neither_spins_nor_oversleeps(sup, broken):
    sup.set_max_running(1)
    first = sup.start(["sleep", "30"])
    with python("print(sup.start(['true']).id)", env=broken) as starter:
        queued = sup.get(starter.stdout.read().strip())
    assert queued.wait(0.5).state == "queued"
    user_ticks, system_ticks = processes.stat(queued.status().runner_pid)[11:13]
    assert int(user_ticks) + int(system_ticks) < 10

    sup.set_max_running(2)
    assert queued.wait(20).success
    assert first.stop().was_running


def test_a_batch_that_is_held_by_the_limit_sees_it_raised(sup, broken):
    sup.set_max_running(1)
    code = "print(sup.start_batch([['sleep', '30'], ['true']], concurrency=2, max_failures=1).id)"
    with python(code, env=broken) as starter:
        batch_id = starter.stdout.read().strip()
    first, second = (sup.get(f"{batch_id}/{index}") for index in range(2))
    eventually(lambda: first.status().state == "running")
    assert second.wait(0.2).state == "queued"

    sup.set_max_running(2)
    assert second.wait(20).success
    assert first.stop().was_running
