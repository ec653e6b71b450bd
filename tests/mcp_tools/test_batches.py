"""Batches through the core tools."""

import json

from support import eventually, trees

TALLIES = ("queued", "running", "succeeded", "failed", "stopped", "skipped", "lost")


def counts(reply):
    assert sum(reply[tally] for tally in TALLIES) == reply["total"]
    return {tally: reply[tally] for tally in TALLIES if reply[tally]}


def all_tasks(client, batch_id, **narrowing):
    cursor = None
    while True:
        page = client.call("batch_poll", batch_id=batch_id, cursor=cursor, **narrowing)
        yield from page["tasks"]
        if not (cursor := page.get("cursor")):
            return


def test_a_failure_is_shown_skips_its_dependants_and_can_be_retried(client, tmp_path):
    tasks = [
        {"name": "lint", "command": "echo >>linted"},
        {"name": "build", "command": "cat source"},
        {"name": "test", "command": "echo $PAGER $MODE", "depends_on": ["build"]},
    ]
    options = {"cwd": str(tmp_path), "env": {"MODE": "quick"}, "wait_s": 30}
    first = client.call("batch_start", tasks=tasks, **options)
    batch_id, [failure] = first["batch_id"], first["failures"]
    assert (first["outcome"], counts(first)) == (
        "failed",
        {"succeeded": 1, "failed": 1, "skipped": 1},
    )
    assert (failure["run_id"], failure["exit_code"]) == (f"{batch_id}/build", 1)
    assert "source" in failure["stderr"]

    (tmp_path / "source").touch()
    second = client.call("batch_retry", batch_id=batch_id, wait_s=30, idempotency_key=batch_id)
    assert (second["outcome"], counts(second)) == ("completed", {"succeeded": 3})
    assert client.call("batch_retry", batch_id=batch_id, idempotency_key=batch_id) == second
    assert (tmp_path / "linted").read_text() == "\n"
    assert client.call("run_poll", run_id=f"{batch_id}/test")["stdout"] == "cat quick\n"


def test_a_summary_stays_under_2_kb_whatever_the_batch(client, tmp_path):
    (directory := tmp_path / ("é" * 100) / ("é" * 100)).mkdir(parents=True)
    noisy = f"yes '😀\"' | head -2000 | tee -a /dev/stderr; exit 1 # {'é' * 500}"
    tasks = [{"name": f"{number:0128}", "command": noisy} for number in range(8)]
    tasks += [{"argv": ["true"]}] * 300
    started = client.call("batch_start", tasks=tasks, cwd=str(directory), wait_s=40)
    assert counts(started) == {"succeeded": 300, "failed": 8}
    assert started["failures"]
    for tool in ("batch_poll", "batch_stop"):
        assert len(json.dumps(client.call(tool, batch_id=started["batch_id"]))) < 2000
    assert len(json.dumps(started)) < 2000


def test_pages_hold_each_task_once_in_order_with_or_without_a_filter(client):
    tasks = [{"argv": ["true" if number % 3 else "false"]} for number in range(250)]
    batch_id = client.call("batch_start", tasks=tasks, wait_s=40)["batch_id"]
    for narrowing, expected in [
        ({}, range(250)),
        ({"filter": "failed"}, range(0, 250, 3)),
        ({"filter": "failed", "limit": 20}, range(0, 250, 3)),
        ({"filter": "lost"}, []),
    ]:
        found = [int(task["name"]) for task in all_tasks(client, batch_id, **narrowing)]
        assert found == list(expected)


def test_one_call_stops_a_long_queue_and_keeps_what_had_finished(client, sup):
    tasks = [{"command": "echo done"}] + [{"command": "echo partial; sleep 30"}] * 20_000
    batch_id = client.call("batch_start", tasks=tasks, concurrency=2, wait_s=0)["batch_id"]
    tree = set()
    for index in (1, 2):
        client.call("run_poll", run_id=f"{batch_id}/{index}", until_output="partial", wait_s=30)
        tree |= trees.members(sup.get(f"{batch_id}/{index}"))
    assert client.refusal("batch_retry", batch_id=batch_id).startswith("conflict")
    stopped = client.call("batch_stop", batch_id=batch_id, grace_s=30)
    assert (stopped["outcome"], stopped["acknowledged"]) == ("stopped", True)
    assert counts(stopped) == {"succeeded": 1, "stopped": 20_000}
    assert trees.survivors(tree) == []
    assert client.call("run_poll", run_id=f"{batch_id}/1")["stdout"] == "partial\n"
    assert "started_at" not in client.call("run_poll", run_id=f"{batch_id}/3")
    assert client.call("batch_stop", batch_id=batch_id) == stopped | {"was_running": False}


def test_one_task_is_stopped_alone_and_a_poll_waits_for_the_rest(client, tmp_path):
    tasks = [{"command": "sleep 30"}, {"command": trees.gated(tmp_path / "gate")}]
    batch_id = client.call("batch_start", tasks=tasks, concurrency=2, wait_s=0)["batch_id"]
    eventually(lambda: client.call("batch_poll", batch_id=batch_id)["running"] == 2)
    waiting = client.begin("batch_poll", batch_id=batch_id, wait_s=30)
    assert client.call("run_stop", run_id=f"{batch_id}/0")["acknowledged"]
    (tmp_path / "gate").touch()
    assert counts(waiting.result()) == {"succeeded": 1, "stopped": 1}


def test_a_key_starts_one_batch(client, workspace):
    fields = {"tasks": [{"argv": ["true"]}], "idempotency_key": "k", "workspace": workspace}
    calls = [client.begin("batch_start", **fields, wait_s=30) for _ in range(4)]
    assert len({call.result()["batch_id"] for call in calls}) == 1
    assert client.refusal("batch_start", **fields, retries=1).startswith("conflict")


def test_an_open_batch_is_paused_fed_reordered_and_closed(client):
    options = {"name": "queue", "open": True, "pool": {"GPU": [7]}, "wait_s": 0}
    assert client.call("batch_start", tasks=[], **options)["open"]
    assert client.call("batch_set", batch_id="queue", concurrency=0)["concurrency"] == 0

    tasks = [{"name": f"suite/{n}", "command": "echo $GPU", "labels": {"n": n}} for n in (1, 2)]
    added = client.call("batch_add", batch_id="queue", tasks=tasks)
    assert (added["added"], added["first_index"], counts(added)) == (2, 0, {"queued": 2})
    client.call("batch_set", batch_id="queue", task="suite/2", priority=1)
    client.call("batch_set", batch_id="queue", concurrency=1, close=True)

    done = client.call("batch_poll", batch_id="queue", wait_s=30)
    assert [task["labels"] for task in done["tasks"]] == [{"n": 1}, {"n": 2}]
    one, two = (client.call("run_poll", run_id=f"queue/suite/{n}") for n in (1, 2))
    assert (one["stdout"], two["started_at"] < one["started_at"]) == ("7\n", True)
    assert client.refusal("batch_add", batch_id="queue", tasks=tasks).startswith("conflict")
