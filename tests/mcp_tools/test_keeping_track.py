"""What every mode tells a client of work that it did not ask about, and how it cleans up."""

import subprocess

import pytest

import runward
from runward._client.project import find_project
from support import RUNWARD, eventually
from support.mcp_client import serve
from support.stacks import write_stack

WAITING = {"command": "read -t 30; echo fine; echo oh no >&2; exit 3", "stdin": "pipe"}


@pytest.fixture
def call(client, workspace):
    return lambda tool, **arguments: client.call(tool, **{"workspace": workspace} | arguments)


def finish(sup, run_id):
    run = sup.get(run_id)
    run.send("\n", wait_s=0)
    run.wait()


def test_an_ending_is_told_once_on_any_reply(call, client, sup):
    run_id = call("run_start", **WAITING, name="worker", wait_s=0)["run_id"]
    assert "also_ended" not in client.call("target_list")
    finish(sup, run_id)
    row = {"name": "worker", "outcome": "exited", "exit_code": 3, "last_line": "oh no"}
    assert client.call("target_list")["also_ended"] == [{"run_id": run_id} | row]
    assert "also_ended" not in client.call("target_list")


def test_a_restart_for_an_edit_is_told_and_so_is_a_crash_after_one(call, client, sup, tmp_path):
    (source := tmp_path / "main.sh").write_text("exec sleep 50")
    fields = {"cwd": str(tmp_path), "watch": ["*.sh"], "timeout_s": 50, "wait_s": 0}
    run = sup.get(call("run_start", argv=["sh", "main.sh"], **fields)["run_id"])

    source.write_text("echo second; exec sleep 50")
    run.wait(30, until_output="second")
    row = {"run_id": run.id, "state": "running", "attempt": 2, "changed": "main.sh"}
    assert client.call("target_list")["also_ended"] == [row]

    source.write_text("echo SyntaxError >&2; exit 1")
    eventually(lambda: run.status().awaits_change)
    row = {"run_id": run.id, "state": "queued", "attempt": 4, "awaits_change": True}
    row |= {"outcome": "exited", "exit_code": 1, "last_line": "SyntaxError"}
    assert client.call("target_list")["also_ended"] == [
        row | {"error": "attempt 3 exited with code 1"}
    ]
    assert "also_ended" not in call("run_stop", run_id=run.id)


def test_an_error_tells_of_it_too(call, client, sup):
    finish(sup, run_id := call("run_start", **WAITING, wait_s=0)["run_id"])
    assert run_id in client.refusal("run_poll", run_id="nothing").partition("also_ended")[2]
    assert "also_ended" not in client.call("target_list")


@pytest.mark.parametrize("tool", ["run_poll", "run_stop", "run_wait", "run_list"])
def test_an_ending_that_a_reply_shows_is_not_told_again(call, sup, tool):
    finish(sup, run_id := call("run_start", **WAITING, wait_s=0)["run_id"])
    about = {"run_list": {}, "run_wait": {"ids": [run_id]}}.get(tool, {"run_id": run_id})
    assert "also_ended" not in call(tool, **about)
    assert "also_ended" not in call("run_start", argv=["true"], wait_s=30)


def test_it_covers_what_was_looked_at_batches_and_cancelled_starts(call, client, sup, workspace):
    unseen, polled = sup.start(**WAITING), sup.start(**WAITING)
    call("run_poll", run_id=polled.id)
    batch_id = call("batch_start", tasks=[["sleep", "30"]], wait_s=0)["batch_id"]
    start = client.begin("run_start", **WAITING, name="left", workspace=workspace, wait_s=30)
    eventually(lambda: len(sup.list()) == 3)
    start.cancel()
    call("run_list")

    for run_id in (unseen.id, polled.id, "left"):
        finish(sup, run_id)
    sup.get_batch(batch_id).stop()
    told = client.call("target_list")["also_ended"]
    ids = {row.get("run_id") or row["batch_id"] for row in told}
    assert ids == {polled.id, batch_id, sup.get("left").id}


def test_many_endings_are_spread_over_replies(call, client, sup):
    ids = [call("run_start", **WAITING, wait_s=0)["run_id"] for _ in range(7)]
    for run_id in ids:
        finish(sup, run_id)
    first, second = client.call("target_list"), client.call("target_list")
    assert first["also_ended_more"] == 2
    assert [row["run_id"] for row in first["also_ended"] + second["also_ended"]] == ids


def test_a_repeat_is_marked_and_a_conflict_says_where(call, client, sup, workspace, tmp_path):
    request = {"argv": ["sleep", "30"], "name": "web", "cwd": str(tmp_path), "wait_s": 0}
    assert "reused" not in call("run_start", **request)
    assert call("run_start", **request)["reused"] is True
    refusal = client.refusal("run_start", **request | {"cwd": "/", "workspace": workspace})
    assert f"in {tmp_path} (workspace {workspace})" in refusal
    call("run_stop", run_id="web")

    batch = {"tasks": [["true"]], "idempotency_key": "k", "wait_s": 30}
    assert [call("batch_start", **batch).get("reused") for _ in "12"] == [None, True]
    assert [sup.run(["true"], idempotency_key="k").reused for _ in "12"] == [None, True]


def test_the_tail_view_is_the_end(call):
    reply = call("run_start", command="seq 100000", view="tail", max_bytes=200, wait_s=30)
    mark, *lines = reply["stdout"].splitlines()
    assert mark == f"[... {reply['omitted_bytes']} bytes omitted ...]"
    assert lines == [str(n) for n in range(100_001 - len(lines), 100_001)]
    assert reply["omitted_bytes"] + len("\n".join(lines)) + 1 == reply["stdout_bytes"]


