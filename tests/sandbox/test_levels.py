"""Each version of Landlock refuses the same, for root and for an ordinary user."""

import ctypes
import errno
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import runward
from support import RUNWARD, hosts
from support.http_server import configure
from support.installation import ORDINARY_ID, Installation

KERNEL_ABI = ctypes.CDLL(None).syscall(444, 0, 0, 1)
ALLOWED = {
    "write in cwd", "rewrite in cwd", "write in writable", "write in TMPDIR", "write /dev/null",
    "read outside", "read beside a credential", "own socket", "own terminal", "own limits",
    "signal own child", "own port", "move between directories",
}  # fmt: skip


@pytest.fixture(scope="module")
def copy():
    with Installation() as installation:
        for name in ("host.py", "attempts.py"):
            Path(shutil.copy(Path(__file__).with_name(name), installation.root)).chmod(0o644)
        yield installation


@pytest.mark.parametrize("who", ["root", "ordinary"])
@pytest.mark.parametrize("abi", range(1, 10))
def test_what_is_refused_and_that_the_next_run_is_free(copy, abi, who):
    if abi > KERNEL_ABI or (who == "root" and os.geteuid() != 0):
        pytest.skip("it needs a newer kernel, or root")
    top = Path(tempfile.mkdtemp(dir=copy.scratch))
    identity = {}
    if who == "ordinary" and os.geteuid() == 0:
        os.chown(top, ORDINARY_ID, ORDINARY_ID)
        identity = {"user": ORDINARY_ID, "group": ORDINARY_ID, "extra_groups": []}
    environment = {
        "PATH": os.defpath,
        "HOME": f"{top}/user",
        "RUNWARD_HOME": f"{top}/state",
        "RUNWARD_FORCE_LANDLOCK": str(abi),
    }
    # The tests' own interpreter may live where only root can read.
    argv = ["/usr/bin/python3", copy.root / "host.py"]
    report = json.loads(subprocess.check_output(argv, cwd=top, env=environment, **identity))

    (inside, has_capabilities), (after, has_them_after) = report["inside"], report["after"]
    assert {name for name, is_allowed in inside.items() if is_allowed} == ALLOWED
    assert report["untouched"] == "# made up\n"
    assert [name for name, is_allowed in after.items() if not is_allowed] == []
    assert (has_capabilities, has_them_after, report["uid"] == 0) == (False, *[who == "root"] * 2)

    confined, free = report["statuses"]
    parts = ["files", "protected_files", "signals", "unix_sockets", "tcp", "hosts"]
    assert confined["sandbox_enforced"] == parts
    assert {each["kind"] for each in confined["denied"]} == {"write", "connect", "signal"}
    assert free["runner_pid"] == confined["runner_pid"]
    assert not {"sandbox_enforced", "warnings"} & free.keys()

    levels = {"sandbox": 1, "allow_ports": 4, "sandbox_signals": 1, "sandbox_unix_sockets": 1}
    assert all(report["capabilities"][name] == (abi >= level) for name, level in levels.items())


@pytest.mark.parametrize(
    ("abi", "fields"), [(0, {"sandbox": True}), (3, {"no_network": True, "allow_ports": [1]})]
)
def test_what_the_kernel_cannot_do_is_unsupported(sup, project, monkeypatch, abi, fields):
    monkeypatch.setenv("RUNWARD_FORCE_LANDLOCK", str(abi))
    for start in (
        lambda: sup.run(["touch", "ran"], cwd=project, **fields),
        lambda: sup.start_batch([["touch", "ran"]], cwd=project, **fields),
        lambda: sup.start_batch([{"argv": ["touch", "ran"], **fields}], cwd=project),
    ):
        with pytest.raises(runward.UnsupportedError):
            start()
    assert not (project / "ran").exists()


