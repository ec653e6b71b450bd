"""What a program is started with, how it can end, and requests that are wrong."""

import json
import os
import pickle
import stat
import sys

import pytest

import runward
from support.state import stored_paths
from support.trees import start_ready


@pytest.mark.parametrize(
    ("command", "outcome", "exit_code", "signal"),
    [
        ("exit 0", "exited", 0, None),
        ("exit 1", "exited", 1, None),
        ("exit 137", "exited", 137, None),
        ("kill -9 $$", "killed", None, "SIGKILL"),
        ("kill -TERM $$", "killed", None, "SIGTERM"),
        ("ulimit -c 0; kill -SEGV $$", "crashed", None, "SIGSEGV"),
    ],
)
def test_endings_are_told_apart(each_sup, command, outcome, exit_code, signal):
    done = each_sup.run(command, shell=True)
    assert (done.outcome, done.exit_code, done.signal) == (outcome, exit_code, signal)
    assert done.success == (exit_code == 0)


def test_exit_0_after_our_term_is_no_success(each_sup):
    polite = "trap 'exit 0' TERM; (echo ready; exec sleep 30) & wait"
    stopped = start_ready(each_sup, polite).stop(20).status
    timed_out = each_sup.run(polite, shell=True, timeout_s=1)
    assert (stopped.outcome, stopped.exit_code, stopped.success) == ("stopped", 0, False)
    assert (timed_out.outcome, timed_out.exit_code, timed_out.success) == ("timeout", 0, False)


def test_a_program_leads_its_own_session_and_has_only_three_descriptors(each_sup):
    code = "import os; print(os.getsid(0) == os.getpgrp() == os.getpid(), os.listdir('/dev/fd'))"
    assert each_sup.run([sys.executable, "-c", code]).stdout == b"True ['0', '1', '2', '3']\n"


def test_what_cannot_be_executed_is_a_result_with_the_reason(each_sup, tmp_path):
    (tmp_path / "plain").write_text("true\n")
    for name, content in (("orphan", "#!/no/such/shell\n"), ("bare", "true\n")):
        (tmp_path / name).write_text(content)
        (tmp_path / name).chmod(0o755)
    for argv, cwd, words in [
        (["no-such-program"], tmp_path, ["no-such-program", "No such file", "PATH"]),
        (["ls -l"], tmp_path, ["one word an item"]),
        (["./plain"], tmp_path, ["./plain", "Permission denied"]),
        (["./orphan"], tmp_path, ["interpreter"]),
        (["./bare"], tmp_path, ["#!"]),
        (["true"], tmp_path / "gone", [str(tmp_path / "gone"), "No such file"]),
        (["true", "x" * 200_000], tmp_path, ["too long"]),
    ]:
        status = each_sup.start(argv, cwd=cwd).status()
        assert (status.state, status.outcome, status.exit_code) == ("finished", "exec_failed", None)
        assert [word for word in words if word not in status.error] == []


def test_the_program_is_found_on_the_runs_own_path_from_its_own_directory(sup, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/tool").write_text("#!/bin/sh\necho found\n")
    (tmp_path / "bin/tool").chmod(0o755)
    assert sup.run(["tool"], cwd=tmp_path, env={"PATH": "/nowhere:bin"}).stdout == b"found\n"
    assert sup.run("echo $0", shell=True, env={"PATH": ""}).stdout.endswith(b"bash\n")


def test_environment_and_directory_are_the_callers_at_each_call(sup, monkeypatch, tmp_path):
    for value in ("one", "two"):
        (tmp_path / value).mkdir()
        monkeypatch.chdir(tmp_path / value)
        monkeypatch.setenv("COLOUR", value)
        done = sup.run("echo $COLOUR $SHAPE $(basename $(pwd -P))", shell=True, env={"SHAPE": "o"})
        assert done.stdout.decode() == f"{value} o {value}\n"
    assert sup.run(["/usr/bin/env"], clear_env=True, env={"A": "b=c"}).stdout == b"A=b=c\n"


def test_a_runs_environment_and_input_are_never_stored(sup, home, monkeypatch):
    monkeypatch.setenv("INHERITED", "secret-one")
    done = sup.run(["true"], env={"GIVEN": "secret-two"}, input="secret-three", name="n")
    sup.start_batch([["true"]]).wait()
    stored = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    assert b"secret" not in stored + json.dumps(done.to_json()).encode()


def test_state_is_private(sup, home):
    sup.run(["echo", "x"], name="n", idempotency_key="k")
    sup.start_batch([["echo", "x"]]).wait()
    sup.set_max_running(3)
    sup.close()
    kept = [home, *(path for path in stored_paths(home) if "live" not in path.parts)]
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in kept}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_bytes_that_are_not_utf8_work_everywhere(each_sup, tmp_path):
    directory = os.fsencode(tmp_path) + b"/\xff\xed\xa0"
    os.mkdir(directory)
    script = b'printf "%s|%s|" "$0" "$V"; cat; pwd -P'
    done = each_sup.run(
        [b"sh", b"-c", script, b"\xfe"], cwd=directory, env={"V": b"\xfd"}, input=b"\0\xfc|"
    )
    assert done.stdout == b"\xfe|\xfd|\0\xfc|" + directory + b"\n"
    assert (os.fsencode(done.cwd), os.fsencode(done.argv[3])) == (directory, b"\xfe")


