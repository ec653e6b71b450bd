"""`as_completed(forget=True)`: what goes from the disk, and what stays."""

import random
import threading

import pytest

import runward
from support import RUNWARD


def stored_bytes(home, batch):
    """The blocks of the files that hold the tasks' output and input."""
    directory = home / "batches" / batch.id
    paths = [*directory.glob("output/*.std???"), *directory.glob("secrets.jsonl")]
    return sum(path.stat().st_blocks * 512 for path in paths)


@pytest.mark.parametrize("retries", [0, 1])
def test_an_open_batch_takes_no_more_room_as_tasks_pass_through(sup, home, retries):
    """Most tasks take less than a block, which is the least that the kernel frees."""
    sizes, sums = random.Random(1), []
    line = 'cat; exit "$FAILS"'
    with sup.start_batch([], open=True, concurrency=2, retries=retries) as batch:
        for _ in range(3):
            inputs = [f"secret {'x' * sizes.randrange(3000)}" for _ in range(60)]
            first = batch.status().total
            batch.add(
                {"command": line, "input": text, "env": {"FAILS": str(len(text) % 2)}}
                for text in inputs
            )[-1].wait()
            sums.append(stored_bytes(home, batch))

            tasks = batch.as_completed(30, output=True, forget=True)
            outputs = {task.index: task.stdout for _, task in zip(inputs, tasks, strict=False)}
            assert outputs == {first + at: text.encode() for at, text in enumerate(inputs)}
            with pytest.raises(TimeoutError):
                next(batch.as_completed(0, forget=True))

            # Each file keeps the block in which it ends, and the filesystem's map of it.
            assert stored_bytes(home, batch) <= 3 * 2 * 4096 < 150_000 < sums[-1]
        files = [path for path in home.rglob("*") if path.is_file()]
        assert [path for path in files if b"secret x" in path.read_bytes()] == []


def test_tasks_are_forgotten_while_the_loop_waits(sup):
    with sup.start_batch([["echo", "first"]], open=True) as batch:
        watcher = "until ! $RUNWARD logs $TASK; do sleep 0.1; done"

        seen = []
        for task in batch.as_completed(30, forget=True):
            seen.append(task.success)
            if task.index == 0:
                env = {"RUNWARD": str(RUNWARD), "TASK": task.id}
                batch.add([{"command": watcher, "env": env, "timeout_s": 25}], close=True)
        assert seen == [True, True]
        assert batch.task(0).status().output_pruned


def test_the_task_in_hand_and_its_neighbours_outlast_an_error(sup):
    batch = sup.start_batch([["printf", f"{n}\\0\\0"] for n in range(4)], concurrency=1)
    batch.wait()
    assert next(batch.as_completed(forget=True)).index == 0
    with pytest.raises(KeyError), batch:
        for _ in batch.as_completed(forget=True):
            raise KeyError

    again = sup.get_batch(batch.id).as_completed(output=True, forget=True)
    assert [task.stdout for task in again] == [b"%d\0\0" % n for n in (1, 2, 3)]
    assert list(sup.get_batch(batch.id).as_completed(forget=True)) == []


def test_leaving_the_block_forgets_what_a_loop_has_given(sup):
    with sup.start_batch([["echo", "a"], ["echo", "b"]], concurrency=1) as batch:
        batch.wait()
        next(batch.as_completed(forget=True))
    assert [task.output_pruned for task in batch.results()] == [True, None]
    assert batch.task(1).output() == b"b\n"


def test_a_running_task_loses_nothing(sup, tmp_path):
    tasks = [
        {"command": "echo early"},
        {"command": "echo late; until [ -e go ]; do sleep .02; done"},
    ]
    with sup.start_batch(tasks, concurrency=1, cwd=tmp_path, timeout_s=30) as batch:
        batch.task(1).wait(30, until_output="late")
        with pytest.raises(TimeoutError, match="1 running"):
            list(batch.as_completed(0, forget=True))
        (tmp_path / "go").touch()
        assert [task.stdout for task in batch.as_completed(output=True, forget=True)] == [b"late\n"]


def test_a_retry_never_runs_a_task_without_its_input(sup):
    tasks = [{"command": "cat; false", "input": "gone"}, {"command": "echo again; false"}]
    batch = sup.start_batch(tasks)
    assert len(list(batch.as_completed(forget=True))) == 2
    with pytest.raises(runward.ConflictError, match="task 0 has been forgotten"):
        batch.retry()

    batch.retry(tasks=["1"])
    (task,) = batch.as_completed(output=True, forget=True)
    assert (task.index, task.attempt, task.stdout) == (1, 2, b"again\n")


def test_a_reader_never_takes_a_hole_for_output(sup):
    size, wrong = 2 << 20, []
    batch = sup.start_batch([{"command": f"yes | head -c {size}"}] * 4)
    batch.wait()
    runs = [batch.task(n) for n in range(4)]

    def read_until_gone(run):
        try:
            while not wrong:
                wrong.extend({run.output() == b"y\n" * (size // 2)} - {True})
        except (runward.OutputGapError, runward.ConflictError):
            pass

    readers = [threading.Thread(target=read_until_gone, args=[run], daemon=True) for run in runs]
    for reader in readers:
        reader.start()
    list(batch.as_completed(forget=True))
    for reader in readers:
        reader.join(30)
    assert (wrong, [reader for reader in readers if reader.is_alive()]) == ([], [])
