"""A batch that cannot start as many processes as it was asked to."""

import json


def test_every_task_succeeds_under_a_limit_on_processes(copy):
    script = """
resource.setrlimit(resource.RLIMIT_NPROC, (40, 40))
batch = sup.start_batch([["sleep", ".1"]] * 200, concurrency=int(sys.stdin.readline()))
status = batch.wait(50)
print(json.dumps([status.succeeded, {task.attempt for task in batch.results()} == {1}]))
"""
    # With 60, the runners alone could take every process.
    for concurrency in (30, 60):
        with copy.python(script, ordinary_user=True) as host:
            print(concurrency, file=host.stdin, flush=True)
            assert json.loads(host.stdout.read()) == [200, True]


def test_concurrency_recovers_with_no_task_ending_and_the_batch_says_what_happened(copy):
    script = """
import time
resource.setrlimit(resource.RLIMIT_NPROC, (40, 40))
others = [os.posix_spawn("/bin/sleep", ["sleep", "60"], {}) for _ in range(28)]
batch = sup.start_batch([["sleep", "60"]] * 12, concurrency=12)

def until(condition):
    deadline = time.monotonic() + 25
    while not condition(status := batch.status()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return status

held_back = until(lambda status: status.warnings)
for other in others:
    os.kill(other, 9)
    os.waitpid(other, 0)
started = lambda: sum(task.pid is not None for task in batch.results())
until(lambda status: started() == 12)
print(json.dumps([held_back.warnings, started(), batch.stop().status.stopped]))
"""
    with copy.python(script, ordinary_user=True) as host:
        (warning,), started, stopped = json.loads(host.stdout.read())
    assert "fewer tasks ran at once" in warning
    assert "Resource temporarily unavailable" in warning
    assert (started, stopped) == (12, 12)
