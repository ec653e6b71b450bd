"""With too few descriptors or processes, a call is refused or works. It never half works."""

import json

import pytest

from support import eventually, processes

#: Tries a run and a batch with `n` of something, for each n, and then with plenty.
SWEEP = """
def attempt(start, name, lift):
    try:
        work = start(["/bin/mkdir", name])
    except runward.Error as error:
        return [error.code, str(error)]
    finally:
        lift()
    status = work.wait(20)
    return [status.outcome, status.error]

def batch_of(argv):
    return sup.start_batch([argv])

def sweep(restrict, amounts):
    for amount in amounts:
        for kind, start in (("run", sup.start), ("batch", batch_of)):
            answer = attempt(start, f"{kind}{amount}", restrict(amount))
            print(json.dumps([kind, *answer, os.path.exists(f"{kind}{amount}")]))
            sup.close()
            sys.stdin.readline()
"""
FEW_LEFT = """
resource.setrlimit(resource.RLIMIT_NOFILE, (100, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
def restrict(amount):
    hoard = []
    try:
        while True:
            hoard.append(os.dup(0))
    except OSError:
        os.closerange(100 - amount, 100)
    return lambda: [os.close(each) for each in hoard if each < 100 - amount]
sweep(restrict, range(10))
"""
FEW_PROCESSES = """
limits = resource.getrlimit(resource.RLIMIT_NPROC)
def restrict(amount):
    resource.setrlimit(resource.RLIMIT_NPROC, (amount, limits[1]))
    return lambda: resource.setrlimit(resource.RLIMIT_NPROC, limits)
sweep(restrict, [1, 2, 3, 4, 5, limits[0]])
"""
#: A hard limit binds the keeper and the runners too, and cannot be lifted again.
FEW_FOR_ANYONE = """
def restrict(amount):
    resource.setrlimit(resource.RLIMIT_NOFILE, (amount, amount))
    return lambda: None
sweep(restrict, [33, 32, 31, 10])
"""


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (FEW_LEFT, "Too many open files"),
        (FEW_FOR_ANYONE, "at least 32 open files"),
        (FEW_PROCESSES, "Resource temporarily unavailable"),
    ],
    ids=["the host's descriptors", "everyone's descriptors", "processes"],
)
def test_each_amount_gives_a_result_or_names_the_cause(copy, script, cause):
    seen = set()
    with copy.python(SWEEP + script, ordinary_user=True) as host:
        for line in host.stdout:
            kind, answer, error, ran = json.loads(line)
            succeeded = answer in ("exited", "completed")
            seen.add((kind, succeeded))
            assert ran == succeeded
            if not succeeded and answer != "failed":
                assert answer in ("limit_exceeded", "exec_failed", "stopped")
                assert cause in error
            # Zombies count against the limit on processes.
            eventually(lambda: processes.descendants() == {host.pid})
            processes.reap_zombies()
            print(file=host.stdin, flush=True)
    assert host.returncode == 0
    assert len(seen) == 4


def test_a_batch_goes_on_with_the_runners_that_it_can_get(copy):
    script = """
resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
print(sup.start_batch([["sleep", ".05"]] * 60, concurrency=60).wait(30).succeeded)
"""
    with copy.python(script, ordinary_user=True) as host:
        assert host.stdout.read() == "60\n"


def test_a_program_that_uses_up_the_processes_can_be_stopped(copy):
    script = """
resource.setrlimit(resource.RLIMIT_NPROC, (40, 40))
run = sup.start("for _ in $(seq 60); do setsid sleep 30 & done; wait", shell=True)
run.wait(20, until_output="fork")
stop = run.stop(kill_after_s=0.2)
print(stop.acknowledged, stop.status.tree_clean)
"""
    with copy.python(script, ordinary_user=True) as host:
        assert host.stdout.read() == "True True\n"


def test_the_least_descriptors_are_enough_for_the_most_demanding_run(copy):
    script = """
resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
sup.run(["true"])
command = "(trap '' TERM; setsid sleep 30 & wait) & echo ready >&2; echo ready; wait"
for stdin in ("pipe", "pty"):
    run = sup.start(command, shell=True, stdin=stdin, max_memory_mb=500, name=stdin)
    run.wait(20, until_output="ready")
    print(run.stop(kill_after_s=0.1).status.tree_clean)
"""
    with copy.python(script, ordinary_user=True) as host:
        assert host.stdout.read() == "True\nTrue\n"
