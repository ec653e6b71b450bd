"""Services with `watch`, which do not finish when they fail."""

from support import eventually
from support.stacks import IDLE, events, write_stack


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


def test_a_change_never_restarts_it_with_the_old_values_of_an_env_file(project, cli, runs):
    (project / ".env").write_text("A=1\n")
    (project / "code").touch()
    api = {"command": f"echo $A >>events; {IDLE}", "watch": ["code"]}
    write_stack(project, api=api, db={"watch": ["code"], "env_file": []})
    cli("up")

    (project / ".env").write_text("# The same.\n\nA=1\n")
    (project / "code").write_text("1")
    eventually(lambda: events(project) == ["1", "1"])

    (project / ".env").write_text("A=2\n")
    (project / "code").write_text("2")
    [ended] = eventually(lambda: runs("finished"))
    assert ended.name == "api" and ".env has changed" in ended.error
    assert "`runward restart api`" in cli("logs", "api").stdout
    cli("restart", "api", "--until-ready")
    assert events(project) == ["1", "1", "2"]


def test_up_does_not_wait_for_the_dependant_of_a_service_that_has_ceased_to_be_ready(project, cli):
    api = {"ready_command": "test ! -e broken"}
    write_stack(project, api=api, web={"depends_on": ["api"]})
    cli("up", "api")
    (project / "broken").touch()
    cli("wait", "api", "--until-ready", "--wait-s", "0.1", code=124)
    said = cli("up", code=1).stderr
    assert "api is running, and is not ready" in said and "web has not started yet" in said
    assert "not ready" in cli("ps").stdout
