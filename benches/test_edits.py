"""From a save to the new attempt's start, in a project of 50,000 files, beside watchfiles."""

import contextlib
import itertools
import os
import select
import shlex
import statistics
import subprocess
import sys
import time

import pytest

from harness import interleave, proc_field

DIRECTORIES, FILES_IN_EACH = 2500, 20
#: Each start writes one byte to a FIFO, so both contenders are timed by the same signal.
PROGRAM = "printf x > {}; exec sleep 600"


class Project:
    def __init__(self, directory):
        self.root, fifo = directory / "project", directory / "starts"
        self.files = []
        for number in range(DIRECTORIES):
            folder = self.root / "app" / f"part{number // 50}" / f"module{number}"
            folder.mkdir(parents=True)
            self.files += [folder / f"file{each}.py" for each in range(FILES_IN_EACH)]
        for file in self.files:
            file.touch()
        self._to_save = itertools.cycle(self.files[::997])

        os.mkfifo(fifo)
        self.starts = os.open(fifo, os.O_RDWR)
        self.argv = ["sh", "-c", PROGRAM.format(shlex.quote(str(fifo)))]

    def await_start(self):
        assert select.select([self.starts], [], [], 60)[0], "it did not start"
        assert os.read(self.starts, 100) == b"x", "it started more than once"

    def save(self):
        time.sleep(0.3)
        began = time.perf_counter()
        next(self._to_save).write_text(f"saved = {began}\n")
        self.await_start()
        return time.perf_counter() - began


@pytest.fixture
def project(tmp_path):
    """Makes a project of that name."""
    with contextlib.ExitStack() as stack:

        def make(name):
            made = Project(tmp_path / name)
            stack.callback(os.close, made.starts)
            return made

        yield make


@contextlib.contextmanager
def under_watchfiles(project):
    words = ["--filter", "python", "--target-type", "command", shlex.join(project.argv), "app"]
    argv = [sys.executable, "-m", "watchfiles", *words]
    with subprocess.Popen(argv, cwd=project.root, stderr=subprocess.DEVNULL) as peer:
        try:
            project.await_start()
            # It starts the program first, and does not say when it has begun to watch.
            time.sleep(5)
            yield peer
        finally:
            peer.terminate()


def wake_ups(pid):
    threads = os.listdir(f"/proc/{pid}/task")
    return sum(proc_field(f"{pid}/task/{id}/status", "voluntary_ctxt_switches") for id in threads)


def test_from_a_save_to_the_next_start(sup, project, figure, rounds):
    ours, theirs = project("ours"), project("theirs")
    began = time.perf_counter()
    run = sup.start(ours.argv, cwd=ours.root, watch=["app/**/*.py"], timeout_s=600)
    ours.await_start()
    first_start_s = time.perf_counter() - began
    runner = run.status().runner_pid

    with under_watchfiles(theirs):
        samples = interleave({"runward": ours.save, "watchfiles": theirs.save}, rounds(20))
    time.sleep(1)
    before = wake_ups(runner)
    time.sleep(5)
    woken = wake_ups(runner) - before
    memory_kib = proc_field(f"{runner}/status", "RssAnon")
    run.stop()

    title = "From a save to the next start, with 50,000 files"
    figure.value(title, 1000 * statistics.median(samples["runward"]), "ms", at_most=100)
    figure.ratio(f"{title}, beside watchfiles", samples, "runward", "watchfiles", at_most=1)
    figure.value("Wake-ups in 5 s of watching 50,000 files", woken, "wake-ups", at_most=0)
    figure.value("The first start of a run that watches 50,000 files", 1000 * first_start_s, "ms")
    figure.value("A runner's own memory while it watches 50,000 files", memory_kib, "KiB")
