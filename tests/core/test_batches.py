"""Batches: order, dependencies, retries, stops and crashes."""

import os
import random
import signal
import subprocess
from collections import Counter

import pytest

import runward
from runward._base.ops import run_blocking
from runward._client.listing import page_of_tasks
from support import RUNWARD, eventually, processes, python
from support.trees import await_sleepers, gated, survivors

COUNTS = ("queued", "running", "succeeded", "failed", "stopped", "skipped", "lost")
SLEEP = ["sleep", "30"]


def counts(status):
    assert sum(getattr(status, name) for name in COUNTS) == status.total
    return {name: getattr(status, name) for name in COUNTS if getattr(status, name)}


def outcomes(batch):
    return [task.outcome for task in batch.results()]


def running(batch, name):
    task = batch.task(name)
    return eventually(lambda: task.status().pid and task.status())


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "log"
    path.touch()
    return path


def test_each_task_has_its_own_result_and_output(each_sup):
    tasks = [{"command": f"seq {n * 40}; echo {n} >&2; exit {n % 3}"} for n in range(30)]
    batch = each_sup.start_batch(tasks, concurrency=3, max_output_bytes=2000)
    status = batch.wait()
    assert (status.outcome, counts(status)) == ("failed", {"succeeded": 10, "failed": 20})
    for n, task in enumerate(batch.results()):
        whole = b"".join(b"%d\n" % line for line in range(1, n * 40 + 1))
        kept = whole if len(whole) <= 2000 else whole[:1000] + whole[-1000:]
        run = each_sup.get(f"{batch.id}/{n}")
        assert (task.exit_code, run.output("stderr")) == (n % 3, b"%d\n" % n)
        assert run.output(partial=True) == kept


def test_tasks_start_in_order_and_within_the_concurrency(sup):
    batch = sup.start_batch([["sleep", "0.03"]] * 20, concurrency=3)
    batch.wait()
    tasks = list(batch.results())
    assert max(sum(o.started_at <= t.started_at < o.ended_at for o in tasks) for t in tasks) <= 3
    serial = sup.start_batch([["true"]] * 20, concurrency=1)
    assert [task.index for task in serial.as_completed()] == list(range(20))


def test_a_task_overrides_the_batchs_defaults(sup, tmp_path):
    (tmp_path / "sub").mkdir()
    show = "echo $A $B $(basename $PWD)"
    tasks = [{"command": show}, {"command": show, "env": {"B": "own"}, "cwd": "sub"}]
    tasks += [{"argv": SLEEP, "timeout_s": 0.1}]
    tasks += [{"command": "sleep 30 & exit", "leftovers": "kill"}]
    batch = sup.start_batch(tasks, cwd=tmp_path, env={"A": "a", "B": "b"}, timeout_s=20)
    assert batch.wait().failed == 1
    assert batch.task(0).output().decode() == f"a b {tmp_path.name}\n"
    assert batch.task(1).output() == b"a own sub\n"
    assert (batch.task(2).status().outcome, batch.task(3).status().leftovers_killed) == (
        "timeout",
        1,
    )


def test_a_failure_skips_its_dependants_and_no_others(sup, log):
    graph = {
        "link": ["compile"],
        "compile": [],
        "bad": [],
        "test": ["bad", "link"],
        "ship": ["test"],
    }
    tasks = [
        {"name": name, "command": f"echo {name} >> {log}; [ {name} != bad ]", "depends_on": needs}
        for name, needs in graph.items()
    ]
    batch = sup.start_batch(tasks, concurrency=1)
    assert counts(batch.wait()) == {"succeeded": 2, "failed": 1, "skipped": 2}
    assert log.read_text().split() == ["compile", "link", "bad"]
    assert '"bad"' in batch.task("test").status().error


@pytest.mark.parametrize(
    ("tasks", "words"),
    [
        ([{"name": "a"}, {"name": "a"}], 'both named "a"'),
        ([{"name": "1"}, {}], 'both named "1"'),
        ([{}, {"name": "b", "depends_on": ["ghost"]}], '"b" depends on "ghost"'),
        ([{"depends_on": ["x"]}, {"name": "x", "depends_on": ["x"]}], '"x" is on a cycle'),
        ([{}, {"name": "b", "timeout_s": -1}], "task 'b': timeout_s"),
        ([{}, {"comand": "x"}], "task 1: unknown argument 'comand'"),
        ([{"workspace": "other"}], "whole batch"),
    ],
)
def test_a_bad_plan_names_the_task_and_starts_nothing(sup, home, log, tasks, words):
    with pytest.raises(runward.InvalidArgumentError, match=words):
        sup.start_batch([{"command": f"echo ran >> {log}", **task} for task in tasks])
    assert (log.read_text(), sup.list_batches(), list(home.glob("batches/*"))) == ("", [], [])


