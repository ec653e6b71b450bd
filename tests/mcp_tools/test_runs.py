"""Starting, finding, awaiting and stopping runs with the core tools."""

import os

import pytest

from support import processes, trees


def ending(reply):
    return tuple(reply.get(name) for name in ("outcome", "exit_code", "signal", "success"))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"argv": ["true"]}, ("exited", 0, None, True)),
        ({"command": "exit 3"}, ("exited", 3, None, False)),
        ({"command": "kill -9 $$"}, ("killed", None, "SIGKILL", False)),
        ({"command": "exec sleep 30", "timeout_s": 0.1}, ("timeout", None, "SIGTERM", False)),
        ({"command": "exec sleep 30", "idle_timeout_s": 0.1}, ("timeout", None, "SIGTERM", False)),
        ({"argv": ["no-such-program"]}, ("exec_failed", None, None, False)),
        ({"argv": ["true"], "cwd": "/no/such/place"}, ("exec_failed", None, None, False)),
    ],
)
def test_however_a_run_ends_it_is_a_result(client, fields, expected):
    reply = client.call("run_start", **fields, wait_s=30)
    assert (reply["state"], reply["woke_on"], ending(reply)) == ("finished", "finished", expected)
    assert ending(client.call("run_poll", run_id=reply["run_id"])) == expected
    assert "no" in reply["error"] if expected[0] == "exec_failed" else reply["tree_clean"]


def test_fields_reach_the_program_and_no_value_of_env_comes_back(client, tmp_path, workspace):
    reply = client.call(
        "run_start",
        command="cat; pwd; echo ${#SECRET} >&2",
        input="fed\n",
        cwd=str(tmp_path),
        env={"SECRET": "hunter2"},
        workspace=workspace,
        wait_s=30,
    )
    assert (reply["stdout"], reply["stderr"]) == (f"fed\n{tmp_path}\n", "7\n")
    assert "hunter2" not in str([reply, client.call("run_list", workspace=workspace)])


def test_a_stop_ends_escaped_descendants_and_a_second_changes_nothing(client, sup):
    command = "(setsid sleep 30 &); sleep 30 & sleep 30"
    started = client.call("run_start", command=command, wait_s=0)
    assert (started["state"], started["woke_on"]) == ("running", "timeout")
    tree = trees.await_sleepers(sup.get(started["run_id"]), 3)
    first = client.call("run_stop", run_id=started["run_id"], target="local")
    assert (first["outcome"], first["acknowledged"], first["was_running"]) == (
        "stopped",
        True,
        True,
    )
    assert trees.survivors(tree) == []
    assert client.call("run_stop", run_id=started["run_id"]) == first | {"was_running": False}


def test_a_stop_that_outlasts_its_grace_goes_on(client):
    command = "trap '' TERM; echo ready; sleep 30"
    run_id = client.call("run_start", command=command, until_output="ready", wait_s=30)["run_id"]
    slow = client.call("run_stop", run_id=run_id, grace_s=0.2, kill_after_s=30)
    assert (slow["state"], slow["acknowledged"], slow["was_running"]) == ("stopping", False, True)
    assert client.call("run_stop", run_id=run_id, kill_after_s=0)["signal"] == "SIGKILL"


def test_a_memory_runaway_is_a_limit_with_its_reason(client):
    hog = "import time; kept = b'x' * (512 << 20); time.sleep(30)"
    reply = client.call("run_start", argv=["python3", "-c", hog], max_memory_mb=128, wait_s=30)
    assert (reply["outcome"], "max_memory_mb" in reply["error"]) == ("limit", True)


def test_a_key_acts_once_and_a_name_stands_for_the_id(client, workspace):
    fields = {"command": "sleep 30", "name": "web", "workspace": workspace, "wait_s": 0}
    run_id = client.call("run_start", **fields, idempotency_key="k")["run_id"]
    assert client.call("run_start", **fields)["run_id"] == run_id
    other = fields | {"command": "sleep 29"}
    assert client.refusal("run_start", **other).startswith("conflict")
    assert client.call("run_stop", run_id="web", workspace=workspace)["run_id"] == run_id
    assert client.call("run_start", **fields, idempotency_key="k")["run_id"] == run_id
    assert client.refusal("run_start", **other, idempotency_key="k").startswith("conflict")


def test_an_id_is_found_from_anywhere_but_not_in_the_wrong_workspace(client, workspace):
    run_id = client.call("run_start", argv=["true"], workspace=workspace, wait_s=30)["run_id"]
    assert client.call("run_poll", run_id=run_id)["workspace"] == workspace
    for tool in ("run_poll", "run_stop"):
        assert client.refusal(tool, run_id=run_id, workspace="other").startswith("not_found")


