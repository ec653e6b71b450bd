"""The installed command, against a real SSH host."""

import json
import os
import re
import signal
import subprocess

import pytest

import runward
from support import RUNWARD, cli
from support.trees import gated


@pytest.fixture
def foreground(target, tmp_path):
    """`runward run` of a program that has printed one line, and prints another after `go`."""
    command = f"echo one; {gated(tmp_path / 'go')}; echo two; exit 7"
    with subprocess.Popen(
        [RUNWARD, "run", "--target", target, "--name", "job", "-c", command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        process_group=0,
    ) as process:
        assert process.stdout.readline() == b"one\n"
        yield process
        (tmp_path / "go").touch()


def test_run_passes_input_output_and_the_exit_code_whatever_the_cap(target):
    data = bytes(range(256)) * 2000
    flags = ("--target", target, "--max-output-bytes", "8192")
    done = cli("run", *flags, "-c", "cat; echo err >&2; exit 7", input=data, code=7)
    assert (done.stdout, done.stderr) == (data, b"err\n")


def test_an_id_alone_serves_every_later_command(target):
    started = cli("start", "--target", target, "--stdin", "pipe", "--timeout", "60", "cat")
    run_id = started.stdout.decode().strip()
    assert cli("send", run_id, "hi", "--until-output", "hi\n").stdout == b"hi\n"
    assert run_id in cli("ps", "--target", target).stdout.decode()
    assert cli("logs", run_id).stdout == b"hi\n"
    cli("stop", run_id)
    status = json.loads(cli("status", run_id, "--json").stdout)
    assert (status["target"], status["outcome"]) == (target, "stopped")


def test_a_foreground_batch_prints_every_tasks_output(target):
    lines = [b"a b", b"$(false)", b"'"]
    done = cli("batch", "--target", target, "--", "echo", "{}", input=b"\n".join(lines))
    assert sorted(done.stdout.splitlines()) == sorted(lines)


def test_ctrl_c_stops_the_remote_run(foreground, sup):
    os.killpg(foreground.pid, signal.SIGINT)
    assert foreground.wait() == 128 + signal.SIGINT
    assert sup.get("job").status().outcome == "stopped"


def test_run_rides_out_a_killed_ssh(foreground, sshd, tmp_path):
    os.kill(*sshd.clients(), signal.SIGKILL)
    (tmp_path / "go").touch()
    assert foreground.communicate() == (b"two\n", b"")
    assert foreground.returncode == 7


def test_run_names_the_run_that_it_can_no_longer_reach(foreground, sshd, tmp_path):
    sshd.stop()
    os.kill(*sshd.clients(), signal.SIGKILL)
    said = foreground.communicate()[1].decode()
    assert (foreground.returncode, "target_unreachable" in said) == (125, True)
    sshd.start()
    (tmp_path / "go").touch()
    run_id = re.search(r"r-[0-9a-f]{12}", said)[0]
    cli("wait", run_id, code=7)
    assert cli("logs", run_id).stdout == b"one\ntwo\n"


def test_targets_and_doctor_show_each_host_and_how_to_mend_it(sshd, home):
    home.mkdir()
    bare = sshd.settings("bare", command="/nowhere/runward")
    (home / "config.toml").write_text(sshd.settings("tb") + bare)
    _, well, missing = json.loads(cli("targets", "--json").stdout)
    assert (well["reachable"], well["version"]) == (True, runward.__version__)
    assert well["capabilities"]["pty"]
    assert not missing["reachable"]
    assert "pip install" in missing["error"]
    assert b"pip install" in b" ".join(cli("doctor", code=1).stdout.split())


def test_an_unlisted_target_is_denied(sshd, target):
    assert b"denied" in cli("run", "--target", sshd.HOST, "true", code=125).stderr
    assert sshd.connections() == 0


def test_a_batch_is_streamed_resumed_and_reported(target):
    batch = ("batch", "--target", target, "--line-buffer", "--tag")
    done = cli(*batch, "--stream", "--name", "n", "-j1", "--", "expr", input=b"1\n0\n", code=1)
    assert done.stdout == b"1\t1\n0\t0\n"

    assert cli(*batch, "--resume", "n", "--", "expr", input=b"1\n2\n").stdout == b"2\t2\n"
    rows = map(json.loads, cli("results", "n", "--target", target, "--json").stdout.splitlines())
    assert [(row["labels"]["1"], row["stdout"]) for row in rows] == [(n, f"{n}\n") for n in "102"]


def test_a_sandbox_is_laid_out_on_the_host(target, tmp_path):
    (project := tmp_path / "project").mkdir()
    line = "touch inside && ! touch ../outside"
    cli("run", "--target", target, "--sandbox", "--cwd", project, "-c", line)
    assert ((project / "inside").exists(), (tmp_path / "outside").exists()) == (True, False)


def test_the_fields_that_widen_a_sandbox_hold_on_the_host(target, sup, tmp_path):
    (project := tmp_path / "project").mkdir()
    fields = {"target": target, "cwd": project, "sandbox": True, "shell": True}
    line = 'test -n "$SSH_CONNECTION" && echo passed; touch .envrc; echo $NODE_USE_ENV_PROXY'
    narrow = sup.run(line, **fields)
    assert (narrow.stdout, narrow.denied[0]["what"]) == (b"\n", f"{project}/.envrc")
    assert {"protected_files", "hosts"} <= set(narrow.sandbox_enforced)

    wider = {"pass_env": ["SSH_CONNECTION"], "allow_hosts": ["one.test"], "readable": ["absent"]}
    wide = sup.run(line, **fields, **wider)
    assert wide.stdout == b"passed\n1\n"
    assert any(f"{project}/absent is in readable" in each for each in wide.warnings)


def test_a_session_s_finished_command_is_restarted(target, sup):
    cli("run", "--target", target, "--name", "job", "--session", "s", "-c", "echo ran")
    again = sup.get(sup.get("job").restart().id)
    assert (again.wait().success, again.output()) == (True, b"ran\n")
