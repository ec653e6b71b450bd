"""The same commands on a target that cannot be handed our descriptors."""

import os
import random
import signal

import pytest

import runward
from support.sshd import Sshd
from support.state import stored_paths


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    with Sshd(tmp_path_factory.mktemp("sshd")) as server:
        yield server


@pytest.fixture
def remote(sshd, home):
    """The flags that choose it."""
    return ["--target", sshd.allow(home)]


def test_run_passes_input_and_all_output_whatever_the_cap(cli, sshd, remote):
    data = os.fsdecode(random.Random(0).randbytes(3_000_000))
    script = "cat; echo $HOME >&2; exit 3"
    done = cli("run", *remote, "--max-output-bytes", "1K", "-c", script, input=data, code=3)
    assert done.stderr == f"{sshd.user_home}\n"
    assert done.stdout == data
    assert stored_paths(sshd.runward_home, "*spool") == []


def test_a_program_need_not_read_its_input(cli, remote):
    assert cli("run", *remote, "head", "-n1", input="y\n" * 1_000_000).stdout == "y\n"


def test_a_signal_stops_the_remote_run(cli, sshd, remote):
    process = cli.begin("run", *remote, "--name", "nap", "-c", "echo ready; sleep 30")
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    with runward.Supervisor(sshd.runward_home) as there:
        assert there.get("nap").status().outcome == "stopped"


def test_an_id_alone_finds_its_target(cli, remote):
    run_id = cli("start", *remote, "--stdin", "pty", "cat").stdout.strip()
    assert "hello" in cli("send", run_id, "hello", "--until-output", "hello").stdout
    terminal = cli.at_terminal("attach", run_id)
    terminal.expect(b"hello")
    terminal.type(b"\x1d")
    assert terminal.finish() == 0
    assert cli.json("ps", "--all-targets", "--state", "running")[0]["run_id"] == run_id
    assert cli.json("stop", run_id)["target"] == "tb"


def test_a_batch_prints_all_output_and_is_retried_by_id(cli, remote):
    script = 'seq {}; [ {} != 3 ] || [ -n "$(rm -v again 2>/dev/null)" ] || ! touch again'
    flags = [*remote, "-k", "--max-output-bytes", "100"]
    failed = cli("batch", *flags, "-c", script, input="1000\n3\n", code=1)
    assert failed.stdout.split() == [str(n) for n in (*range(1, 1001), 1, 2, 3)]
    assert cli("retry", failed.stderr.split()[1].partition("/")[0]).stdout == "1\n2\n3\n"


def test_targets_and_doctor_say_how_to_install_runward_where_it_is_missing(cli, sshd, home):
    home.mkdir()
    missing = sshd.settings("bare", command="no-runward-here")
    (home / "config.toml").write_text(sshd.settings("tb") + missing)
    shown = cli("targets").stdout
    rows = [line.split() for line in shown.splitlines()[2:4]]
    assert rows == [["tb", "ssh", "yes", runward.__version__], ["bare", "ssh", "no", "-"]]
    assert "pip install" in shown
    assert "pip install" in cli("doctor", "--target", "bare", code=1).stdout