def test_no_tasks_is_a_completed_batch_and_too_many_is_refused(sup):
    assert sup.start_batch([]).wait().outcome == "completed"
    with pytest.raises(runward.LimitExceededError):
        sup.start_batch([["true"]] * 1_000_001)


def test_retries_are_further_attempts_of_one_task(sup, log):
    third_time = {"command": f"echo x >> {log}; wc -l < {log}; [ $(wc -l < {log}) = 3 ]"}
    batch = sup.start_batch([third_time, ["false"]], retries=3)
    assert batch.task(0).wait().success
    batch.wait()
    assert [(task.attempt, task.success) for task in batch.results()] == [(3, True), (4, False)]
    assert batch.task(0).output() == b"3\n"


def test_max_failures_skips_what_has_not_started(sup):
    batch = sup.start_batch(
        [["true"], ["false"], ["false"], *[["true"]] * 5], concurrency=1, max_failures=2
    )
    status = batch.wait()
    assert (status.outcome, counts(status)) == (
        "failed",
        {"succeeded": 1, "failed": 2, "skipped": 5},
    )
    assert "max_failures" in batch.task(7).status().error


def test_a_stop_keeps_results_and_partial_output_and_starts_nothing(sup):
    tree = {"command": "echo partial; (setsid sleep 30 &); sleep 30"}
    batch = sup.start_batch([["true"], tree, tree, *[["true"]] * 100_000], concurrency=2, retries=2)
    running(batch, 1), running(batch, 2)
    pids = await_sleepers(batch.task(1), 2) | await_sleepers(batch.task(2), 2)
    stop = batch.stop(20)
    assert survivors(pids) == []
    assert (stop.acknowledged, stop.was_running, stop.status.outcome) == (True, True, "stopped")
    assert counts(stop.status) == {"succeeded": 1, "stopped": 100_002}
    assert batch.task(2).output() == b"partial\n"
    assert (batch.task(99_999).status().outcome, batch.task(3).status().pid) == ("stopped", None)
    again = batch.stop()
    assert (again.was_running, again.status) == (False, stop.status)


def test_one_task_can_be_stopped_alone_and_is_not_retried(sup):
    tasks = [SLEEP, SLEEP, ["true"], {"argv": ["true"], "depends_on": [1]}]
    batch = sup.start_batch(tasks, concurrency=1, retries=2)
    running(batch, 0)
    for name in (1, 0):
        stop = batch.task(name).stop(20)
        assert (stop.acknowledged, stop.was_running, stop.status.attempt) == (True, True, 1)
    assert counts(batch.wait()) == {"succeeded": 1, "stopped": 2, "skipped": 1}


def test_retry_runs_again_what_did_not_succeed_with_the_new_environment(sup, log, monkeypatch):
    tasks = [
        {"command": f"echo good >> {log}"},
        {"command": f'echo flaky >> {log}; [ -n "$FIXED" ]'},
        {"command": f"echo after >> {log}", "depends_on": [0, 1]},
    ]
    batch = sup.start_batch(tasks, concurrency=1)
    assert batch.wait().outcome == "failed"
    first = batch.task(0).status()
    monkeypatch.setenv("FIXED", "1")
    assert batch.retry(accept_env=["FIXED"]).batch_id == batch.id
    assert batch.wait().outcome == batch.retry().outcome == "completed"
    assert log.read_text().split() == ["good", "flaky", "flaky", "after"]
    assert (batch.task(0).status(), batch.task(1).status().attempt) == (first, 2)


def test_an_unfinished_batch_cannot_be_retried(sup):
    batch = sup.start_batch([SLEEP])
    with pytest.raises(runward.ConflictError):
        batch.retry()
    batch.stop()


@pytest.mark.parametrize(("lifetime", "outcome"), [("detached", "completed"), ("owner", "stopped")])
def test_the_callers_death(each_sup, tmp_path, lifetime, outcome):
    code = "tasks = [{'command': sys.argv[1]}] * 6\n"
    code += "print(sup.start_batch(tasks, lifetime=sys.argv[2], concurrency=2).id)"
    with python(code + "; time.sleep(30)", gated(tmp_path / "go"), lifetime) as caller:
        batch = each_sup.get_batch(caller.stdout.readline().strip())
        caller.kill()
    if lifetime == "detached":
        (tmp_path / "go").touch()
    assert batch.wait(30).outcome == outcome


