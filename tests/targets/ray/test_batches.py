"""What takes work of its own on a cluster, beyond the behaviour that all targets share."""

import json
import os

import pytest

import runward
from runward._base.ops import run_blocking
from runward._client.batches import retry_batch, start_batch
from runward._client.listing import page_of_work
from runward._client.output import read_output
from runward._client.routing import Client, Ref
from runward._client.stopping import stop_work
from runward._client.waiting import status_of, wait_for
from support import cli, python
from support.mcp_client import serve
from targets.behaviour import counts
from targets.ray.work import await_running


def test_concurrency_is_a_total_across_the_nodes(sup, cluster, target, traces):
    batch = sup.start_batch(traces.held(9), target=target, concurrency=3)
    await_running(batch, 3)
    nodes = set()
    for task in batch.results("running"):
        with open(f"/proc/{task.runner_pid}/cmdline") as file:
            posting = file.read()
        nodes.update(node["id"] for node in cluster.nodes if node["id"] in posting)
    assert len(nodes) == 2
    traces.gate.touch()
    assert counts(batch.wait()) == {"succeeded": 9}
    spans = [(task.started_at, task.ended_at) for task in batch.results()]
    assert max(sum(a <= start < b for a, b in spans) for start, _ in spans) == 3


def test_a_slow_task_gives_back_the_rest_of_its_chunk(sup, target, traces):
    quick = [["true"]] * 200
    batch = sup.start_batch([*quick, *traces.held(1), *quick], target=target, concurrency=2)
    finished = batch.as_completed()
    assert all(next(finished).success for _ in range(400))
    traces.gate.touch()
    assert counts(batch.wait()) == {"succeeded": 401}


def test_one_task_is_stopped_whether_running_or_queued(sup, target, traces):
    tasks = [*traces.held(3), {"argv": ["true"], "depends_on": ["0"]}]
    batch = sup.start_batch(tasks, target=target, concurrency=1, retries=2)
    traces.await_runs(1)
    for name in (1, 0):
        stop = batch.task(name).stop(60, idempotency_key=f"stop-{name}")
        assert (stop.acknowledged, stop.was_running, stop.status.outcome) == (True, True, "stopped")
    assert traces.survivors("0") == []
    traces.gate.touch()
    assert counts(batch.wait()) == {"stopped": 2, "skipped": 1, "succeeded": 1}
    assert set(traces.runs()) == {"0", "2"}
    # A key acts once, however often it is sent.
    traces.gate.unlink()
    for _ in range(2):
        assert batch.retry(idempotency_key="again").round == 2
    assert not batch.task(0).stop(idempotency_key="stop-0").was_running
    traces.gate.touch()
    assert counts(batch.wait()) == {"succeeded": 4}


def test_a_running_task_is_reached_on_its_node(sup, target, tmp_path):
    second_try = "test -e tried || { touch tried; echo first; exit 1; }; echo ready; cat"
    tasks = [{"name": "cat", "command": second_try, "stdin": "pty", "timeout_s": 120}]
    task = sup.start_batch(tasks, target=target, cwd=tmp_path, retries=1).task("cat")
    ready = task.poll(until_output="ready", wait_s=90)
    assert (ready.woke_on, ready.stdout) == ("output", "ready\n")
    assert (ready.status.id, ready.status.attempt) == (task.id, 2)
    assert ready.status.pid in [process.pid for process in task.processes()]
    assert task.send("hi\n", until_output="hi\nhi\n", wait_s=60).stdout == "hi\nhi\n"
    assert task.read(ready.cursor).stdout == "hi\nhi\n"
    assert task.send(eof=True, wait_s=60).status.success
    assert task.read(ready.cursor).stdout == "hi\nhi\n"
    assert task.read(view="screen").stdout.split() == ["ready", "hi", "hi"]
    with pytest.raises(runward.ConflictError, match=task.id):
        task.send("late")


