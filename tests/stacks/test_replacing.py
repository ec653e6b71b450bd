"""What `up` replaces, what it leaves running, and what it says of both."""

import sys

import pytest

import runward
from support.stacks import IDLE, events, noting, write_stack

SERVER = {"command": f"exec {sys.executable} -m http.server -b 127.0.0.1 $PORT", "port": "auto"}


def test_up_says_why_and_spares_a_datastore(project, cli, home):
    db = noting("db", env_file=[])
    write_stack(project, db=db, api={})
    cli("up")
    (project / ".env").write_text("TOKEN=hunter2\n")
    write_stack(project, db=db, api={"command": f"true; {IDLE}"})

    assert "api is started anew, because command and $TOKEN changed\n" in cli("up").stderr
    assert events(project) == ["+db"]
    assert all(b"hunter2" not in path.read_bytes() for path in (home / "stacks").iterdir())


def test_a_new_port_replaces_only_the_services_that_show_a_need_of_it(project, sup):
    services = {"db": {}, "user": {"command": f"echo $DOCS_PORT; {IDLE}"}}
    sup.up(write_stack(project, **services))
    stack = sup.up(write_stack(project, **services, docs=SERVER))
    assert stack.replaced == {"user": "$DOCS_PORT changed"}
    assert stack.warnings == ["db started without $DOCS_PORT. Restart any that needs it."]


def test_leaving_a_block_spares_what_was_up_before(project, sup, runs):
    sup.up(write_stack(project, db={}, api={"depends_on": ["db"]}), ["db"])
    with sup.up(project):
        assert len(runs("unfinished")) == 2
    assert [run.name for run in runs("unfinished")] == ["db"]


def test_replicas(project, sup, cli, runs):
    web = SERVER | {"replicas": 2, "env": {"N": "${RUNWARD_REPLICA}"}}
    stack = sup.up(write_stack(project, web=web, proxy={"depends_on": ["web"]}))
    assert list(stack.services) == ["web.1", "web.2", "proxy"]
    one, two = (str(stack.services[name].status().port) for name in ("web.1", "web.2"))
    own = stack.env("web.2")
    assert (own["N"], own["PORT"], own["WEB_PORT"], own["WEB_2_PORT"]) == ("2", two, one, two)
    assert len(cli("restart", "web").stdout.split()) == 2
    logged = cli("logs", "web").stdout
    assert "web.1 | " in logged and "web.2 | " in logged
    assert "take one replica: web.1, web.2" in cli("logs", "web", "--raw", code=2).stderr
    assert len(cli("stop", "web").stdout.splitlines()) == 2

    write_stack(project, web=web | {"replicas": 1}, proxy={"depends_on": ["web"]})
    assert sup.up(project).replaced == {}
    assert {run.name for run in runs("unfinished")} == {"web.1", "proxy"}
    assert list(stack.down(["web"])) == ["proxy", "web.1"]


def test_a_service_without_autostart_starts_when_named_or_needed(project, sup):
    extra = {"autostart": False}
    services = {"admin": extra, "cache": extra, "api": {"depends_on": ["cache"]}}
    assert list(sup.up(write_stack(project, **services)).services) == ["cache", "api"]
    assert list(sup.up(project, ["admin"]).services) == ["admin"]

    services["admin"] = extra | {"env": {"A": "1"}}
    assert sup.up(write_stack(project, **services)).replaced == {"admin": "$A changed"}


def test_down_with_names_takes_their_dependants_too(project, sup, cli, runs):
    step = {"command": "true", "once": True, "depends_on": ["db"]}
    stack = sup.up(write_stack(project, db={}, step=step, api={"depends_on": ["step"]}, docs={}))
    with pytest.raises(runward.NotFoundError, match="Did you mean docs"):
        stack.down(["api", "doks"])
    assert cli("down", "db").stdout == "api stopped\ndb stopped\n"
    assert "no such service" in cli("down", "db").stderr
    assert [run.name for run in runs("unfinished")] == ["docs"]


def test_the_services_of_a_named_file_outlast_an_up_of_the_usual_one(project, sup, cli, runs):
    write_stack(project / "extra", tool={"env": {"A": "1"}})
    (project / "extra/runward.toml").rename(project / "extra/tools.toml")
    write_stack(project, db={})
    assert sup.up(project, file="extra/tools.toml").file == str(project / "extra/tools.toml")
    assert cli("env", "tool").stdout == "export A=1\n"

    cli("up")
    cli("stop", "tool")
    cli("restart", "tool")
    assert {run.name: run.cwd for run in runs("unfinished")} == {
        "db": str(project),
        "tool": str(project / "extra"),
    }
    assert len(cli("down").stdout.splitlines()) == 2
    assert "No such file" in cli("up", "--file", "absent", code=1).stderr
