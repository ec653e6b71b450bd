"""A foreground run never outlives the call that was interrupted, however early."""

import asyncio
import itertools
import sys

import pytest

import runward
import runward.aio

SLEEP = ["sleep", "20"]


class InterruptAt:
    """Raises `KeyboardInterrupt` at the Nth point where Python could, or at the final sleep."""

    def __init__(self, point):
        self.left = point
        self.is_waiting = self.has_reached_the_sleep = False

    def __call__(self, frame, event, argument):
        self.is_waiting |= frame.f_code.co_name == "_wait"
        self.has_reached_the_sleep = self.is_waiting and frame.f_code.co_name == "_poll"
        self.left -= event in ("call", "c_return")
        if self.left < 0 or self.has_reached_the_sleep:
            sys.setprofile(None)
            raise KeyboardInterrupt


def test_an_interrupt_at_any_point_of_a_run_leaves_nothing_going(sup):
    for point in itertools.count():
        interrupt = InterruptAt(point)
        with pytest.raises(KeyboardInterrupt):
            sys.setprofile(interrupt)
            sup.run(SLEEP, lifetime="detached")
        # A request that was still on its way would have arrived before this one's answer.
        sup.start(["true"]).wait()
        assert (point, list(sup.list(state="unfinished"))) == (point, [])
        if interrupt.has_reached_the_sleep:
            break
    assert sum(status.outcome == "stopped" for status in sup.list(limit=1000)) > 20


@pytest.mark.parametrize("turns", range(1, 5))
def test_a_cancellation_at_any_await_of_a_first_run_leaves_nothing_going(turns):
    async def main():
        async with runward.aio.Supervisor() as sup:
            running = asyncio.create_task(sup.run(SLEEP, lifetime="detached"))
            for _ in range(turns):
                await asyncio.sleep(0)
            running.cancel()
            await asyncio.wait([running])
            assert [status.outcome for status in await sup.list()] == ["stopped"]

    asyncio.run(main())