def test_large_input_is_fed_while_output_is_read(each_sup):
    data = os.urandom(3_000_000)
    assert each_sup.run(["cat"], input=data).stdout == data
    assert each_sup.run(["true"], input=data).success


def test_cpu_and_peak_memory_belong_to_one_run(sup):
    hog = "import time; x = b'x' * (80 << 20)\nwhile time.process_time() < 0.3: pass"
    heavy = sup.run(["sh", "-c", '"$0" -c "$1"; :', sys.executable, hog])
    light = sup.run(["true"])
    assert heavy.cpu_s >= 0.29 > light.cpu_s
    assert heavy.max_rss_bytes > 80 << 20
    assert light.max_rss_bytes < 10 << 20


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"argv": ["a\0b"]}, "invalid_argument", "NUL"),
        ({"argv": []}, "invalid_argument", "no program"),
        ({"cwd": "a/" * 200_000}, "invalid_argument", "cwd is longer"),
        ({"argv": "ls -l"}, "invalid_argument", "command"),
        ({"argv": ["ls", 1]}, "invalid_argument", "must be text"),
        ({"argv": ["\ud800"]}, "invalid_argument", "surrogate"),
        ({"command": "true"}, "invalid_argument", "exactly one"),
        ({"timeout_s": float("nan")}, "invalid_argument", "timeout_s must be a finite"),
        ({"timeout_s": -1}, "invalid_argument", "timeout_s must be at least 0"),
        ({"timeout_s": True}, "invalid_argument", "a number"),
        ({"kill_after_s": float("inf")}, "invalid_argument", "kill_after_s"),
        ({"max_output_bytes": 1.5}, "invalid_argument", "whole number"),
        ({"timeout": 1}, "invalid_argument", "Did you mean timeout_s"),
        ({"env": {"A=B": "c"}}, "invalid_argument", "'='"),
        ({"env": {"A": "se\0cret"}}, "invalid_argument", "env['A'] contains a NUL"),
        ({"name": "../x"}, "invalid_argument", "name"),
        ({"name": "x\n"}, "invalid_argument", "name"),
        ({"name": "r-0123456789ab"}, "invalid_argument", "looks like an id"),
        ({"workspace": ".."}, "invalid_argument", "workspace"),
        ({"stdin": "tty"}, "invalid_argument", "closed, pipe, pty"),
        ({"name": "x" * 129}, "limit_exceeded", "128"),
        ({"idempotency_key": "x" * 129}, "limit_exceeded", "128"),
        ({"target": "elsewhere"}, "denied", "allowlist"),
    ],
)
def test_a_bad_request_is_explained_and_leaves_nothing(sup, home, fields, code, words):
    with pytest.raises(runward.Error) as caught:
        sup.start(**{"argv": ["true"], **fields})
    assert caught.value.code == code
    assert words in str(caught.value)
    assert not home.exists()


def test_a_string_needs_shell_true(sup):
    with pytest.raises(runward.InvalidArgumentError, match="shell=True"):
        sup.start("ls -l")


@pytest.mark.parametrize("reference", ["../x", "/etc/passwd", "", "a\0", 7])
def test_an_id_is_never_a_path(sup, reference):
    with pytest.raises(runward.InvalidArgumentError):
        sup.get(reference)


@pytest.mark.parametrize(
    "reference", ["r-0123456789ab", "b-0123456789ab/0", "b-0123456789ab/../x", "nobody"]
)
def test_an_unknown_id_is_not_found(sup, reference):
    with pytest.raises(runward.NotFoundError) as caught:
        sup.get(reference)
    assert pickle.loads(pickle.dumps(caught.value)).hint == caught.value.hint != ""


def test_a_state_directory_that_cannot_be_made_points_to_runward_home(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(runward.StorageError, match="RUNWARD_HOME"):
        runward.Supervisor(tmp_path / "file/home").start(["true"])


def test_a_state_directory_from_a_newer_version_is_refused(home):
    home.mkdir()
    (home / "format").write_text("4\n")
    with pytest.raises(runward.StorageError, match="Upgrade"):
        runward.Supervisor()


def test_check_raises_with_the_status(sup):
    with pytest.raises(runward.RunFailedError, match="exited with code 2") as caught:
        sup.run("echo why >&2; exit 2", shell=True, check=True)
    assert caught.value.status.stderr == b"why\n"
