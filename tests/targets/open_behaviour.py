"""What every kind of target does alike with a batch that is changed while it runs.

It is used as `behaviour.py` is.
"""

import asyncio

import pytest

import runward
import runward.aio
from support import eventually
from support.trees import gated
from targets.behaviour import counts


def running(batch, count):
    eventually(lambda: batch.status().running == count, 60)


class OpenBehaviour:
    def test_an_open_batch_waits_for_tasks_until_it_is_closed(self, sup, target):
        batch = sup.start_batch([], open=True, target=target)
        (first,) = batch.add(
            [{"command": "echo one", "name": "suite/1", "labels": {"z": 1, "a": []}}]
        )
        assert first.id == f"{batch.id}/suite/1"
        assert list(first.wait().labels.items()) == [("z", 1), ("a", [])]
        status = batch.wait(0.1)
        assert (status.state, status.open, status.command) == ("running", True, "echo one")

        second, third = batch.add([{"argv": ["false"], "depends_on": ["suite/1"]}, ["echo", "3"]])
        assert second.wait().exit_code == 1
        (skipped,) = batch.add([{"argv": ["true"], "depends_on": [1]}])
        assert not batch.close().open
        assert counts(batch.wait()) == {"succeeded": 2, "failed": 1, "skipped": 1}
        assert (third.output(), skipped.status().outcome) == (b"3\n", "skipped")
        assert [task.name for task in batch.results()] == ["suite/1", "1", "2", "3"]

        assert batch.close().state == "finished"
        with pytest.raises(runward.ConflictError, match="has finished"):
            batch.add([["true"]])

    def test_an_add_is_all_or_nothing_and_its_key_acts_once(self, sup, target):
        batch = sup.start_batch([{"argv": ["true"], "name": "a"}], open=True, target=target)
        good = {"argv": ["true"], "name": "b"}
        for bad, reason in [
            ({"name": "a"}, "both named"),
            ({"depends_on": ["nobody"]}, "not in the batch"),
            ({"name": "c", "depends_on": ["c"]}, "cycle"),
        ]:
            with pytest.raises(runward.InvalidArgumentError, match=reason):
                batch.add([good, {"argv": ["true"], **bad}], idempotency_key="key")
        assert batch.status().total == 1

        added = batch.add([good, ["true"]], idempotency_key="key")
        assert batch.add([good, ["true"]], idempotency_key="key") == added
        with pytest.raises(runward.ConflictError, match="other tasks"):
            batch.add([["false"]], idempotency_key="key")
        batch.add([], close=True)
        assert counts(batch.wait()) == {"succeeded": 3}
        assert batch.add([good, ["true"]], idempotency_key="key") == added

    def test_concurrency_is_paused_raised_and_lowered_and_ends_nothing(self, sup, target, tmp_path):
        batch = sup.start_batch([], open=True, concurrency=1, target=target)
        assert batch.set_concurrency(0).concurrency == 0
        tasks = batch.add([{"command": gated(tmp_path / str(n))} for n in range(4)], close=True)
        assert counts(batch.wait(0.3)) == {"queued": 4}

        tasks[3].set_priority(1)
        batch.set_concurrency(1)
        running(batch, 1)
        eventually(lambda: tasks[3].status().state == "running")
        assert tasks[3].status().priority == 1
        with pytest.raises(runward.ConflictError, match="left the queue"):
            tasks[3].set_priority(2)
        batch.set_concurrency(2)
        running(batch, 2)

        batch.set_concurrency(1)
        (tmp_path / "3").touch()
        assert tasks[3].wait().success
        assert counts(batch.wait(0.3)) == {"succeeded": 1, "running": 1, "queued": 2}
        for n in range(3):
            (tmp_path / str(n)).touch()
        assert counts(batch.wait()) == {"succeeded": 4}

    def test_a_stop_ends_an_open_batch_and_refuses_later_tasks(self, sup, target):
        batch = sup.start_batch([], open=True, target=target)
        assert batch.stop(60).status.outcome == "stopped"
        with pytest.raises(runward.ConflictError, match="stopped"):
            batch.add([["true"]])

    def test_a_retry_takes_some_tasks_new_settings_and_more_tasks(self, sup, target):
        slow = {"command": "sleep .3", "timeout_s": 0.01}
        batch = sup.start_batch([slow, ["false"], ["true"]], max_failures=2, target=target)
        batch.wait()
        status = batch.retry(tasks=[0, 2], timeout_s=0, concurrency=1, max_failures=1)
        assert status.concurrency == 1
        assert counts(batch.wait()) == {"succeeded": 2, "failed": 1}
        assert batch.task(1).status().attempt == 1

        assert batch.retry(tasks=[], open=True).open
        batch.add([["true"]], close=True)
        assert counts(batch.wait()) == {"succeeded": 3, "failed": 1}
        assert [task.attempt for task in batch.results("failed")] == [1]

    def test_async_code_feeds_a_batch_from_its_own_results(self, home, target):
        async def feed():
            async with runward.aio.Supervisor() as sup:
                first = {"argv": ["true"], "labels": {"depth": 0}}
                batch = await sup.start_batch([first], open=True, target=target)
                depths = []
                async for task in batch.as_completed():
                    depths.append(task.labels["depth"])
                    if len(depths) < 4:
                        await batch.add([{**first, "labels": {"depth": len(depths)}}])
                    else:
                        await batch.close()
                return depths

        assert asyncio.run(feed()) == [0, 1, 2, 3]


