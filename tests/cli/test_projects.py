"""Which project a directory belongs to, and names that are found in its workspace."""

import pytest

from runward import _fields
from runward._project import Project, find_project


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
    assert _fields.WORKSPACE.check(first) == first


def test_a_name_is_looked_for_in_default_and_then_in_the_project(cli, sup, tmp_path):
    ours = sup.run(["echo", "ours"], name="job", workspace=find_project().workspace)
    assert cli("logs", "job").stdout == "ours\n"
    assert cli.json("stop", "job")["run_id"] == ours.run_id
    assert "not_found" in cli("status", "--workspace", "default", "job", code=1).stderr
    assert "not_found" in cli("status", "job", cwd=tmp_path / "home", code=1).stderr

    sup.run(["echo", "default"], name="job")
    assert cli("logs", "job").stdout == "default\n"


def test_ps_and_stop_say_what_other_workspaces_have_and_reach_it(cli, sup):
    runs = [sup.start(["sleep", "30"], workspace=name) for name in ("one", "two")]
    for command in (["ps"], ["stop", "--all"]):
        assert "2 unfinished in other workspaces (one, two)" in cli(*command).stderr
    runs.append(sup.start(["sleep", "30"]))
    stopped = cli.json_lines("stop", "--all-workspaces")
    assert {each["run_id"] for each in stopped} == {run.id for run in runs}
    assert cli("ps").stderr == ""
