"""Which project a directory belongs to, and names that are found in its workspace."""

import pytest

from runward._client.project import Project, find_project
from runward._model import fields


def test_a_project_is_the_nearest_stack_file_else_the_worktree_else_the_directory(tmp_path):
    deep = tmp_path / "checkout" / "app" / "src"
    deep.mkdir(parents=True)
    (tmp_path / "link").symlink_to(deep)
    app = deep.parent
    assert find_project(tmp_path / "link") == Project(str(deep))

    (tmp_path / "Procfile").touch()
    (app.parent / ".git").write_text("gitdir: elsewhere\n")
    assert find_project(deep) == Project(str(app.parent))

    for name in ("Procfile", "runward.toml"):
        (app / name).touch()
        assert find_project(tmp_path / "link") == Project(str(app), str(app / name))


@pytest.mark.parametrize("name", ["app", ".app", "my app", "日本", "x" * 200, "r", "\udcff", ""])
def test_each_checkout_has_a_valid_workspace_of_its_own(name):
    first, second = (Project(f"/{parent}/{name}").workspace for parent in "ab")
    assert first != second
    assert fields.WORKSPACE.check(first) == first


def test_a_name_is_looked_for_in_the_project_and_in_default(cli, sup, tmp_path):
    ours = sup.run(["echo", "ours"], name="job", workspace=find_project().workspace)
    assert cli("logs", "job").stdout == "ours\n"
    assert cli.json("stop", "job")["run_id"] == ours.run_id
    assert "not_found" in cli("status", "--workspace", "default", "job", code=1).stderr
    assert "not_found" in cli("status", "job", cwd=tmp_path / "home", code=1).stderr

    sup.run(["echo", "default"], name="job")
    assert cli("logs", "job").stdout == "default\n"
    sup.run(["echo", "newest"], name="job", workspace=find_project().workspace)
    assert cli("logs", "job").stdout == "newest\n"


@pytest.mark.parametrize("live_is_ours", [True, False])
def test_a_live_run_beats_a_finished_one_however_new(cli, sup, live_is_ours):
    live, finished = [find_project().workspace, "default"][:: 1 if live_is_ours else -1]
    with sup.start(["cat"], name="web", stdin="pipe", workspace=live) as run:
        sup.run(["echo", "old"], name="web", workspace=finished)
        assert cli.json("status", "web")["run_id"] == run.id
        assert cli("send", "web", "hello", "--until-output", "hello").stdout == "hello\n"
        assert cli("restart", "web").stdout == f"{run.id}\n"
        assert cli.json("stop", "web")["was_running"]
        assert run.status().outcome == "stopped"


@pytest.mark.parametrize("live_is_ours", [True, False])
def test_a_run_whose_leftovers_live_beats_a_newer_finished_one(cli, sup, live_is_ours):
    live, finished = [find_project().workspace, "default"][:: 1 if live_is_ours else -1]
    with sup.start("setsid sleep 40 &", shell=True, name="db", workspace=live) as run:
        run.wait()
        newer = sup.run(["true"], name="db", workspace=finished)
        stop = cli.json("stop", "db")
        assert stop["was_running"] and run.id in str(stop)
        assert cli.json("status", "db")["run_id"] == newer.id


def test_a_stop_by_name_ends_what_every_earlier_run_of_that_name_has_kept(cli, sup):
    names = ["other", "db", "db", "db"]
    spared, *_ = [sup.run("setsid sleep 40 &", shell=True, name=name) for name in names]
    assert len(cli("stop", "db").stdout.splitlines()) == 3
    assert [each.leftovers_of for each in sup.list("unfinished")] == [spared.id]
    cli("stop", "other")


def test_a_stop_from_python_reaches_as_far_only_if_the_work_was_found_by_name(sup):
    first = sup.run("setsid sleep 40 &", shell=True, name="db")
    second = sup.start_batch([{"command": "setsid sleep 40 &"}], name="db", leftovers="keep")
    second.wait()
    latest = sup.run(["true"], name="db")

    assert not sup.get(latest.id).stop().was_running
    assert len(sup.list("unfinished")) == 2

    stop = sup.get("db").stop()
    assert (stop.status.id, stop.acknowledged, stop.was_running) == (latest.id, True, True)
    assert sorted(stop.status.warnings) == [
        f"What {each.id} left running under the same name has been stopped too."
        for each in (second, first)
    ]
    assert sup.list("unfinished") == []


def test_a_stack_is_reached_by_name_by_ps_and_by_stop_all(cli, sup, tmp_path):
    cli("run", "--name", "web", "--", "echo", "old")
    (tmp_path / "runward.toml").write_text('[services.web]\ncommand = "sleep 30"\n')
    for stop in (["web"], ["--all"]):
        with sup.up(tmp_path):
            (web,) = sup.list("unfinished", workspace=find_project().workspace)
            listed = cli("ps")
            assert web.id in listed.stdout and "echo old" in listed.stdout
            assert web.workspace in listed.stdout and listed.stderr == ""
            assert cli.json("stop", *stop)["run_id"] == web.id
            assert sup.get(web.id).status().outcome == "stopped"


def test_two_live_ones_are_an_error_that_gives_both_ids(cli, sup):
    ours = sup.start(["sleep", "30"], name="web", workspace=find_project().workspace)
    with ours, sup.start(["sleep", "30"], name="web") as other:
        for command, code in (("stop", 1), ("logs", 1), ("wait", 125)):
            said = cli(command, "web", code=code).stderr
            assert "conflict" in said and ours.id in said and other.id in said
        assert cli.json("status", "web", "--workspace", ".")["run_id"] == ours.id
        assert cli.json("status", "web", "--workspace", "default")["run_id"] == other.id
        assert {each["run_id"] for each in cli.json_lines("stop", "--all")} == {ours.id, other.id}


def test_a_task_is_found_in_the_live_batch_of_that_name(cli, sup):
    live = sup.start_batch([["sleep", "30"]], name="jobs", workspace=find_project().workspace)
    sup.start_batch([["true"]], name="jobs").wait()
    assert cli.json("status", "jobs/0")["run_id"] == f"{live.id}/0"
    assert cli.json("stop", "jobs")["batch_id"] == live.id


def test_a_path_stands_for_its_projects_workspace(cli, tmp_path):
    (tmp_path / "app" / ".git").mkdir(parents=True)
    (tmp_path / "app" / "src").mkdir()
    started = cli.json("run", "--workspace", "app/src", "--name", "job", "true")
    assert started["workspace"] == find_project(tmp_path / "app").workspace
    assert cli("ps", "-q", "--workspace", "./app").stdout == f"{started['run_id']}\n"
    assert "is not a directory" in cli("ps", "--workspace", "./typo", code=2).stderr


def test_ps_and_stop_say_what_other_workspaces_have_and_reach_it(cli, sup):
    runs = [sup.start(["sleep", "30"], workspace=name) for name in ("one", "two")]
    for command in (["ps"], ["stop", "--all"]):
        assert "2 unfinished in other workspaces (one, two)" in cli(*command).stderr
    runs.append(sup.start(["sleep", "30"]))
    stopped = cli.json_lines("stop", "--all-workspaces")
    assert {each["run_id"] for each in stopped} == {run.id for run in runs}
    assert cli("ps").stderr == ""
