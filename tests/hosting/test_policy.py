import os
import shutil

import pytest

from hosting import calls, owner
from hosting.policies import ASK, DENY, is_denied, rule, runs
from runward._guard.policy import read_policy
from runward._targets.settings import load_settings
from support import mcp_client


@pytest.mark.parametrize(
    ("settings", "code"),
    [(DENY, "denied"), (ASK, "approval_required"), (rule("deny", program="touch"), "denied")],
    ids=["deny", "ask", "rule"],
)
def test_the_policy_holds_in_every_tool_set(guarded, marker, sup, settings, code):
    client = guarded(settings)
    for tool, arguments in calls.starts(marker).items():
        assert client.refusal(tool, **arguments).startswith(f"{code}: "), tool
    listed = client.call("run_list")
    assert listed["runs"] == listed["batches"] == []
    assert not marker.exists()


@pytest.mark.parametrize("others", [1, 100])
def test_one_denied_task_refuses_the_whole_batch(guarded, marker, others):
    client = guarded(DENY + rule("allow", program="touch"))
    tasks = [{"argv": ["touch", str(marker)]}] * others + [{"argv": ["true"], "name": "last"}]
    assert "for task last, the default is deny" in client.refusal("batch_start", tasks=tasks)
    assert not marker.exists()
    assert client.call("batch_start", tasks=tasks[:-1], wait_s=30)["outcome"] == "completed"


def test_the_strictest_rule_that_applies_decides(guarded, tmp_path):
    (private := tmp_path / "private").mkdir()
    allowing = rule("allow", directory=tmp_path)
    client = guarded(DENY + allowing + rule("deny", directory=private) + rule("ask", program="id"))
    assert runs(client, command="true")
    assert "rule 2 says deny" in client.refusal("run_start", argv=["id"], cwd="private")
    assert "rule 3 says ask" in client.refusal("run_start", argv=["id"])


def test_links_and_dots_do_not_leave_an_allowed_directory(guarded, tmp_path):
    for name in ("work/inner", "work-other", "outside/deep"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "work/out").symlink_to(tmp_path / "outside/deep")
    (tmp_path / "alias").symlink_to(tmp_path / "work")
    client = guarded(DENY + rule("allow", directory=f"{tmp_path}/alias/"))
    for cwd in ("work", "work/inner/..", "alias/inner", "outside/../work"):
        assert runs(client, argv=["true"], cwd=cwd)
    for cwd in (None, "work/..", "work/out", "work/out/..", "work-other", "work/absent/../.."):
        assert is_denied(client, argv=["true"], cwd=cwd), cwd
        if cwd:
            task = {"argv": ["true"], "cwd": f"../{cwd}"}
            assert is_denied(client, "batch_start", tasks=[task], cwd="work"), cwd


def test_links_and_dots_do_not_enter_a_denied_directory(guarded, tmp_path):
    (tmp_path / "private/inner").mkdir(parents=True)
    (tmp_path / "in").symlink_to(tmp_path / "private/inner")
    client = guarded(rule("deny", directory=tmp_path / "private"))
    for cwd in ("private", "in", "in/..", f"/{tmp_path}/./private//inner"):
        assert is_denied(client, command="true", cwd=cwd), cwd
    assert runs(client, command="true", cwd="private/..")


def test_a_denied_program_is_denied_however_it_is_plainly_called(guarded, marker, tmp_path):
    real = shutil.which("touch")
    (tmp_path / "harmless").symlink_to(real)
    client = guarded(rule("deny", program=["shred", "touch"]))
    for request in (
        {"argv": [real, "it-ran"]},
        {"argv": ["./harmless", "it-ran"]},
        {"argv": ["harmless", "it-ran"], "env": {"PATH": str(tmp_path)}},
        {"argv": ["env", "A=1", "nice", real, "it-ran"]},
        {"argv": ["timeout", "5", "touch", "it-ran"]},
        {"argv": ["sh", "-c", "true;touch it-ran"]},
        {"argv": ["sh"], "input": "touch it-ran"},
        {"command": "echo $(t'ou'\\ch it-ran)"},
    ):
        assert is_denied(client, **request), request
    assert not marker.exists()
    assert runs(client, argv=["echo", "touch"])
    assert runs(client, command="echo touched")


