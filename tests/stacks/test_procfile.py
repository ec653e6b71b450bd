"""A project that runs under honcho or foreman runs under `up` as it is."""

import json
import subprocess

import pytest

import runward
from support import RUNWARD
from support.programs import free_port
from support.stacks import IDLE, events


def outputs(stack):
    lines = {name: run.poll(wait_s=20, until_output="\n") for name, run in stack.services.items()}
    return {name: output.stdout.strip() for name, output in lines.items()}


def test_a_watcher_that_ends_with_its_input_stays_up(project, cli):
    (project / "Procfile").write_text("css: echo watching; timeout 50 cat\n")
    assert cli("up").stdout.startswith("css is running")


@pytest.mark.parametrize("origin", [".env", "environment"])
def test_web_gets_the_given_port_and_the_others_count_on(project, sup, monkeypatch, origin):
    port = free_port()
    monkeypatch.setenv("PORT", "1" if origin == ".env" else str(port))
    (project / ".env").write_text(f"PORT={port}\n" if origin == ".env" else "")
    (project / "Procfile").write_text(
        f"api: echo $PORT $PS; {IDLE}\nweb: printenv PORT; {IDLE}\njob: printenv PORT; {IDLE}\n"
    )
    said = outputs(sup.up(project, ["web", "job"]))
    assert said["web"] == str(port) != said["job"]
    assert sup.up(project, ["web"]).env("api")["PORT"] == str(port + 100)

    # Another caller, such as an agent's server, has no PORT.
    monkeypatch.delenv("PORT")
    assert sup.up(project, ["web", "job"]).replaced == {}


def test_with_no_port_given_they_count_from_5000_unless_another_checkout_does(project, tmp_path):
    """A network namespace of its own keeps these ports free."""
    if subprocess.run(["unshare", "-Urn", "true"], capture_output=True).returncode:
        pytest.skip("there are no user namespaces")
    (other := tmp_path / "other").mkdir()
    for each in (project, other):
        (each / "Procfile").write_text(f"api: {IDLE}\nweb: {IDLE}\n")
    up, down = f"{RUNWARD} up --json", f"{RUNWARD} down >&2"
    line = f"{up}; {up} --cwd {other}; {down}; {down} --cwd {other}; {up} --cwd {other}"
    argv = ["unshare", "-Urn", "sh", "-c", f"{line}; {down} --cwd {other}"]
    done = subprocess.run(argv, cwd=project, capture_output=True, text=True, timeout=50)

    ports = [json.loads(each)["port"] for each in done.stdout.splitlines()]
    assert ports[:2] == ports[4:] == [5000, 5100] and min(ports[2:4]) >= 20000
    assert done.stderr.count("its usual port") == 1
    assert f"web has port {ports[3]}, because its usual port 5100 is taken" in done.stderr


def test_a_port_that_is_no_number(project, sup):
    (project / "Procfile").write_text("web: true\n")
    (project / ".env").write_text("PORT=http\n")
    with pytest.raises(runward.InvalidArgumentError, match=r"PORT in .*\.env is not a number"):
        sup.up(project)


def test_no_port_variable_misleads_the_clients_of_an_entry_that_ignores_its_port(project, sup):
    (project / "Procfile").write_text(f"redis: {IDLE}\nweb: echo ${{REDIS_PORT:-6379}}; {IDLE}\n")
    assert sup.up(project).services["web"].output() == b"6379\n"


def test_the_development_file_goes_first_unless_another_is_named(project, cli):
    (project / "Procfile").write_text("web: echo production >>events\n")
    (project / "Procfile.dev").write_text("web: echo development >>events\n")
    assert "using Procfile.dev\n" in cli("up").stderr
    assert "using Procfile\n" in cli("up", "--file", "Procfile").stderr
    assert events(project) == ["development", "production"]


def test_release_runs_first_and_once(project, cli):
    (project / "Procfile").write_text(
        f"web: echo web >>events; {IDLE}\nrelease: sleep 0.4; cat; echo release >>events\n"
    )
    for command in ("up", "up", "stop web", "up", "restart web --until-ready"):
        cli(*command.split())
    assert events(project) == ["release", "web", "web", "web"]


def test_nothing_starts_after_a_failed_release(project, cli):
    (project / "Procfile").write_text("release: exit 3\nweb: touch events\n")
    last = json.loads(cli("up", "--json", code=1).stdout.splitlines()[-1])
    assert (last["name"], last["outcome"]) == ("web", "skipped")
