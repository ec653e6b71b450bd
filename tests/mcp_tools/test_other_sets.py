"""The vocabularies beside `core`: `agent_runs`, `execute`, `submit` and `jobs`."""

import shutil

import pytest

from support import eventually, trees


def statuses(reply):
    return {result["task"]: result["status"] for result in reply["results"]}


def test_agent_runs_cancel_on_queued_running_and_finished_runs(client, sup, workspace, tmp_path):
    def start(command, **waits):
        return client.call("agent_runs_start", workspace=workspace, command=command, **waits)["run"]

    def cancel(run):
        reply = client.call("agent_runs_cancel", workspace=workspace, run=run, idempotency_key=run)
        return reply["run"], reply["outcome"], reply["was_running"]

    sup.set_max_running(1)
    done = start("echo hello", wait_s=30)
    running, queued = start("sleep 30 & sleep 30"), start(f"touch {tmp_path}/ran")
    tree = trees.await_sleepers(sup.get(running), 2)
    listed = client.call("agent_runs_list", workspace=workspace)["runs"]
    assert [(row["run"], row["state"]) for row in listed] == [
        (queued, "queued"),
        (running, "running"),
        (done, "finished"),
    ]
    before = client.call("agent_runs_get", run=done)
    assert cancel(queued) == (queued, "stopped", True)
    assert cancel(running) == (running, "stopped", True)
    assert cancel(done) == (done, "exited", False)
    assert cancel(running)[:2] == (running, "stopped")
    assert (trees.survivors(tree), (tmp_path / "ran").exists()) == ([], False)
    assert client.call("agent_runs_get", run=done) == before
    assert before["stdout"] == "hello\n"


def test_agent_runs_cancel_needs_the_right_workspace_and_a_key_of_its_own(client, sup, workspace):
    first, second = sup.start(["sleep", "30"]), sup.start(["sleep", "30"])
    whole = {"workspace": workspace, "run": first.id, "idempotency_key": "k"}
    for name in whole:
        assert f"{name} is required" in client.refusal("agent_runs_cancel", **whole | {name: None})
    wrong = client.refusal("agent_runs_cancel", **whole | {"workspace": "other"})
    assert wrong.startswith("not_found")
    assert client.call("agent_runs_cancel", **whole)["was_running"]
    assert client.refusal("agent_runs_cancel", **whole | {"run": second.id}).startswith("conflict")
    assert second.stop().was_running


def test_execute_reports_success_failure_and_its_default_deadline(client, sup, tmp_path):
    done = client.call("execute", command="echo $A; pwd", env={"A": "a"}, cwd=str(tmp_path))
    assert (done["status"], done["stdout"]) == ("completed", f"a\n{tmp_path}\n")
    task = sup.get_batch(done["batch_id"]).task(0).status()
    assert (task.deadline_at - task.started_at).total_seconds() == pytest.approx(30, abs=1)
    failed = client.call("execute", command="echo no >&2; exit 4", task_type="shell")
    assert (failed["status"], failed["exit_code"], failed["stderr"]) == ("failed", 4, "no\n")
    late = client.call("execute", command="sleep 30", timeout=0.1)
    assert (late["status"], late["error"][:7]) == ("failed", "timeout")


def test_execute_batch_waits_and_follows_dependencies(client):
    tasks = [
        {"name": "good", "command": "echo 1"},
        {"name": "bad", "command": "exit 1", "depends_on": ["good"]},
        {"name": "never", "command": "true", "depends_on": ["bad"]},
    ]
    reply = client.call("execute_batch", tasks=tasks)
    assert reply["status"] == "failed"
    assert statuses(reply) == {"good": "completed", "bad": "failed", "never": "failed"}
    good, bad, never = reply["results"]
    assert (good["stdout"], bad["error"], never["outcome"]) == (
        "1\n",
        "exited with code 1",
        "skipped",
    )


def test_cancel_batch_on_finished_running_and_queued_tasks(client, sup):
    commands = ["echo done", "echo partial; sleep 30", "echo never"]
    tasks = [{"command": command} for command in commands]
    batch_id = client.call("execute_batch", tasks=tasks, concurrency=1, wait=False)["batch_id"]
    task = sup.get_batch(batch_id).task(1)
    task.wait(30, until_output="partial")
    tree = trees.members(task)
    before = client.call("get_batch", batch_id=batch_id)
    assert before["status"] == "running"
    assert statuses(before) == {"0": "completed", "1": "running", "2": "queued"}
    after = client.call("cancel_batch", batch_id=batch_id)
    assert (after["status"], trees.survivors(tree)) == ("cancelled", [])
    assert statuses(after) == {"0": "completed", "1": "cancelled", "2": "cancelled"}
    assert [result.get("stdout") for result in after["results"]] == ["done\n", "partial\n", None]
    assert client.call("cancel_batch", batch_id=batch_id) == after | {"was_running": False}


def test_cancel_batch_on_a_batch_that_is_wholly_queued_or_has_completed(client, sup, workspace):
    fields = {"tasks": [{"command": "true"}], "workspace": workspace}
    completed = client.call("execute_batch", **fields)["batch_id"]
    assert client.call("cancel_batch", batch_id=completed)["status"] == "completed"
    sup.set_max_running(1)
    blocker = sup.start(["sleep", "30"])
    queued = client.call("execute_batch", **fields, wait=False)
    assert statuses(queued) == {"0": "queued"}
    assert client.call("cancel_batch", batch_id=queued["batch_id"])["status"] == "cancelled"
    blocker.stop()