def test_an_allowed_program_is_that_file_in_its_own_place(guarded, tmp_path):
    real = shutil.which("true")
    for name in ("copy", "link", "tools"):
        (tmp_path / name).mkdir()
    shutil.copy(real, tmp_path / "copy/true")
    shutil.copy(real, tmp_path / "tools/true")
    (tmp_path / "link/true").symlink_to(real)
    client = guarded(DENY + rule("allow", program=["true", tmp_path / "tools/true"]))
    for word in ("true", real, os.path.realpath(real), "./tools/true"):
        assert runs(client, argv=[word]), word
    for word in ("copy/true", "link/true", "false", "absent"):
        assert is_denied(client, argv=[word]), word


@pytest.mark.parametrize("default", [DENY, ASK], ids=["deny", "ask"])
def test_a_refusal_says_why_a_rule_with_the_programs_name_does_not_allow_it(
    guarded, home, tmp_path, default
):
    (tools := tmp_path / "venv").mkdir()
    for name in ("linter", "tester", "true"):
        shutil.copy(shutil.which("true"), tools / name)
    programs = ("linter", tools / "tester", "true", tools / "absent")
    client = guarded(default + "".join(rule("allow", program=each) for each in programs))

    for word, number, why in (
        ("venv/linter", 1, "linter is not on the server's PATH, so the rule needs its absolute"),
        ("linter", 1, "linter is not on the server's PATH"),
        ("tester", 2, f"the program must be called by the path {tools}/tester"),
        ("venv/true", 3, "the rule is for the true on the server's PATH"),
        ("venv/absent", 4, f"there is no program at {tools}/absent"),
    ):
        refusal = client.refusal("run_start", argv=[word])
        assert f"rule {number} does not allow it because {why}" in refusal
    assert "does not allow it" not in client.refusal("run_start", argv=["false"])
    assert runs(client, argv=["venv/tester"])

    warnings = read_policy(load_settings(str(home))).warnings()
    assert [each.split()[2] for each in warnings] == ["4", "1"]
    assert "cannot allow linter, which is not on the server's PATH" in warnings[1]


@pytest.mark.parametrize("variable", ["PATH", "LD_PRELOAD", "LD_LIBRARY_PATH", "BASH_ENV"])
def test_a_rule_for_a_program_allows_no_variable_that_steers_it(guarded, variable):
    client = guarded(DENY + rule("allow", program="true"))
    env, task = {variable: os.environ["PATH"]}, {"argv": ["true"]}
    assert f"it sets {variable}" in client.refusal("run_start", **task, env=env)
    assert is_denied(client, "batch_start", tasks=[task], env=env)
    assert is_denied(client, "batch_start", tasks=[task, task | {"env": env}])
    assert runs(client, **task, env={f"MY_{variable}": "x"})


def test_a_rule_for_a_program_allows_no_shell_command(guarded):
    client = guarded(DENY + rule("allow", program=["true", "bash", "sh"]))
    assert "because it is a shell command" in client.refusal("run_start", command="true")
    assert is_denied(client, "execute", command="true")


def test_shell_commands_can_be_forbidden(guarded, marker, tmp_path):
    (tmp_path / "innocent").symlink_to("/bin/sh")
    client = guarded("[policy]\nallow_shell = false\n" + rule("allow", directory=tmp_path))
    shells = [
        (tool, given) for tool, given in calls.starts(marker).items() if "argv" not in str(given)
    ]
    shells.append(("batch_start", {"tasks": [{"argv": ["true"]}, {"command": "touch it-ran"}]}))
    for words in (["bash"], ["./innocent"], ["env", "sh"]):
        shells.append(("run_start", {"argv": [*words, "-c", "touch it-ran"]}))
    for tool, arguments in shells:
        assert "shell commands are forbidden" in client.refusal(tool, **arguments), tool
    assert not marker.exists()
    assert runs(client, argv=["echo", "bash"])


