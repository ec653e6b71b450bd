"""Other ways to run `count` copies of `ARGV`, `at_once` at a time. Each returns its seconds."""

import asyncio
import contextlib
import json
import os
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import timed
from support import eventually

#: GNU `true` loads its locale if it has exactly one argument, and `xargs` has to pass one.
ARGV = ["/bin/true", "a", "b"]


def capture():
    subprocess.run(ARGV, capture_output=True, start_new_session=True, check=True)


def bare_loop(directory):
    program = directory / "floor"
    subprocess.run(["cc", "-O2", "-o", program, Path(__file__).with_name("floor.c")], check=True)
    return lambda count, at_once: _call([program, str(count), str(at_once), *ARGV])


def _call(argv, **options):
    return timed(lambda: subprocess.run(argv, check=True, stdout=subprocess.DEVNULL, **options))()


def _last_words(count):
    return f"{ARGV[-1]}\n".encode() * count


def xargs(count, at_once):
    return _call(["xargs", f"-P{at_once}", "-n1", *ARGV[:-1]], input=_last_words(count))


def parallel(count, at_once):
    argv = ["parallel", "--plain", "--will-cite", f"-j{at_once}", *ARGV[:-1]]
    return _call(argv, input=_last_words(count))


def rush(count, at_once):
    argv = ["rush", f"-j{at_once}", " ".join([*ARGV[:-1], "{}"])]
    return _call(argv, input=_last_words(count))


def threads(count, at_once):
    with ThreadPoolExecutor(at_once) as pool:
        return timed(lambda: list(pool.map(lambda _: capture(), range(count))))()


async def capture_async():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(*ARGV, start_new_session=True, **pipes)
    await process.communicate()
    assert process.returncode == 0


def event_loop(count, at_once):
    async def lane():
        for _ in range(count // at_once):
            await capture_async()

    async def lanes():
        await asyncio.gather(*(lane() for _ in range(at_once)))

    return timed(lambda: asyncio.run(lanes()))()


def _enqueue(add, count, wait, environment):
    # From a shell, as its users would, so that Python's own spawning is not charged to it.
    script = f"for _ in $(seq {count}); do {add} {' '.join(ARGV)}; done; {wait}"
    return _call(["sh", "-ec", script], env=environment)


@contextlib.contextmanager
def task_spooler(directory):
    environment = os.environ | {"TS_SOCKET": f"{directory}/tsp", "TMPDIR": str(directory)}

    def run(count, at_once):
        _call(["tsp", "-S", str(at_once)], env=environment)
        return _enqueue("tsp", count, "tsp -w", environment)

    try:
        yield run
    finally:
        _call(["tsp", "-K"], env=environment)


@contextlib.contextmanager
def pueue(directory):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
    environment["HOME"] = str(directory)

    def run(count, at_once):
        _call(["pueue", "clean"], env=environment)
        _call(["pueue", "parallel", str(at_once)], env=environment)
        return _enqueue("pueue add --", count, "pueue wait -q", environment)

    def answers():
        return not subprocess.run(
            ["pueue", "status"], env=environment, capture_output=True
        ).returncode

    with subprocess.Popen(["pueued"], env=environment, stdout=subprocess.DEVNULL) as daemon:
        try:
            eventually(answers)
            yield run
        finally:
            daemon.terminate()


@contextlib.contextmanager
def hyperqueue(directory):
    script = Path(__file__).with_name("hyperqueue_peer.py")
    argv = ["unshare", "--net", "--uts", "--map-root-user", sys.executable, script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(argv, cwd=directory, text=True, **pipes) as server:

        def run(count, at_once):
            print(json.dumps([ARGV, count, at_once]), file=server.stdin, flush=True)
            return float(server.stdout.readline())

        yield run


def is_installed(program):
    if not (found := shutil.which(program)):
        warnings.warn(f"{program} is not installed, so it is left out", stacklevel=2)
    return found