def test_python_and_mcp_see_the_same_runs(client, sup):
    run = trees.start_ready(sup, "echo ready; sleep 30")
    assert client.call("run_poll", run_id=run.id)["stdout"] == "ready\n"
    client.call("run_stop", run_id=run.id)
    assert run.status().outcome == "stopped"


def test_the_local_target_says_what_it_enforces(client, sup):
    [target] = client.call("target_list")["targets"]
    assert (target["name"], target["kind"]) == ("local", "local")
    assert target["capabilities"] == sup.targets()[0].capabilities


def test_pages_of_the_list_hold_all_work_once_newest_first(client, sup, workspace):
    ids = []
    for number in range(45):
        argv = ["true", "é" * 400]
        work = sup.start(argv) if number % 9 else sup.start_batch([argv])
        work.wait()
        ids.insert(0, work.id)
    for limit in (None, 7, 1000):
        runs, batches, cursor = [], [], None
        while True:
            page = client.call("run_list", workspace=workspace, limit=limit, cursor=cursor)
            assert 0 < len(page["runs"] + page["batches"]) <= (limit or 20)
            runs += [row["run_id"] for row in page["runs"]]
            batches += [row["batch_id"] for row in page["batches"]]
            if not (cursor := page.get("cursor")):
                break
        assert runs + batches == sorted(ids, key=lambda each: each[0] == "b")


def test_the_list_narrows_by_state(client, sup, workspace):
    done = sup.run(["true"]).id
    sup.set_max_running(1)
    running, queued = sup.start(["sleep", "30"]), sup.start(["sleep", "30"])
    for state, expected in [
        ("finished", [done]),
        ("running", [running.id]),
        ("queued", [queued.id]),
        ("unfinished", [queued.id, running.id]),
    ]:
        rows = client.call("run_list", workspace=workspace, state=state)["runs"]
        assert [row["run_id"] for row in rows] == expected
    queued.stop(), running.stop()


def test_a_wait_for_any_then_all_over_runs_and_batches(client, sup, tmp_path):
    first = client.call("run_start", command=trees.gated(tmp_path / "first"), wait_s=0)["run_id"]
    last = sup.start_batch([{"command": trees.gated(tmp_path / "last")}]).id
    ids = [last, first, first]
    assert client.call("run_wait", ids=ids, mode="any", wait_s=0.05)["woke_on"] == "timeout"
    for gate, mode, states in [
        ("first", "any", ["running", "finished", "finished"]),
        ("last", "all", ["finished"] * 3),
    ]:
        waiting = client.begin("run_wait", ids=ids, mode=mode)
        (tmp_path / gate).touch()
        reply = waiting.result()
        assert (reply["woke_on"], reply["finished"]) == ("finished", states.count("finished"))
        assert [status["state"] for status in reply["statuses"]] == states


def test_a_wait_for_more_than_fit_a_result_is_paged(client, sup):
    batch = sup.start_batch([["true"]] * 200)
    ids, seen, cursor = [f"{batch.id}/{index}" for index in range(200)], [], None
    while len(seen) < len(ids):
        reply = client.call("run_wait", ids=ids, cursor=cursor)
        assert reply["finished"] == 200
        seen += [status["run_id"] for status in reply["statuses"]]
        cursor = reply.get("cursor")
    assert (seen, cursor) == (ids, None)


def test_many_waits_on_one_run_hold_up_nothing_and_all_wake(client):
    run_id = client.call("run_start", argv=["cat"], stdin="pipe", wait_s=0)["run_id"]
    waits = [client.begin("run_poll", run_id=run_id, wait_s=40) for _ in range(60)]
    assert client.call("run_start", argv=["true"], wait_s=30)["success"]
    assert not any(wait.done() for wait in waits)
    client.call("run_input", run_id=run_id, eof=True)
    assert {wait.result()["woke_on"] for wait in waits} == {"finished"}


def test_calls_leave_the_server_with_the_descriptors_that_it_had(client):
    def cycle():
        run_id = client.call("run_start", argv=["cat"], stdin="pty", wait_s=0)["run_id"]
        client.call("run_input", run_id=run_id, text="x\n", until_output="x", view="screen")
        client.call("run_stop", run_id=run_id)
        return len(os.listdir(f"/proc/{client.pid}/fd")), len(processes.descendants(client.pid))

    descriptors, children = cycle()
    for _ in range(20):
        after = cycle()
    assert after[0] <= descriptors + 2
    assert after[1] == children


@pytest.mark.parametrize("naming", [{"run_id": "db"}, {"ids": ["db"]}])
def test_a_stop_by_name_ends_the_leftovers_of_earlier_runs(client, sup, workspace, naming):
    sup.run("setsid sleep 40 &", shell=True, name="db")
    sup.run(["true"], name="db")
    assert len(sup.list("unfinished")) == 1
    assert client.call("run_stop", workspace=workspace, **naming)["acknowledged"]
    assert sup.list("unfinished") == []
