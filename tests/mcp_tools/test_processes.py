"""The `processes` set."""

import subprocess

import runward
from support import processes, trees
from support.mcp_client import serve


def test_the_list_is_every_process_of_the_workspaces_runs_and_tasks(client, sup, workspace):
    run = sup.start("for _ in $(seq 70); do sleep 30 & done; wait", shell=True)
    batch = sup.start_batch([{"command": "echo ready; exec sleep 30"}])
    batch.task(0).wait(30, until_output="ready")
    expected = dict.fromkeys(trees.await_sleepers(run, 70), run.id)
    expected[batch.task(0).status().pid] = f"{batch.id}/0"
    page = client.call("process_list", workspace=workspace)
    rows = page["processes"]
    while "cursor" in page:
        page = client.call("process_list", workspace=workspace, cursor=page["cursor"])
        rows += page["processes"]
    assert [(row["pid"], row["run_id"]) for row in rows] == sorted(expected.items())
    assert len(client.call("process_list", run_id=f"{batch.id}/0")["processes"]) == 1
    assert client.call("process_list") == {"processes": []}
    run.stop(), batch.stop()


def test_one_process_is_stopped_and_the_rest_of_its_run_goes_on(client, sup, workspace):
    run = sup.start("sleep 30 & (setsid sleep 29 &); wait", shell=True)
    tree = trees.await_sleepers(run, 2)
    [victim] = [pid for pid in tree if processes.command_line(pid) == "sleep 29"]
    order = {"pid": victim, "workspace": workspace}
    reply = client.call("process_stop", **order, idempotency_key="k")
    assert (reply["run_id"], reply["signal"], reply["acknowledged"]) == (run.id, "SIGTERM", True)
    assert set(trees.survivors(tree)) == tree - {victim}
    assert client.call("process_stop", **order, idempotency_key="k") == reply
    assert client.refusal("process_stop", **order).startswith("not_found")
    run.stop()


def test_a_key_sends_its_signal_once(client, sup, workspace):
    script = "trap 'echo signalled' USR1; echo ready; while read || (($? > 128)); do :; done"
    run = trees.start_ready(sup, script, stdin="pipe")
    order = {"pid": run.status().pid, "workspace": workspace, "idempotency_key": "k"}
    for _ in range(2):
        assert not client.call("process_stop", **order, signal="USR1", grace_s=0.2)["acknowledged"]
    assert client.refusal("process_stop", **order, signal="KILL").startswith("conflict")
    run.send(eof=True, wait_s=30)
    assert run.output() == b"ready\nsignalled\n"


def test_no_process_outside_the_workspaces_trees_is_reached(client, sup, workspace):
    run = sup.start(["sleep", "30"])
    with subprocess.Popen(["sleep", "30"]) as bystander:
        for pid in (bystander.pid, client.pid, run.status().runner_pid, trees.keeper_of(run)):
            assert client.refusal("process_stop", pid=pid, workspace=workspace).startswith(
                "not_found"
            )
        assert client.refusal("process_stop", pid=run.status().pid).startswith("not_found")
        assert bystander.poll() is None
        bystander.kill()
    assert run.stop().was_running


def test_target_stop_ends_all_of_one_workspace_and_starts_nothing(client, sup, workspace, tmp_path):
    with runward.Supervisor() as other:
        spared = other.start(["sleep", "30"])
        sup.set_max_running(2)
        never = ["touch", tmp_path / "ran"]
        work = [sup.start(["sleep", "30"]), sup.start(["sleep", "30"])]
        work += [sup.start(never), sup.start_batch([never] * 5), sup.start(never)]
        reply = client.call("target_stop", target="local", workspace=workspace)
        assert (reply["runs_stopped"], reply["batches_stopped"], reply["acknowledged"]) == (
            4,
            1,
            True,
        )
        assert {each.status().outcome for each in work} == {"stopped"}
        assert not (tmp_path / "ran").exists()
        assert spared.stop().was_running


def test_a_repeated_target_stop_spares_what_began_since_even_on_another_server(
    client, sup, workspace
):
    order = {"target": "local", "workspace": workspace, "idempotency_key": "k"}
    batch = sup.start_batch([["sleep", "30"]])
    first = client.call("target_stop", **order)
    batch.retry()
    later = sup.start(["sleep", "30"])
    with serve("--tools", "processes") as another:
        assert another.call("target_stop", **order) == first
    assert client.refusal("target_stop", **order, kill_after_s=0).startswith("conflict")
    assert (later.stop().was_running, batch.stop().was_running) == (True, True)