def test_a_batch_that_resists_is_cancelling_until_it_is_gone(client, sup):
    tasks = [{"command": "trap '' TERM; echo ready; sleep 30"}]
    batch_id = client.call("execute_batch", tasks=tasks, wait=False)["batch_id"]
    sup.get_batch(batch_id).task(0).wait(30, until_output="ready")
    client.call("cancel_batch", batch_id=batch_id, grace_s=0, kill_after_s=30)
    eventually(lambda: client.call("get_batch", batch_id=batch_id)["status"] == "cancelling")
    waiting = client.begin("get_batch", batch_id=batch_id, wait_seconds=30)
    client.call("cancel_batch", batch_id=batch_id, kill_after_s=0)
    assert waiting.result()["status"] == "cancelled"


def test_noisy_results_are_paged_and_one_can_be_read_at_length(client):
    page = client.call("execute_batch", tasks=[{"command": "seq 5000"}] * 80)
    batch_id, results = page["batch_id"], page["results"]
    while "cursor" in page:
        page = client.call("get_batch", batch_id=batch_id, cursor=page["cursor"])
        results += page["results"]
    assert [result["task"] for result in results] == [str(index) for index in range(80)]
    assert all(result["stdout"].endswith("5000\n") for result in results)
    [alone] = client.call("get_batch", batch_id=batch_id, task="7")["results"]
    assert (alone["task"], len(alone["stdout"]) > 4000) == ("7", True)


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python3", "-1; print(input().upper(), '{code}')"),
        ("bash", "-x 2>&-; echo $(tr a-z A-Z) {code}"),
        ("node", "-1; console.log(fs.readFileSync(0, 'utf8').trim().toUpperCase(), '{code}')"),
    ],
)
def test_code_is_never_taken_for_an_option_and_has_stdin_to_itself(client, language, code):
    if not shutil.which(language):
        pytest.skip(f"needs {language}")
    assert language in client.call("list_execution_providers")["languages"]
    reply = client.call("execute_code", language=language, code=code, stdin="word\n")
    assert reply["stdout"] == "WORD {code}\n"


def test_an_interpreter_that_is_not_installed_is_unsupported(client):
    refusal = client.refusal("execute_code", language="node", code="1", env={"PATH": "/nowhere"})
    assert refusal.startswith("unsupported: node is not installed")


def test_the_limits_of_submitted_code_hold(client):
    def run(code, **limits):
        return client.call("execute_code", language="python3", code=code, **limits)

    assert run("import time; time.sleep(30)", timeout=0.1)["outcome"] == "timeout"
    assert run("while True: pass", max_cpu=0.1, timeout=30)["outcome"] == "limit"
    opens_a_socket = "import socket; socket.socket().close()"
    assert run(opens_a_socket)["success"]
    assert run(opens_a_socket, no_net=True)["exit_code"] == 1


def test_run_cancel_says_whether_it_cancelled(client):
    def cancel(run_id):
        reply = client.call("run_cancel", run_id=run_id)
        return reply["cancelled"], reply["state"], reply["outcome"]

    [provider] = client.call("list_execution_providers")["providers"]
    assert provider["capabilities"]["cancel"]
    code = {"language": "bash", "provider": provider["name"]}
    slow = client.call("run_submit", **code, code="sleep 30")["run_id"]
    quick = client.call("run_submit", **code, code="echo hi")["run_id"]
    assert client.call("run_inspect", run_id=quick, wait_s=30)["stdout"] == "hi\n"
    assert cancel(slow) == (True, "finished", "stopped")
    assert cancel(slow) == (False, "finished", "stopped")
    assert cancel(quick) == (False, "finished", "exited")


def test_a_shell_command_waits_and_a_job_does_not(client):
    assert client.call("run_shell_command", command="sleep 1.2; exit 5")["exit_code"] == 5
    job = client.call("start_background_job", command="echo up; sleep 30")["id"]
    status = client.call("get_background_job_status", id=job, until_output="up\n", wait_s=30)
    assert (status["id"], status["state"], status["stdout"]) == (job, "running", "up\n")
    assert client.call("stop_background_job", id=job)["outcome"] == "stopped"


def test_an_interactive_process_is_listed_however_many_jobs_are_newer(client, sup, workspace):
    started = client.call("start_interactive_process", command="cat", workspace=workspace, wait_s=0)
    process = {"id": started["id"]}
    jobs = [sup.start(["sleep", "30"]) for _ in range(3)]
    listed = client.call("list_interactive_processes", workspace=workspace, limit=1)["processes"]
    assert [row["id"] for row in listed] == [started["id"]]
    client.call("send_interactive_process_input", **process, text="hi\n", until_output=r"hi\s+hi\s")
    assert client.call("read_interactive_process_output", **process)["stdout"] == "hi\nhi\n"
    assert client.call("stop_interactive_process", **process)["acknowledged"]
    assert client.call("list_interactive_processes", workspace=workspace) == {"processes": []}
    for job in jobs:
        job.stop()


def test_a_tool_for_the_other_kind_refuses_and_names_the_right_one(client, sup):
    job, process = sup.start(["sleep", "30"]), sup.start(["cat"], stdin="pipe")
    for for_jobs, for_processes in [
        ("get_background_job_status", "read_interactive_process_output"),
        ("stop_background_job", "stop_interactive_process"),
    ]:
        assert client.refusal(for_jobs, id=process.id).endswith(f"Use {for_processes}.")
        assert client.refusal(for_processes, id=job.id).endswith(f"Use {for_jobs}.")
    refusal = client.refusal("send_interactive_process_input", id=job.id, signal="KILL")
    assert "stop_background_job" in refusal
    assert (job.stop().was_running, process.stop().was_running) == (True, True)