def test_when_the_keeper_is_killed_running_tasks_finish_and_the_rest_are_lost(sup, tmp_path, log):
    tasks = [
        {"command": f"echo {n} >> {log}; {gated(tmp_path / 'go') if n else ''}"} for n in range(5)
    ]
    batch = sup.start_batch(tasks, concurrency=2)
    running(batch, 1), running(batch, 2)
    os.kill(batch.status().keeper_pid, signal.SIGKILL)
    eventually(lambda: counts(batch.status()) == {"succeeded": 1, "running": 2, "lost": 2})
    (tmp_path / "go").touch()
    assert batch.wait(30).outcome == "lost"
    assert outcomes(batch) == ["exited"] * 3 + ["lost"] * 2
    batch.retry()
    assert batch.wait(30).outcome == "completed"
    assert sorted(log.read_text().split()) == list("01234")


def test_a_batch_whose_keeper_is_dead_can_still_be_stopped(sup):
    batch = sup.start_batch([SLEEP] * 3, concurrency=2)
    pids = [running(batch, 0).pid, running(batch, 1).pid]
    os.kill(batch.status().keeper_pid, signal.SIGKILL)
    stop = batch.stop(20)
    assert (stop.acknowledged, survivors(pids)) == (True, [])
    assert counts(stop.status) == {"stopped": 2, "lost": 1}


@pytest.mark.parametrize("retry_lost", [False, True])
def test_a_killed_runner_loses_one_task(sup, tmp_path, retry_lost):
    once = f"mkdir {tmp_path}/once || exit 0; (setsid sleep 30 &); sleep 30"
    batch = sup.start_batch(
        [{"command": once}, ["echo", "next"]], concurrency=1, retries=1, retry_lost=retry_lost
    )
    runner = running(batch, 0).runner_pid
    tree = await_sleepers(batch.task(0), 2)
    os.kill(runner, signal.SIGKILL)
    batch.wait(30)
    assert survivors(tree) == []
    assert outcomes(batch) == ["exited" if retry_lost else "lost", "exited"]
    assert (batch.task(0).output(), batch.task(1).output()) == (b"", b"next\n")


@pytest.mark.timeout(180)
def test_a_stop_racing_starts_exits_and_retries(sup, tmp_path):
    chance = random.Random(7)
    for round_ in range(60):
        log = tmp_path / f"log{round_}"
        log.touch()
        tasks = [["sh", "-c", f"echo {n} >> {log}; exit {chance.randrange(2)}"] for n in range(12)]
        batch = sup.start_batch(tasks, concurrency=3, retries=1)
        batch.wait(chance.random() * 0.01)
        stop = batch.stop(30)
        begun = Counter(log.read_text().split())
        assert stop.acknowledged
        tasks = list(batch.results())
        ending = {"stopped": "stopped", "exited": "failed"}
        assert counts(stop.status) == Counter(
            "succeeded" if t.success else ending[t.outcome] for t in tasks
        )
        assert all(begun[task.name] <= task.attempt <= 2 for task in tasks)
        assert all(begun[task.name] == task.attempt for task in tasks if task.outcome == "exited")
        eventually(lambda: not processes.descendants())
        assert Counter(log.read_text().split()) == begun