def test_large_and_cut_output_arrives_as_it_was_stored(sup, target):
    tasks = [
        {"command": "seq 1500000; echo small >&2"},
        {"argv": ["seq", "900000"], "max_output_bytes": 3 << 20},
        {"argv": ["seq", "9000"], "max_output_bytes": 999},
    ]
    there, here = (sup.start_batch(tasks, target=each) for each in (target, "local"))
    assert there.wait().success and here.wait().success
    for index in range(3):
        ours, theirs = here.task(index), there.task(index)
        assert ours.status().stdout_dropped_bytes == theirs.status().stdout_dropped_bytes
        for stream in ("stdout", "stderr"):
            assert ours.output(stream, partial=True) == theirs.output(stream, partial=True)


def test_the_fields_of_endings_and_warnings_reach_the_nodes_and_come_back(sup, target):
    trap = "trap 'echo INT; exit' INT; trap 'echo USR1; exit' USR1; echo ready; sleep 100 & wait"
    tasks = [
        {"command": "echo out; echo err >&2", "merge_output": True},
        {"name": "untidy", "command": "sleep 100 &", "leftovers": "kill", "linger_s": 0},
        {"command": trap, "stop_signal": "SIGINT", "stop_order": "parents_first"},
        {"command": trap},
    ]
    batch = sup.start_batch(tasks, target=target, concurrency=4, idempotency_key="ends")
    for index, how in ((2, {}), (3, {"signal": "SIGUSR1"})):
        batch.task(index).wait(90, until_output="ready")
        assert batch.task(index).stop(60, **how).acknowledged
    status = batch.wait()
    outputs = [batch.task(index).output() for index in (0, 2, 3)]
    assert outputs == [b"out\nerr\n", b"ready\nINT\n", b"ready\nUSR1\n"]
    assert [*status.warnings] == [f'task "untidy": {batch.task("untidy").status().warnings[0]}']
    defaults = {"kill_after_s": 4, "stop_order": "parents_first", "idempotency_key": "ends"}
    assert sup.start_batch(tasks, target=target, concurrency=4, **defaults).id == batch.id


def test_by_default_a_task_lasts_until_its_leftovers_have_gone(sup, target):
    batch = sup.start_batch([{"command": "(sleep .3; echo late) &"}], target=target)
    assert batch.wait(90).success
    assert (batch.task(0).output(), batch.task(0).status().tree_clean) == (b"late\n", True)


def test_a_foreground_batch_prints_all_output_whatever_the_cap(target):
    command = ("batch", "--target", target, "--max-output-bytes", "100", "--", "seq", "{}")
    printed = cli(*command, input=b"5000\n").stdout.decode()
    assert [line.split()[-1] for line in printed.splitlines()] == [*map(str, range(1, 5001))]


def test_tasks_have_their_nodes_environment_and_directory(sup, cluster, target, monkeypatch):
    monkeypatch.setenv("ONLY_HERE", "secret")
    batch = sup.start_batch([{"command": 'echo "$PWD $ONLY_HERE$RAY_JOB_ID."'}], target=target)
    batch.wait()
    assert batch.task(0).output() == f"{cluster.home} .\n".encode()


def test_another_machine_finds_a_batch_by_id_and_sees_its_retry(sup, cluster, target, tmp_path):
    batch = sup.start_batch([["test", "-e", str(tmp_path / "mended")]], target=target)
    assert batch.wait().outcome == "failed"
    (tmp_path / "mended").touch()
    cluster.allow(tmp_path / "elsewhere", "theirs")
    with runward.Supervisor(tmp_path / "elsewhere") as other:
        found = other.get_batch(batch.id)
        assert found.retry().target == "theirs"
        assert found.wait().success
    assert (batch.status().outcome, batch.task(0).status().attempt) == ("completed", 2)


