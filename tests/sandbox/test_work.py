"""The sandbox through a run's whole life, its ports, and the limits for generated code."""

import json
import socket
import subprocess
import sys

import pytest

import runward
from sandbox.samples import WORKS
from support import RUNWARD, eventually
from support.mcp_client import serve

PORTS = f"""
import json, socket, sys
allowed, other = (("127.0.0.1", int(port)) for port in sys.argv[1:])
{WORKS}
print(json.dumps([works(action) for action in (
    lambda: socket.socket().connect(allowed),
    lambda: socket.socket().connect(other),
    lambda: socket.socket().bind(("127.0.0.1", 0)),
    lambda: socket.socket().sendto(b"x", socket.MSG_FASTOPEN, other),
    lambda: socket.socket().sendmsg([b"x"], [], socket.MSG_FASTOPEN, other),
    lambda: socket.socket(proto=262).connect(other),  # MPTCP
    lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", allowed),
)]))
"""


def test_probes_stop_commands_and_later_attempts_are_confined(sup, project, outside):
    def step(name):
        return f"touch {outside}/{name}; test -e $TMPDIR/mark && echo {name} >>seen"

    run = sup.start(
        f"test ! -e $TMPDIR/mark && touch $TMPDIR/mark && {step('program')}; exec sleep 60",
        shell=True,
        cwd=project,
        sandbox=True,
        ready_command=step("ready"),
        health_command=step("health"),
        health_interval_s=0.05,
        stop_command=step("stop"),
    )
    assert run.wait(30, until_ready=True).ready
    eventually(lambda: "health" in (project / "seen").read_text())
    run.restart()
    assert run.wait(30, until_ready=True).attempt == 2
    run.stop(30)

    seen = (project / "seen").read_text().split()
    assert [seen.count(name) for name in ("program", "ready", "stop")] == [2, 2, 2]
    assert list(outside.iterdir()) == []


def test_kept_leftovers_keep_the_sandbox_and_their_temporary_directory(
    sup, confined, home, project, outside
):
    later = f"until test -e go; do sleep 0.05; done; cat $TMPDIR/file; touch {outside}/new"
    line = f"echo kept >$TMPDIR/file; timeout 30 sh -c '{later}' &"
    done = confined(line, leftovers="keep", linger_s=0)
    (project / "go").touch()
    leftovers = sup.get(done.leftovers_run_id)

    assert leftovers.wait().sandbox_enforced == done.sandbox_enforced
    assert leftovers.output() == b"kept\n"
    assert list(outside.iterdir()) == list((home / "tmp").iterdir()) == []


def test_it_holds_without_a_subreaper(each_sup, project, outside):
    line = f"touch new && ! touch {outside}/new"
    assert each_sup.run(line, shell=True, cwd=project, sandbox=True).success


@pytest.mark.parametrize(("sandbox", "level"), [(True, "1"), (True, "own"), (False, "own")])
def test_only_the_allowed_ports_are_reached(sup, project, monkeypatch, sandbox, level):
    monkeypatch.setenv("RUNWARD_FORCE_LANDLOCK", level)
    if not sandbox and not sup.targets()[0].capabilities["allow_ports"]:
        pytest.skip("with no sandbox, allow_ports needs Linux 6.7")
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        allowed, other = (server.getsockname()[1] for server in (one, two))
        argv = [sys.executable, "-c", PORTS, str(allowed), str(other)]
        done = sup.run(argv, cwd=project, sandbox=sandbox, no_network=True, allow_ports=[allowed])
        closed = sup.run(argv, cwd=project, sandbox=sandbox, no_network=True)
        free = sup.run(argv, cwd=project, sandbox=sandbox)

    assert json.loads(done.stdout) == [True, *[False] * 6]
    assert json.loads(closed.stdout) == [False] * 7
    assert json.loads(free.stdout)[:3] == [not sandbox, not sandbox, True]
    assert "tcp" in done.sandbox_enforced
    assert ("tcp" in (free.sandbox_enforced or [])) == sandbox


def test_a_service_may_use_its_own_port(sup, project):
    run = sup.start(
        f"{sys.executable} -m http.server --bind 127.0.0.1 $PORT",
        shell=True,
        cwd=project,
        timeout_s=60,
        sandbox=True,
        no_network=True,
        allow_ports=[],
        port="auto",
        ready_http="/",
    )
    assert run.wait(30, until_ready=True).ready
    run.stop()


def test_max_processes_ends_the_tree_without_grace(sup):
    line = "trap '' TERM; for n in 1 2 3 4 5 6; do (setsid sleep 30 &); done; wait; sleep 30"
    done = sup.run(line, shell=True, max_processes=5, kill_after_s=30)
    assert (done.outcome, done.signal, done.tree_clean) == ("limit", "SIGKILL", True)
    assert "over the limit of 5" in done.error
    assert sup.run("sleep 0.2 & sleep 0.2 & wait", shell=True, max_processes=3).success


def test_max_file_mb_cuts_a_file_and_says_so(sup, confined, project):
    argv = ["dd", "if=/dev/zero", "of=big", "bs=1M", "count=3"]
    done = sup.run(argv, cwd=project, max_file_mb=1)
    assert (done.outcome, (project / "big").stat().st_size) == ("limit", 1 << 20)
    assert "max_file_mb" in done.error

    done = confined(f"ulimit -f unlimited; {' '.join(argv)}; exit $?", max_file_mb=0.5)
    assert (project / "big").stat().st_size == 1 << 19
    assert any("max_file_mb" in each for each in done.warnings)

    assert len(sup.run("head -c 2000000 /dev/zero", shell=True, max_file_mb=1).stdout) == 2_000_000
    assert sup.run(argv, cwd=project).success


def test_the_flags(project, outside, user):
    flags = [
        "--sandbox",
        "--writable",
        outside,
        "--writable",
        "@caches",
        "--hidden",
        "~/.gitconfig",
    ]
    flags += ["--no-network", "--allow-ports", "1", "--max-processes", "9", "--max-file-mb", "1"]
    line = f"touch {outside}/new && ! cat ~/.gitconfig && ! touch ~/new"
    subprocess.run([RUNWARD, "run", *flags, "-c", line], cwd=project, check=True)


def test_through_mcp(project, outside):
    with serve() as client:
        reply = client.call(
            "run_start",
            command=f"touch {outside}/new",
            cwd=str(project),
            sandbox=True,
            writable="@caches",
            no_network=True,
            allow_ports=[1],
            wait_s=30,
        )
    assert (reply["exit_code"], reply["sandbox_enforced"][0]) == (1, "files")
    assert any("writable" in each for each in reply["warnings"])


def test_a_session_s_command_is_restarted_where_it_ran(sup, confined, project):
    confined("mkdir sub && cd sub", session="s")
    first = sup.run("pwd; touch ../top", shell=True, sandbox=True, session="s")
    assert first.cwd == str(project / "sub")

    again = sup.get(sup.get(first.id).restart().id)
    assert (again.wait().success, again.output()) == (True, first.stdout)


def test_a_batch_s_env_file_is_not_read_for_a_task_that_hides_it(sup, project, outside):
    (file := outside / "secret").write_text("KEY=made-up\n")
    task, fields = {"argv": ["env"], "hidden": [file]}, {"cwd": project, "env_file": file}
    with pytest.raises(runward.InvalidArgumentError, match="Permission denied"):
        sup.start_batch([task], sandbox=True, **fields)

    batch = sup.start_batch([], open=True, **fields)
    with pytest.raises(runward.InvalidArgumentError, match="Permission denied"):
        batch.add([task | {"sandbox": True}])
    batch.stop()
