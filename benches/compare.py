"""Two installations of runward side by side, such as a change and the commit before it.

    python benches/compare.py BEFORE/bin/python AFTER/bin/python [WORK...]

Each is driven by a process of its own, and the two take turns on the same work.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from harness import each_timed, interleave, summarise, timed

TRUE = ["/bin/true", "a", "b"]
TASKS = 3000
ROUNDS = 20


def a_run(sup):
    return each_timed(lambda: sup.run(TRUE, check=True), 200)()


def stops(sup, argv):
    def once():
        run = sup.start(argv)
        # So that the programs have loaded and the machine is idle again.
        time.sleep(0.01)
        return timed(run.stop)()

    return [once() for _ in range(30)]


def a_stop(sup):
    return stops(sup, ["sleep", "60"])


def a_stop_of_a_pipeline(sup):
    return stops(sup, ["bash", "-c", "sleep 60 | cat"])


def a_task_of_a_batch(sup):
    def batch():
        assert sup.start_batch([TRUE] * TASKS, concurrency=2).wait().succeeded == TASKS

    return timed(batch)() / TASKS


def the_run_command(sup):
    command = [Path(sys.executable).with_name("runward"), "run", "--", "true"]
    return each_timed(lambda: subprocess.run(command, check=True, stdin=subprocess.DEVNULL), 4)()


WORK = {
    work.__name__: work
    for work in (a_run, a_stop, a_stop_of_a_pipeline, a_task_of_a_batch, the_run_command)
}


def serve():
    """Does the work that each line of input names, and prints its samples."""
    import runward

    with tempfile.TemporaryDirectory() as home:
        os.environ["RUNWARD_HOME"] = home
        with runward.Supervisor() as sup:
            for line in sys.stdin:
                print(json.dumps(WORK[line.strip()](sup)), flush=True)


def ask(worker, name):
    print(name, file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def compare(before, after, *chosen):
    start = partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with start([before, __file__]) as old, start([after, __file__]) as new:
        for name in chosen or WORK:
            contenders = {"before": partial(ask, old, name), "after": partial(ask, new, name)}
            samples = interleave(contenders, ROUNDS)
            then, now = (summarise(samples[each])["median"] * 1000 for each in contenders)
            title = name.replace("_", " ")
            print(f"{title:<20} before {then:8.3f} ms   after {now:8.3f} ms   {now / then:.3f} x")


if __name__ == "__main__":
    if sys.argv[1:]:
        compare(*sys.argv[1:])
    else:
        serve()
