"""By default, what a program leaves is kept: how long it lasts, and what ends it."""

import subprocess

import pytest

import runward
from support import RUNWARD, eventually, python
from support.mcp_client import serve
from support.trees import await_sleepers, gated, survivors

DAEMON = "setsid sleep 40 &"
STUBBORN = "(trap '' TERM; exec sleep 40) &"


def kept_by(sup, status):
    return sup.get(status.leftovers_run_id)


@pytest.mark.parametrize(
    "caller",
    [
        "os.execv(sys.argv[2], [sys.argv[2], 'run', '-c', sys.argv[1]])",
        "os.execv(sys.argv[2], [sys.argv[2], 'batch', '-c', ': {}; ' + sys.argv[1], ':::', 'a'])",
        "sup.run(sys.argv[1], shell=True, check=True)",
        "sup.start_batch([{'command': sys.argv[1]}]).wait()",
    ],
)
def test_a_background_job_writes_its_file_after_its_caller_has_gone(sup, tmp_path, caller):
    line = f"({gated('go')}; echo saved >out) &"
    with python(caller, line, RUNWARD, cwd=tmp_path, stdin=subprocess.DEVNULL) as process:
        assert process.wait() == 0
    [kept] = sup.list("unfinished")
    (tmp_path / "go").touch()
    assert sup.get(kept.id).wait().success
    assert (tmp_path / "out").read_text() == "saved\n"


@pytest.mark.parametrize(
    "call",
    [
        "sup.run('sleep 30 &', shell=True, lifetime='owner')",
        "sup.start_batch([{'command': 'sleep 30 &'}], lifetime='owner').task(0).wait()",
    ],
)
def test_it_ends_with_an_owner_that_was_named(sup, call):
    with python(f"print({call}.leftovers_run_id); input()", stdin=subprocess.PIPE) as owner:
        kept = sup.get(owner.stdout.readline().strip())
        assert kept.status().state == "running"
        owner.kill()
    assert kept.wait().outcome == "stopped"


def test_the_lifetime_that_runward_implies_cannot_be_named(sup):
    with pytest.raises(runward.InvalidArgumentError, match="detached, owner"):
        sup.run(["true"], lifetime="foreground")


def test_a_run_that_restarts_keeps_nothing(sup):
    status = sup.start(DAEMON, shell=True, restart="on_failure").wait()
    assert (status.leftovers_killed, status.leftovers_run_id, status.tree_clean) == (1, None, True)
    assert "restart needs an empty tree" in status.warnings[0]


@pytest.mark.parametrize("limit", ["timeout_s", "idle_timeout_s"])
def test_forking_escapes_no_time_out(sup, limit):
    done = sup.run(DAEMON, shell=True, linger_s=0, **{limit: 1.5})
    status = kept_by(sup, done).wait(20)
    assert (status.outcome, status.tree_clean) == ("timeout", True)
    assert status.deadline_at == done.deadline_at


def test_a_stop_of_the_finished_run_ends_it(each_sup, mode):
    run = each_sup.start("sleep 40 & echo $!", shell=True)
    kept, tree = kept_by(each_sup, run.wait()), [int(run.output())]
    assert survivors(tree) == tree

    stop = run.stop(20)
    assert (stop.acknowledged, stop.was_running, survivors(tree)) == (True, True, [])
    assert (stop.status.success, stop.status.tree_clean) == (True, mode == "pidfd")
    assert kept.status().outcome == "stopped" and not run.stop().was_running


def test_a_restart_that_a_changed_variable_refuses_ends_nothing(sup, monkeypatch):
    monkeypatch.setenv("STAGE", "test")
    with sup.start(f"{DAEMON} echo $STAGE", shell=True) as run:
        kept = kept_by(sup, run.wait())
        monkeypatch.setenv("STAGE", "prod")
        with pytest.raises(runward.ConflictError, match="STAGE"):
            run.restart()
        assert kept.status().state == "running"


def test_a_stop_is_not_acknowledged_while_it_lives(sup):
    run = sup.start(STUBBORN, shell=True, kill_after_s=600)
    tree = await_sleepers(kept_by(sup, run.wait()), 1)
    stop = run.stop(0.1)
    assert (stop.acknowledged, stop.status.tree_clean) == (False, False)
    assert run.stop(20, kill_after_s=0).acknowledged and survivors(tree) == []


@pytest.mark.parametrize("is_batch", [False, True])
def test_pruning_keeps_the_status_through_which_a_stop_finds_it(sup, is_batch):
    work = sup.start_batch([{"command": DAEMON}]) if is_batch else sup.start(DAEMON, shell=True)
    work.wait()
    eventually(lambda: len(sup.list("unfinished")) == 1)
    assert sup.prune(older_than_s=0, keep_status_s=0).removed == 0

    assert work.stop(20).was_running and sup.list("unfinished") == []
    eventually(lambda: sup.prune(older_than_s=0, keep_status_s=0).remaining_bytes == 0)


#: Its first attempt fails and leaves a process. The second succeeds only if that process has gone.
NEEDS_EMPTY_TREE = (
    "if [ -e pid ]; then ! grep -qs '^State:.[^Z]' /proc/$(cat pid)/status; exit; fi; "
    "trap '' TERM; sleep 40 & echo $! >pid; false"
)


