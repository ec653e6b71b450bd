"""The server is disposable."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

import runward
from support import trees
from support.mcp_client import serve


@pytest.fixture
def sup(home):
    with runward.Supervisor() as supervisor:
        yield supervisor


def test_a_new_server_finds_and_carries_on_all_that_a_killed_one_began(era, tmp_path):
    counting = f"seq 12; {trees.gated(tmp_path / 'gate')}; seq 13 25; exit 7"
    places = [tmp_path / "a", tmp_path / "b"]
    with serve(era=era) as first:
        early = first.call("run_start", command=counting, until_output="12\n", wait_s=30)
        for place in places:
            place.mkdir()
            first.call("run_start", command="sleep 30", cwd=str(place), wait_s=0)
        first.call("run_start", argv=["sh"], stdin="pty", name="shell", wait_s=0)
        first.call("run_input", run_id="shell", text="kept=42\n")
        first.call("batch_start", tasks=[{"command": counting}] * 3, concurrency=1, wait_s=0)
        first.kill()
    (tmp_path / "gate").touch()

    with serve(era=era) as second:
        rest = second.call("run_poll", run_id=early["run_id"], cursor=early["cursor"], wait_s=30)
        assert (early["stdout"] + rest["stdout"]).split() == [str(n) for n in range(1, 26)]
        assert rest["exit_code"] == 7
        assert (
            second.call("run_input", run_id="shell", text="exit $kept\n", wait_s=30)["exit_code"]
            == 42
        )

        listed = second.call("run_list")
        twins = [row for row in listed["runs"] if row["command"] == "sleep 30"]
        assert [row["cwd"] for row in twins] == [str(place) for place in reversed(places)]
        for row in twins:
            assert row["age_s"] >= 0
            assert second.call("run_stop", run_id=row["run_id"])["was_running"]
        [batch] = listed["batches"]
        assert second.call("batch_poll", batch_id=batch["batch_id"], wait_s=30)["failed"] == 3


@pytest.mark.parametrize(
    ("era", "ending"),
    [
        ("legacy", signal.SIGKILL),
        ("auto", signal.SIGKILL),
        ("legacy", signal.SIGINT),
        ("auto", signal.SIGTERM),
        ("auto", "end of input"),
    ],
)
def test_owned_work_ends_with_the_server_and_detached_work_outlives_its_group(sup, era, ending):
    with serve(era=era) as client:
        start = {"command": "sleep 30 & sleep 30", "wait_s": 0}
        detached = sup.get(client.call("run_start", **start)["run_id"])
        owned = sup.get(client.call("run_start", **start, lifetime="owner")["run_id"])
        batch = client.call(
            "batch_start", tasks=[{"command": "sleep 30"}], lifetime="owner", wait_s=0
        )
        kept, doomed = trees.await_sleepers(detached, 2), trees.await_sleepers(owned, 2)
        waiting = client.begin("run_poll", run_id=detached.id, wait_s=40)
        client.call("target_list")
        if isinstance(ending, signal.Signals):
            client.kill(ending, group=True)
        waiting.cancel()
    assert owned.wait(30).outcome == "stopped"
    assert sup.get_batch(batch["batch_id"]).wait(30).outcome == "stopped"
    assert (trees.survivors(doomed), set(trees.survivors(kept))) == ([], kept)
    assert detached.stop().was_running


def test_the_main_job_example(home):
    example = Path(__file__).parents[2] / "examples" / "main_job.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert "FAILED (failures=1)" in done.stdout
    assert not home.exists(), "the example keeps to a state directory of its own"