class SharingBehaviour:
    """For targets on which one keeper decides every start."""

    def test_an_async_loop_forgets_each_task_and_keeps_its_status(self, sup, target):
        async def count_up():
            async with runward.aio.Supervisor() as aio:
                batch, seen = await aio.start_batch([["echo", "0"]], open=True, target=target), []
                async with batch:
                    async for task in batch.as_completed(60, output=True, forget=True):
                        seen.append(int(task.stdout))
                        if len(seen) < 4:
                            await batch.add([["echo", str(len(seen))]], close=len(seen) == 3)
                return batch.id, seen

        batch_id, seen = asyncio.run(count_up())
        batch = sup.get_batch(batch_id, target=target)
        assert (seen, batch.status().outcome) == ([0, 1, 2, 3], "completed")
        assert all(task.success and task.output_pruned for task in batch.results())
        with pytest.raises(runward.OutputGapError, match="forgotten"):
            batch.task(0).output()

    def test_a_batch_stops_if_there_could_never_be_enough_free_memory(self, sup, target):
        assert sup.start_batch([["true"]] * 3, min_free_mb=1, target=target).wait().success
        status = sup.start_batch([["true"]] * 3, min_free_mb=10**9, target=target).wait()
        assert counts(status) == {"stopped": 3}
        assert "min_free_mb is 1000000000, and there is only" in status.error

    def test_a_pool_gives_each_running_task_a_value_alone(self, sup, target, tmp_path):
        line = "mkdir gpu$GPU && echo $GPU $RUNWARD_SLOT && sleep .0$((RANDOM%3)) && rmdir gpu$GPU"
        batch = sup.start_batch(
            [{"command": line}] * 20,
            pool={"GPU": ["a", "b"]},
            concurrency=5,
            cwd=tmp_path,
            target=target,
        )
        assert counts(batch.wait()) == {"succeeded": 20}
        assert {batch.task(n).output() for n in range(20)} == {b"a 1\n", b"b 2\n"}

    def test_a_name_stands_for_the_batch_while_it_is_the_newest(self, sup, target):
        batch = sup.start_batch([], open=True, name="sweep", target=target)
        assert sup.start_batch([], open=True, name="sweep", target=target) == batch
        with pytest.raises(runward.ConflictError, match=batch.id):
            sup.start_batch([["true"]], name="sweep", target=target)
        with pytest.raises(runward.ConflictError, match=batch.id):
            sup.start(["true"], name="sweep", target=target)

        sup.get_batch("sweep").add([{"argv": ["true"], "name": "../a b"}], close=True)
        assert sup.get("sweep/../a b").wait().run_id == f"{batch.id}/../a b"
        assert batch.wait().name == "sweep"
        newer = sup.start_batch([["true"]], name="sweep", target=target)
        assert sup.get_batch("sweep") == newer != batch
        newer.wait()