def test_a_clean_up_finds_and_stops_everything(call, client, sup, workspace):
    runs = [sup.start(["sleep", "30"], name="job", workspace=f"{workspace}{n}") for n in "abc"]
    batch = sup.start_batch([["sleep", "30"]] * 2, workspace=f"{workspace}a")
    assert call("run_list") == {"runs": [], "batches": [], "unfinished_elsewhere": 4}

    query = {"all_workspaces": True, "state": "unfinished", "limit": 3}
    first = call("run_list", **query)
    second = call("run_list", **query, cursor=first["cursor"])
    rows = first["batches"] + first["runs"] + second["runs"]
    ids = [row.get("run_id") or row["batch_id"] for row in rows]
    assert ids == [work.id for work in (batch, *runs[::-1])]
    assert rows[-1]["workspace"] == f"{workspace}a"

    stopped = client.call("run_stop", ids=["nothing", *ids], grace_s=30)
    assert (stopped["acknowledged"], stopped["finished"]) == (False, 4)
    assert stopped["statuses"][0]["error"].startswith("not_found")
    assert [row["outcome"] for row in stopped["statuses"][1:]] == ["stopped"] * 4
    assert client.call("run_stop", ids=ids, idempotency_key=workspace)["acknowledged"]
    assert call("run_list") == {"runs": [], "batches": []}


def test_a_name_is_found_however_much_has_run_since(call, sup):
    wanted = sup.run(["true"], name="wanted").run_id
    for _ in range(3):
        sup.run(["true"])
    assert [row["run_id"] for row in call("run_list", name="wanted", limit=2)["runs"]] == [wanted]


def test_the_settings_give_defaults_that_a_call_overrides(home, tmp_path):
    home.mkdir()
    (home / "config.toml").write_text(
        '[mcp.defaults]\nmerge_output = false\nsession = "main"\ntimeout_s = 600\n'
        'env = { A = "default", B = "default", PAGER = "more" }\n'
    )
    with serve("--agent", "--tools", "core") as client, runward.Supervisor() as sup:
        client.call("run_start", command="export C=kept")
        line = "echo $A $B $C $PAGER >&2"
        reply = client.call("run_start", command=line, env={"B": "own"})
        assert reply["stderr"] == "default own kept more\n"
        assert sup.get(reply["run_id"]).status().deadline_at
        assert client.call("run_start", command=line, merge_output=True)["stdout"]
        batch = client.call("batch_start", tasks=[{"command": f"{line}; false"}], wait_s=30)
        assert batch["failures"][0]["stderr"] == "default default more\n"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('name = "x"', "line 2: .* name cannot have a default"),
        ("timout_s = 1", "line 2: .* Did you mean timeout_s"),
        ('ready_http = "/"', "needs port"),
    ],
)
def test_a_bad_default_is_refused(home, line, words):
    from runward.mcp.settings import load_mcp_settings

    home.mkdir()
    (home / "config.toml").write_text(f"[mcp.defaults]\n{line}\n")
    with pytest.raises(runward.InvalidArgumentError, match=words):
        load_mcp_settings(str(home))


@pytest.mark.parametrize("tool", ["run_list", "run_poll"])
def test_the_end_of_kept_leftovers_is_told_once_however_their_origin_was_seen(call, sup, tool):
    fields = {"stdin": "pipe", "leftovers": "keep", "linger_s": 0, "wait_s": 0}
    run_id = call("run_start", command="read -t 30; sleep 30 &", **fields)["run_id"]
    finish(sup, run_id)
    about = {"run_id": run_id} if tool == "run_poll" else {}
    call(tool, **about)

    kept = sup.get(sup.get(run_id).status().leftovers_run_id)
    kept.stop()
    assert [row["run_id"] for row in call("run_poll", run_id=run_id)["also_ended"]] == [kept.id]
    assert "also_ended" not in call("run_poll", run_id=run_id)


@pytest.mark.parametrize("flags", [[], ["--agent"]], ids=str)
def test_a_new_server_hears_of_crashes_in_the_projects_stack(home, tmp_path, flags):
    crashes = "until test -e {0}; do sleep 0.02; done; rm {0}; echo oh no; exit 3".format
    project = write_stack(
        tmp_path / "project",
        migrate={"command": "true", "once": True},
        early={"command": crashes("early"), "restart": "never"},
        late={"command": crashes("late"), "restart": "never"},
        again={"command": crashes("again"), "restart": "on_failure", "restart_delay_s": 0},
    )
    subprocess.run([RUNWARD, "up"], cwd=project, check=True)

    def news():
        rows = client.call("run_list", name="other").get("also_ended", ())
        return {row["name"]: row["exit_code"] for row in rows}

    with runward.Supervisor(workspace=find_project(project).workspace) as sup:
        try:
            (project / "early").touch()
            sup.get("early").wait()
            with serve(*flags, cwd=project) as client:
                (project / "again").touch()
                eventually(lambda: sup.get("again").status().attempt == 2)
                assert news() == {"early": 3, "again": 3}
                assert news() == {}

                (project / "late").touch()
                sup.get("late").wait()
                assert news() == {"late": 3}
                assert news() == {}
        finally:
            subprocess.run([RUNWARD, "down"], cwd=project, check=True)