@pytest.mark.parametrize("options", [{}, {"pool": {"GPU": ["0"]}}])
def test_what_a_failure_left_is_ended_before_its_automatic_retry(sup, tmp_path, options):
    tasks = [{"command": NEEDS_EMPTY_TREE, "kill_after_s": 0.3}]
    status = sup.start_batch(tasks, retries=1, cwd=tmp_path, **options).wait(20)
    assert status.success and sup.list("unfinished") == []
    assert any("stopped before their retries" in each for each in status.warnings)


def test_the_defaults_for_an_agent_keep_nothing_beside_an_automatic_retry(sup, tmp_path):
    tasks = [{"command": NEEDS_EMPTY_TREE, "kill_after_s": 0.3}]
    with serve("--agent", "--tools", "core", cwd=tmp_path) as client:
        started = client.call("batch_start", tasks=tasks, retries=1)
        assert sup.get_batch(started["batch_id"]).wait(20).success


def test_the_defaults_for_an_agent_keep_nothing_beside_a_retry_by_hand(sup, tmp_path):
    tasks = [{"command": NEEDS_EMPTY_TREE, "kill_after_s": 0.3}]
    with serve("--agent", "--tools", "core", cwd=tmp_path) as client:
        batch = sup.get_batch(client.call("batch_start", tasks=tasks)["batch_id"])
        assert batch.wait(20).leftovers_kept == 1
        client.call("batch_retry", batch_id=batch.id)
        assert batch.wait(20).success


def test_a_retry_by_hand_ends_only_what_the_tasks_that_run_again_have_kept(each_sup, tmp_path):
    lines = [NEEDS_EMPTY_TREE, "sleep 40 &", "sleep 40 & false"]
    tasks = [{"command": line, "kill_after_s": 0.3} for line in lines]
    batch = each_sup.start_batch(tasks, cwd=tmp_path)
    assert batch.wait().leftovers_kept == 3
    ended, *spared = (batch.task(index).status().leftovers_run_id for index in range(3))
    batch.retry(tasks=["0"])
    batch.wait()

    again = batch.task(0).status()
    assert again.success and [ended in each for each in again.warnings] == [True]
    assert {each.id for each in each_sup.list("unfinished")} == set(spared)
    batch.stop(20)


def test_a_retry_that_waits_for_earlier_leftovers_can_be_stopped(sup, tmp_path):
    line = f"echo >>attempts; trap '' TERM; {DAEMON} false"
    batch = sup.start_batch([{"command": line, "kill_after_s": 600}], cwd=tmp_path)
    batch.wait()
    kept = kept_by(sup, batch.task(0).status())
    batch.retry()
    eventually(lambda: kept.status().state == "stopping")
    assert batch.stop(20, kill_after_s=0).acknowledged
    assert (tmp_path / "attempts").read_text() == "\n"


def test_a_stop_of_a_batch_ends_what_each_attempt_of_each_round_kept(sup):
    other = sup.start(DAEMON, shell=True)
    spared = kept_by(sup, other.wait())
    tasks = [{"command": f"{DAEMON} exit {code}"} for code in (0, 1)]
    batch = sup.start_batch(tasks, retries=1, leftovers="keep")
    assert batch.wait().leftovers_kept == 3
    batch.retry()
    assert batch.wait().leftovers_kept == 5

    assert batch.task(1).stop(20).acknowledged
    assert {each.leftovers_of for each in sup.list("unfinished")} == {other.id, f"{batch.id}/0"}
    stop = batch.stop(20)
    assert (stop.acknowledged, stop.was_running) == (True, True)
    assert [each.id for each in sup.list("unfinished")] == [spared.id]
    other.stop()


@pytest.mark.parametrize("grace_s", [0, 20])
def test_a_stop_that_races_the_handover_leaves_nothing(sup, grace_s):
    for _ in range(20):
        run = sup.start(DAEMON, shell=True, linger_s=0, kill_after_s=0.2)
        run.stop(grace_s)
    for _ in range(5):
        batch = sup.start_batch([{"command": DAEMON}] * 200, linger_s=0, kill_after_s=0.2)
        batch.task(3).wait()
        batch.stop(grace_s)
        batch.wait()
    if not grace_s:
        eventually(lambda: not sup.list("unfinished"))
    assert sup.list("unfinished") == []


def test_past_256_a_task_holds_its_slot_until_its_tree_is_empty(sup):
    batch = sup.start_batch([{"command": "sleep 100 &"}] * 258, linger_s=0, concurrency=1)
    try:
        holding = batch.task(256)
        batch.task(255).wait()
        tree = eventually(lambda: holding.status().pid and await_sleepers(holding, 1))
        status = batch.wait(1)
        assert (status.leftovers_kept, status.running, status.queued) == (256, 1, 1)
        assert "256 tasks have left processes running" in status.warnings[0]

        # A place that is freed goes to a later task.
        batch.task(0).stop()
        [sleeper] = survivors(tree)
        subprocess.run(["kill", str(sleeper)], check=True)
        assert (batch.wait().succeeded, batch.status().leftovers_kept) == (258, 257)
        assert holding.status().tree_clean and "256" in holding.status().warnings[0]
    finally:
        assert batch.stop(60).acknowledged
    assert sup.list("unfinished") == []


def test_a_key_tells_the_default_from_kill_and_from_keep(sup):
    first = sup.start(["true"], idempotency_key="k")
    assert sup.start(["true"], idempotency_key="k", stop_order="parents_first").id == first.id
    for other in ({"leftovers": "kill"}, {"leftovers": "keep"}, {"stop_order": "together"}):
        with pytest.raises(runward.ConflictError):
            sup.start(["true"], idempotency_key="k", **other)
