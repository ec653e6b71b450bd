"""A large binary `input`."""

import asyncio
import os
import subprocess
import time

import runward.aio
from harness import interleave, timed
from support import python

SIZE = 30 << 20
COUNT = ["wc", "-c"]


def test_input(figure, rounds, sup):
    data = os.urandom(SIZE)

    def ours():
        assert int(sup.run(COUNT, input=data).stdout) == SIZE

    def theirs():
        assert int(subprocess.check_output(COUNT, input=data)) == SIZE

    samples = interleave({"runward": timed(ours), "subprocess.run": timed(theirs)}, rounds(20))
    figure.ratio("30 MiB of binary input, against subprocess.run", samples, *samples, at_most=3)


def test_memory(figure):
    code = f"""
runner = sup.run({COUNT}, input=os.urandom({SIZE})).runner_pid
for pid in ("self", runner):
    print(open(f"/proc/{{pid}}/status").read().split("VmHWM:")[1].split()[0])
"""
    with python(code) as host:
        peaks = sum(map(int, host.stdout.read().split())) / 1024
    title = "Peak memory of the host, the runner and the input's copy"
    figure.value(title, peaks + (SIZE >> 20), "MiB", at_most=150)


def test_event_loop(figure):
    async def longest_pause(data):
        async with runward.aio.Supervisor() as sup:
            await sup.run(["true"])
            running, longest = asyncio.create_task(sup.run(COUNT, input=data)), 0
            while not running.done():
                began = time.perf_counter()
                await asyncio.sleep(0.001)
                longest = max(longest, time.perf_counter() - began)
            assert int(running.result().stdout) == SIZE
            return longest

    pause = asyncio.run(longest_pause(os.urandom(SIZE)))
    figure.value("Longest pause of the event loop meanwhile", pause * 1000, "ms")