def test_input_is_judged_as_its_run_would_be(guarded, sup):
    client = guarded(DENY + rule("allow", program="head"))
    own = client.call("run_start", argv=["head", "-1"], stdin="pipe", timeout_s=50, wait_s=0)
    assert client.call("run_input", run_id=own["run_id"], text="a\n", wait_s=30)["stdout"] == "a\n"
    for fields in ({"argv": ["cat"]}, {"argv": ["head"], "env": {"LD_LIBRARY_PATH": "/x"}}):
        other = sup.start(**fields, stdin="pipe", timeout_s=50)
        for sent in ({"text": "a\n"}, {"keys": ["enter"]}, {"eof": True}):
            assert is_denied(client, "run_input", run_id=other.id, **sent)
        assert is_denied(client, "send_interactive_process_input", id=other.id, text="a\n")
        assert client.call("run_stop", run_id=other.id)["was_running"]
        assert other.output() == b""


def test_a_denied_program_cannot_be_typed_into_a_shell(guarded):
    client = guarded(rule("deny", program="id"))
    shell = client.call("run_start", argv=["sh"], stdin="pipe", timeout_s=50, wait_s=0)["run_id"]
    for sent in ({"text": "id\n"}, {"text": "id", "keys": ["enter"]}, {"keys": ["i", "d"]}):
        assert is_denied(client, "run_input", run_id=shell, **sent), sent
    assert client.call("run_input", run_id=shell, text="exit 3\n", wait_s=30)["exit_code"] == 3


def test_a_retry_is_judged_by_the_tasks_that_would_run_again(guarded, sup):
    client = guarded(rule("deny", program=["false", "true"]))
    denied = sup.start_batch([["sh", "-c", "exit 1"], ["false"]])
    allowed = sup.start_batch([["sh", "-c", "exit 1"], ["true"]])
    denied.wait(), allowed.wait()
    assert "for task 1, rule 1 says deny" in client.refusal("batch_retry", batch_id=denied.id)
    assert denied.status().round == 1
    assert client.call("batch_retry", batch_id=allowed.id, wait_s=30)["round"] == 2


def test_a_retry_does_not_get_past_a_variable_that_steers(guarded):
    client = guarded(ASK + rule("allow", program="false"))
    start = {"tasks": [{"argv": ["false"]}], "wait_s": 30}
    plain = client.call("batch_start", **start)["batch_id"]
    assert client.call("batch_retry", batch_id=plain, wait_s=30)["round"] == 2
    start["env"] = {"LD_LIBRARY_PATH": "/x"}
    owner.approve(client.refusal("batch_start", **start))
    steered = client.call("batch_start", **start)["batch_id"]
    assert client.refusal("batch_retry", batch_id=steered).startswith("approval_required")


def test_a_read_only_server_lists_and_serves_only_reads(sup, marker):
    run, batch = sup.start(["timeout", "50", "cat"], stdin="pipe"), sup.start_batch([["false"]])
    batch.wait()
    writes = calls.starts(marker) | calls.changes(run.id, batch.id, run.status().pid)
    # It is refused for its kind, before the guard is reached.
    del writes["stop_background_job"]
    with mcp_client.serve("--tools", "all", "--read-only") as client:
        assert all(tool["annotations"]["readOnlyHint"] for tool in client.tools().values())
        for tool, arguments in (writes | calls.STOP_ALL | calls.STACKS).items():
            assert client.refusal(tool, **arguments).startswith("denied: this server is"), tool
        assert client.call("run_poll", run_id=run.id)["state"] == "running"
    assert not marker.exists()
    assert run.stop().status.stdout_bytes == 0


def test_the_policy_judges_arguments_as_they_are_read(guarded, marker, tmp_path):
    client = guarded(DENY + rule("allow", program=["true", "echo"]))
    argv = f'["touch", "{marker}"]'
    assert is_denied(client, argv=argv, command="")
    assert is_denied(client, argv=[], command=f"touch {marker}")
    assert is_denied(client, argv=["true"], env='{"LD_PRELOAD": 1}')
    for tasks in (f'[{{"argv": {argv}}}]', [{"argv": argv}], [argv], {"argv": argv}):
        assert is_denied(client, "batch_start", tasks=tasks)
    assert not marker.exists()
    assert runs(client, argv='["echo", 1]', command="", env={"PORT": 3000})