@pytest.mark.parametrize("abi", [0, 1])
def test_every_surface_starts_or_refuses_alike(project, home, monkeypatch, abi):
    """`accept_unconfined` never stands for doing without the whole sandbox."""
    monkeypatch.setenv("RUNWARD_FORCE_LANDLOCK", str(abi))
    configure(home, "" if abi else '[policy]\naccept_unconfined = ["signals", "unix_sockets"]\n')
    service = "[services.a]\nonce = true\nsandbox = true\ncommand = 'touch up'\n"
    (project / "runward.toml").write_text(service)
    for line in (
        "run --sandbox touch run",
        "batch --sandbox -- touch ::: batch",
        "up",
        "mcp --sandbox",
    ):
        argv = [RUNWARD, *line.split()]
        done = subprocess.run(argv, cwd=project, input="", capture_output=True, text=True)
        assert (done.returncode == 0, "sandbox" in done.stderr) == (abi > 0, abi == 0), done.stderr
    assert len(list(project.iterdir())) == (4 if abi else 1)


def test_a_retry_on_a_kernel_without_landlock_does_not_run_free(sup, project, monkeypatch):
    batch = sup.start_batch([["sh", "-c", "echo >>ran; false"]], cwd=project, sandbox=True)
    batch.wait()
    monkeypatch.setenv("RUNWARD_FORCE_LANDLOCK", "0")
    batch.retry()
    batch.wait()
    status = batch.task(0).status()
    assert (status.outcome, status.attempt) == ("exec_failed", 2)
    assert "no Landlock" in status.error
    assert (project / "ran").read_text() == "\n"


def test_a_warning_is_told_while_it_runs_and_in_a_batchs_summary(sup, project):
    fields = {"cwd": project, "sandbox": True, "no_network": True, "allow_hosts": ["one.test"]}
    run = sup.start(["sleep", "30"], **fields)
    (warning,) = run.status().warnings
    assert "no_network outranks allow_hosts" in warning
    assert run.stop().status.warnings == [warning]
    assert warning in sup.start_batch([["true"]], **fields).wait().warnings[0]


@pytest.mark.parametrize(
    ("abi", "level", "words"), [(0, "warning", "no Landlock"), (1, "ok", "signals, sockets")]
)
def test_doctor_says_what_is_missing(monkeypatch, abi, level, words):
    monkeypatch.setenv("RUNWARD_FORCE_LANDLOCK", str(abi))
    checks = json.loads(subprocess.check_output([RUNWARD, "doctor", "--json"]))["checks"]
    (finding,) = (each for each in checks if each["check"] == "landlock")
    assert finding["level"] == level
    assert words in finding["detail"]


#: Executes its arguments under a filter that has a listener.
WITH_LISTENER = """
import ctypes, os, struct, sys
libc = ctypes.CDLL(None)
allow = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
seccomp = {"x86_64": 317, "aarch64": 277}[os.uname().machine]
assert libc.prctl(38, 1, 0, 0, 0) == 0
os.set_inheritable(libc.syscall(seccomp, 1, 8, struct.pack("HP", 1, ctypes.addressof(allow))), True)
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.mark.parametrize(
    ("prefix", "words"),
    [
        ([sys.executable, "-c", WITH_LISTENER], "one seccomp listener"),
        (hosts.failing(errno.EPERM, ["process_vm_readv"]), "denies process_vm_readv"),
    ],
    ids=["listener", "memory"],
)
def test_where_no_broker_can_work_the_sandbox_is_unsupported(prefix, words):
    assert words in hosts.command(prefix, "doctor")
    assert hosts.printed(prefix, "print(sup.targets()[0].capabilities['sandbox'])") == "False\n"


def test_without_the_table_of_unix_sockets_a_refusal_names_its_cause(project):
    code = "import socket as s; a = s.create_server('a', family=1); s.socket(1).connect('a')"
    script = "print(sup.run(sys.argv[2:], cwd=sys.argv[1], sandbox=True).warnings)"
    # The question for that table is sent with `sendto`.
    prefix = hosts.failing(errno.EPERM, ["sendto"])
    assert "unix_diag" in hosts.printed(prefix, script, project, "/usr/bin/python3", "-c", code)
    assert "unix_diag" in hosts.command(prefix, "doctor")
