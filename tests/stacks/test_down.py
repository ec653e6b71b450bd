import shutil

import pytest

from support.stacks import events, noting, write_stack

#: Long enough that a dependency which was signalled at the same time would end first.
SLOWLY = "sleep 0.3"


def chain(project):
    return write_stack(
        project,
        db=noting("db"),
        migrate={"command": "true", "once": True, "depends_on": ["db"]},
        api=noting("api", SLOWLY, depends_on=["migrate"]),
    )


CHANGES = {
    "broken": lambda project: (project / "runward.toml").write_text("[services"),
    "deleted": lambda project: (project / "runward.toml").unlink(),
    "reversed": lambda project: write_stack(project, api={}, db={"depends_on": ["api"]}),
    "shortened": lambda project: write_stack(project, db={}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_dependants_stop_first_whatever_became_of_the_file(project, sup, cli, runs, change):
    (project.parent / ".git").mkdir()
    sup.up(chain(project))
    CHANGES[change](project)
    assert cli("down").stdout.split()[::2] == ["api", "db"]
    assert events(project)[2:] == ["-api", "-db"]
    assert runs("unfinished") == []


def test_independent_services_stop_side_by_side(project, sup):
    def meeting(own, other):
        wait = f"touch {own}; until test -e {other}; do sleep 0.02; done"
        return noting(own, wait, kill_after_s=20)

    sup.up(write_stack(project, a=meeting("a", "b"), b=meeting("b", "a"))).down()
    assert sorted(events(project)[2:]) == ["-a", "-b"]


def test_down_spares_other_runs_of_the_workspace_and_may_be_repeated(project, sup, cli, runs):
    assert "no service" in cli("down").stderr
    stack = sup.up(write_stack(project, db={}))
    sup.start(["sleep", "50"], name="mine", workspace=stack.workspace)

    assert [status.outcome for status in stack.down().values()] == ["stopped"]
    assert stack.down() == {}
    assert [each.name for each in runs("unfinished")] == ["mine"]


def test_the_stack_of_a_deleted_checkout_can_be_taken_down(project, sup, cli, runs):
    sup.up(write_stack(project, db={}))
    shutil.rmtree(project)
    cli("down", "--cwd", project, cwd=project.parent)
    assert runs("unfinished") == []
