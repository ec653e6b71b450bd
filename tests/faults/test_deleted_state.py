import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import runward
from support import eventually
from support.trees import await_sleepers, gated, survivors


def delete_fifos(home):
    for path in home.glob("live/*/*.*"):
        path.unlink()


def test_a_run_whose_fifos_are_deleted_can_be_stopped_by_another_client(sup, home):
    run = sup.start("setsid sleep 30 & sleep 30", shell=True)
    tree = await_sleepers(run, 2)
    delete_fifos(home)
    with runward.Supervisor() as other:
        stop = other.get(run.id).stop()
    assert (stop.acknowledged, stop.status.outcome, survivors(tree)) == (True, "stopped", [])
    assert sup.run(["echo", "next"]).stdout == b"next\n"


def empty_rosters(home):
    for path in home.glob("live/*/roster"):
        path.write_bytes(b"")


def delete_live(home):
    for path in home.glob("live/*"):
        shutil.rmtree(path)


@pytest.mark.parametrize("damage", [empty_rosters, delete_live])
@pytest.mark.parametrize("is_batch", [False, True])
def test_work_whose_roster_is_lost_reads_as_running_until_it_is_stopped(
    sup, home, damage, is_batch
):
    task = {"command": "setsid sleep 30 & sleep 30"}
    work = sup.start_batch([task]) if is_batch else sup.start(**task)
    run = work.task(0) if is_batch else work
    eventually(lambda: run.status().state == "running")
    tree = await_sleepers(run, 2)
    damage(home)
    with runward.Supervisor() as other:
        assert other.get(run.id).status().state == "running"
        stop = other.get(run.id).stop(20)
    assert (stop.acknowledged, stop.status.outcome, survivors(tree)) == (True, "stopped", [])
    work.wait(20)
    assert run.status().outcome == "stopped"


@pytest.mark.parametrize("is_batch", [False, True])
def test_a_runner_that_dies_with_its_row_emptied_leaves_nothing(sup, home, is_batch):
    task = {"command": "setsid sleep 30 & sleep 30"}
    run = sup.start_batch([task]).task(0) if is_batch else sup.start(**task)
    runner = eventually(lambda: run.status().pid and run.status().runner_pid)
    tree = await_sleepers(run, 2)
    empty_rosters(home)
    os.kill(runner, signal.SIGKILL)
    assert (run.wait(20).outcome, survivors(tree)) == ("lost", [])


def test_a_batch_whose_fifos_are_deleted_can_be_stopped(sup, home):
    batch = sup.start_batch([["sleep", "30"]] * 5, concurrency=2)
    eventually(lambda: batch.task(1).status().state == "running")
    delete_fifos(home)
    assert batch.stop().status.stopped == 5


@pytest.mark.parametrize("is_batch", [False, True])
def test_a_waiter_wakes_though_its_bell_was_deleted(sup, home, tmp_path, is_batch):
    task = {"command": gated(tmp_path / "go")}
    work = sup.start_batch([task]) if is_batch else sup.start(**task)
    with runward.Supervisor() as other, ThreadPoolExecutor() as pool:
        waiting = pool.submit(other.wait, [work.id], wait_s=50)
        eventually(lambda: list(home.glob("live/*/*.state")))
        delete_fifos(home)
        (tmp_path / "go").touch()
        assert waiting.result(20)[0].success


def test_deleting_the_state_directory_ends_no_supervision_and_the_next_start_works(each_sup, home):
    run = each_sup.start("trap '' TERM; sleep 30", shell=True, timeout_s=1, kill_after_s=0.1)
    tree = await_sleepers(run, 1)
    each_sup.run(["true"])
    shutil.rmtree(home)
    with pytest.raises(runward.NotFoundError):
        run.status()
    assert each_sup.run(["echo", "next"]).stdout == b"next\n"
    eventually(lambda: not survivors(tree))


def test_a_batch_whose_state_directory_is_deleted_still_ends(sup, home, tmp_path):
    sup.start_batch([{"command": f"{gated(tmp_path / 'go')}; echo out"}] * 6, concurrency=2)
    eventually(lambda: len(list(home.glob("live/*/*.control"))) == 3)
    shutil.rmtree(home)
    (tmp_path / "go").touch()
    assert sup.start_batch([["true"]]).wait().success


@pytest.mark.parametrize("environment_bytes", [1, 100_000])
def test_a_batch_gives_up_when_every_new_runner_dies(sup, home, monkeypatch, environment_bytes):
    for name in "ABC":
        monkeypatch.setenv(name, "x" * environment_bytes)
    batch = sup.start_batch([["sleep", "30"], ["true"]], concurrency=1)
    runner = eventually(lambda: batch.task(0).status().runner_pid)
    (home / "live").rename(home / "elsewhere")
    os.kill(runner, signal.SIGKILL)
    assert "each dies at once" in eventually(lambda: batch.status().error)