def test_a_journal_cut_at_any_byte_still_opens(sup, home):
    tasks = [["true"], ["false"], {"argv": ["true"], "depends_on": [1]}]
    batch = sup.start_batch(tasks, concurrency=1, retries=1)
    batch.wait()
    eventually(lambda: not processes.descendants())
    truth = [(task.outcome, task.exit_code) for task in batch.results()]
    journal = home / "batches" / batch.id / "journal.jsonl"
    whole = journal.read_bytes()
    for length in reversed(range(len(whole))):
        os.truncate(journal, length)
        cut = runward.Supervisor().get_batch(batch.id)
        seen = [(task.outcome, task.exit_code) for task in cut.results()]
        assert all(found in (true, ("lost", None)) for found, true in zip(seen, truth, strict=True))
        assert counts(cut.status()).get("lost", 0) == seen.count(("lost", None))
    journal.write_bytes(whole[: len(whole) // 2])
    batch.retry()
    assert counts(batch.wait(30)) == {"succeeded": 1, "failed": 1, "skipped": 1}
    assert outcomes(batch) == [outcome for outcome, _ in truth]


def test_tasks_that_ended_in_the_queue_can_be_left_out_of_a_page(sup):
    batch = sup.start_batch([["true"], ["sleep", "30"], ["true"], ["true"]], concurrency=1)
    eventually(lambda: batch.task(1).status().state == "running")
    batch.stop()
    page = run_blocking(page_of_tasks(sup._client, batch._ref, attempted=True))
    assert [task.name for task in page.tasks] == ["0", "1"]


QUICK = ["/bin/true"]


@pytest.mark.parametrize("concurrency", [1, 3])
def test_quick_tasks_keep_their_order_their_concurrency_and_their_retries(sup, concurrency):
    tasks = [["/bin/false"] if index % 97 == 0 else QUICK for index in range(2000)]
    batch = sup.start_batch(tasks, concurrency=concurrency, retries=1)
    while (status := batch.status()).state != "finished":
        assert status.running <= concurrency
    results = list(batch.results())
    assert [task.attempt for task in results] == [1 + (task != QUICK) for task in tasks]
    assert len({task.runner_pid for task in results}) == concurrency
    for runner in {task.runner_pid for task in results}:
        starts = [task.started_at for task in results if task.success and task.runner_pid == runner]
        assert starts == sorted(starts)


def test_the_keeper_knows_which_of_a_stream_of_quick_tasks_have_failed(sup):
    choose = random.Random(1)
    fails = [choose.random() < 0.1 for _ in range(800)]
    tasks = [["/bin/false"] if is_failing else QUICK for is_failing in fails]
    # The keeper alone decides what becomes of these.
    tasks += [{"argv": QUICK, "depends_on": [index]} for index in range(len(fails))]

    batch = sup.start_batch(tasks, concurrency=2)
    failed = sum(fails)
    expected = {"succeeded": 2 * (len(fails) - failed), "failed": failed, "skipped": failed}
    assert counts(batch.wait()) == expected
    assert [outcome == "skipped" for outcome in outcomes(batch)[len(fails) :]] == fails


def test_a_slow_task_among_quick_ones_holds_up_no_other_and_is_stopped_alone(sup):
    batch = sup.start_batch([QUICK] * 500 + [["sleep", "30"]] + [QUICK] * 500, concurrency=2)
    eventually(lambda: batch.status().succeeded == 1000)
    assert batch.task(500).stop().status.outcome == "stopped"
    assert batch.wait().stopped == 1


def test_stopping_single_tasks_in_a_stream_of_quick_ones_reaches_only_those(sup):
    batch = sup.start_batch([QUICK] * 4000, concurrency=2)
    stopped = set()
    while (ahead := batch.status().succeeded + len(stopped) + 8) < 3900:
        if batch.task(ahead).stop().status.outcome == "stopped":
            stopped.add(str(ahead))
    assert batch.wait().succeeded == 4000 - len(stopped)
    assert {task.name for task in batch.results("stopped")} == stopped


def test_every_task_that_belongs_to_its_owner_ends_with_it(sup):
    code = "owned = {'argv': ['sleep', '30'], 'lifetime': 'owner'}\n"
    code += "print(sup.start_batch([owned, owned, ['true'], owned], concurrency=1).id)"
    batch = sup.get_batch(python(code).communicate()[0].strip())
    batch.wait(20)
    assert [task.outcome for task in batch.results()] == ["stopped", "stopped", "exited", "stopped"]


def test_a_task_cannot_be_detached_from_an_owned_batch(sup):
    with pytest.raises(runward.InvalidArgumentError, match="task 1: it cannot be detached"):
        sup.start_batch([QUICK, {"argv": QUICK, "lifetime": "detached"}], lifetime="owner")


def test_the_retry_of_a_foreground_batch_outlives_its_caller(sup, tmp_path):
    (tmp_path / "task").write_text(f"mkdir first && exit 1; {gated(tmp_path / 'go')}")
    assert subprocess.run([RUNWARD, "batch", "task"], cwd=tmp_path).returncode == 1
    batch = sup.get_batch(sup.list_batches()[0].id)
    python(f"sup.get_batch('{batch.id}').retry()").communicate()
    assert batch.wait(0.2).state == "running"
    (tmp_path / "go").touch()
    assert batch.wait().success