def test_an_account_sees_only_its_own(target, traces):
    own = Client(workspace="accounts")
    ann, bob = own.for_account("ann"), own.for_account("bob")
    fields = {"target": target, "idempotency_key": "same"}
    try:
        hers, his = (run_blocking(start_batch(who, traces.held(1), fields)) for who in (ann, bob))
        assert hers.id != his.id
        listed = run_blocking(page_of_work(ann, runward.BatchStatus, {"state": "running"}, target))
        assert [each.id for each in listed.items] == [hers.id]
        for _ in ("while it runs", "and from the copy"):
            task = Ref(f"{hers.id}/0", target)
            for op in (
                status_of(bob, Ref.of(hers)),
                stop_work(bob, Ref.of(hers), {}),
                retry_batch(bob, Ref.of(hers), {}),
                read_output(bob, task, {}),
            ):
                with pytest.raises(runward.NotFoundError):
                    run_blocking(op)
            traces.gate.touch()
            assert run_blocking(wait_for(ann, Ref.of(hers), {})).success
        assert run_blocking(wait_for(own, Ref.of(his), {})).account == "bob"
    finally:
        own.close()


def test_a_resume_runs_the_failed_and_the_new_at_the_batch_s_concurrency(sup, target, tmp_path):
    def batch(*options, values, code):
        command = ("-k", "-c", "echo {}; test -e {}", ":::", *values)
        done = cli("batch", "--target", target, *options, *command, code=code)
        return done.stdout.decode().split()

    (tmp_path / "a").touch()
    assert batch("-j3", "--cwd", tmp_path, values="ab", code=1) == ["a", "b"]
    first = sup.list_batches(target=target)[0]

    (tmp_path / "b").touch()
    (tmp_path / "c").touch()
    assert batch("--resume", first.id, values="abc", code=0) == ["b", "c"]
    status = sup.get_batch(first.id).status()
    assert (status.succeeded, status.total, status.concurrency) == (3, 3, 3)


def test_an_agent_runs_a_batch_under_the_policy(target, home):
    tasks = [{"command": 'echo "$PAGER"; exit 3'}]
    with serve() as client:
        listed = client.call("target_list")["targets"][1]
        assert (listed["kind"], listed["capabilities"]["runs"]) == ("ray", False)
        batch_id = client.call("batch_start", tasks=tasks, target=target, wait_s=45)["batch_id"]
        assert client.call("run_poll", run_id=f"{batch_id}/0", wait_s=45)["stdout"] == "cat\n"
    with open(home / "config.toml", "a") as settings:
        settings.write('[policy]\ndefault = "deny"\n')
    with serve() as client:
        assert client.refusal("batch_start", tasks=tasks, target=target).startswith("denied")
        assert client.refusal("batch_retry", batch_id=batch_id).startswith("denied")


def test_the_host_gets_no_ray_no_thread_and_no_child(target):
    code = """
import json
def traces():
    handlers = [str(signal.getsignal(number)) for number in signal.valid_signals()]
    return [sorted(os.listdir('/proc/self/fd')), len(os.listdir('/proc/self/task')), handlers]
before = traces()
batch = sup.start_batch([], target=sys.argv[1])
children = open(f'/proc/self/task/{os.getpid()}/children').read()
if (child := os.fork()) == 0:
    os._exit(not batch.wait().success)
code = os.waitpid(child, 0)[1]
sup.close()
print(json.dumps([before == traces(), children, code, 'ray' in sys.modules]))
"""
    with python(code, target) as host:
        assert json.load(host.stdout) == [True, "", 0, False]


def test_the_address_auto_finds_the_cluster_of_this_machine(sup, cluster, home):
    target = cluster.allow(home, address="auto")
    assert sup.start_batch([["true"]], target=target).wait().success
    copies = (home / "ray").rglob("*")
    assert {os.stat(path).st_mode & 0o777 for path in copies} == {0o600, 0o700}


def test_a_sandbox_is_unsupported_at_a_start_and_in_an_add(sup, target):
    with pytest.raises(runward.UnsupportedError, match="sandbox"):
        sup.start_batch([["true"]], sandbox=True, target=target)

    batch = sup.start_batch([], open=True, target=target)
    with pytest.raises(runward.UnsupportedError, match="sandbox"):
        batch.add([{"argv": ["true"], "sandbox": True}])
    for name in ("readable", "pass_env", "allow_hosts"):
        with pytest.raises(runward.UnsupportedError, match=name):
            batch.add([{"argv": ["true"], name: ["word"]}])
    batch.close()
    assert batch.wait().total == 0
