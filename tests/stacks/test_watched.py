"""Services with `watch`, which do not finish when they fail."""

from support import eventually
from support.stacks import IDLE, write_stack


def test_up_tells_of_a_broken_service_and_its_fix_brings_up_the_rest(project, cli, runs):
    (project / "api.sh").write_text("echo SyntaxError; exit 1")
    api = {"command": ". ./api.sh", "watch": ["*.sh"], "ready_output": "up", "max_restarts": 0}
    write_stack(project, api=api, web={"depends_on": ["api"]})
    for _ in range(2):
        done = cli("up", code=1)
        said = done.stdout + done.stderr
        assert "failed, and waits for a change" in said and "SyntaxError" in said
    assert "failed, watching" in cli("ps").stdout

    (project / "api.sh").write_text(f"echo up; {IDLE}")
    eventually(lambda: [run.state for run in runs("unfinished")] == ["running"] * 2)
    cli("up")
    cli("down")
    assert runs("unfinished") == []


def test_a_step_runs_again_on_a_change_only_if_it_has_a_watch_of_its_own(project, cli, runs):
    (project / "schema").write_text("1")
    generate = {"command": "cat schema >> made", "once": True, "watch": ["schema"]}
    migrate = {"command": "true", "once": True}
    web = {"depends_on": ["generate", "migrate"]}
    write_stack(project, generate=generate, migrate=migrate, web=web)
    with (project / "runward.toml").open("a") as file:
        file.write('[defaults]\nwatch = ["runward.toml"]\n')
    cli("up")
    cli("up")
    assert {run.name for run in runs("unfinished")} == {"generate", "web"}

    (project / "schema").write_text("2")
    eventually(lambda: (project / "made").read_text() == "12")


def test_a_bad_glob_names_its_line(project, cli):
    (project / "runward.toml").write_text('[services.api]\ncommand = "true"\nwatch = ["[a"]\n')
    said = cli("up", code=1).stderr
    assert "is not a glob" in said and "3" in said.partition("runward.toml")[2][:8]
