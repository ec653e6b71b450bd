"""What the user's OpenSSH settings and the other host make of a connection."""

import os
import pwd
import socket

import pytest

import runward
from support import RUNWARD, eventually, processes
from support.sshd import make_key
from targets.ssh.relay import Relay


def refusal(sup):
    with pytest.raises(runward.TargetUnreachableError) as caught:
        sup.start(["true"], target="tb")
    assert "Nothing was started" in caught.value.hint
    # A target never falls back to another.
    assert sup.list() == []
    return str(caught.value)


def test_every_call_shares_one_session(sup, sshd, target):
    for _ in range(5):
        assert sup.run(["true"], target=target).success
    assert sup.start_batch([["true"]], target=target).wait().success
    assert sshd.connections() == sshd.logins() == 1


def test_the_other_host_supplies_the_environment_and_directory(sup, sshd, target, monkeypatch):
    monkeypatch.setenv("ONLY_HERE", "1")
    show = 'echo "$ONLY_HERE,$HOME,$GIVEN,$(pwd -P)"'
    login = os.path.realpath(pwd.getpwuid(os.getuid()).pw_dir)
    done = sup.run(show, shell=True, env={"GIVEN": "2"}, target=target)
    assert done.stdout.decode() == f",{sshd.user_home},2,{login}\n"
    assert sup.run(["pwd"], cwd="~", target=target).stdout.decode() == f"{sshd.user_home}\n"


def test_no_argument_reaches_the_remote_shell(sup, sshd, target, tmp_path):
    trap = f"$(touch {tmp_path}/a); touch {tmp_path}/b '`touch {tmp_path}/c`"
    done = sup.run(["echo", trap], env={"A": trap}, idempotency_key=trap[:128], target=target)
    assert done.stdout.decode() == f"{trap}\n"
    assert sup.run([trap], cwd=trap, target=target).outcome == "exec_failed"
    assert not any((tmp_path / name).exists() for name in "abc")
    (client,) = sshd.clients()
    assert processes.command_line(client).endswith(" -- box runward serve-target")


def test_command_and_home_are_the_other_hosts(sup, sshd, home):
    (sshd.user_home / "rw").symlink_to(RUNWARD)
    run = sup.start(["true"], target=sshd.allow(home, command="~/rw", home="~/else where"))
    with runward.Supervisor(sshd.user_home / "else where") as there:
        assert there.get(run.id).wait().success


def test_an_error_says_on_which_target(sup, target):
    with pytest.raises(runward.NotFoundError, match=r"^on tb: .*r-0123456789ab"):
        sup.get("r-0123456789ab", target=target)


def test_a_changed_host_key_is_refused(sup, sshd, target):
    assert sup.run(["true"], target=target).success
    sup.close()
    sshd.stop()
    sshd.change_host_key()
    sshd.start()
    assert "host key is not trusted" in (said := refusal(sup))
    assert "has changed" in said
    assert sshd.logins() == 0


def test_an_unknown_host_key_is_refused_and_not_learnt(sup, sshd, target):
    (sshd.directory / "known_hosts").write_text("")
    assert "host key is not trusted" in refusal(sup)
    assert (sshd.directory / "known_hosts").read_text() == ""


def test_a_refused_login_gives_sshs_reason(sup, sshd, target):
    accepted = (sshd.directory / "user_key.pub").read_text()
    make_key(sshd.directory / "user_key")
    (sshd.directory / "user_key.pub").write_text(accepted)
    assert "Permission denied" in refusal(sup)


def test_a_host_without_runward_says_how_to_install_it(sup, sshd, home):
    sshd.allow(home, command="PATH=/nowhere runward")
    assert "not found" in (said := refusal(sup))
    assert f"Install runward {runward.__version__} on box" in said
    _, info = sup.targets()
    assert (info.name, info.kind, info.reachable) == ("tb", "ssh", False)
    assert "pip install" in info.error


def test_another_protocol_is_refused_with_both_versions(sup, sshd, home, tmp_path):
    sshd.allow(home, command=f"echo runward-protocol 999 7.1.0; cat >{tmp_path}/sent; :")
    assert "runward 7.1.0 (protocol 999)" in (said := refusal(sup))
    assert f"this side has {runward.__version__}" in said
    assert not (tmp_path / "sent").exists() or (tmp_path / "sent").read_bytes() == b""


def test_a_host_that_says_nothing_is_given_up(sup, sshd, home):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        sshd.allow(home, host=f"ssh://127.0.0.1:{silent.getsockname()[1]}", connect_timeout_s=0.3)
        assert "did not connect in 0.3 s" in refusal(sup)
    assert sshd.clients() == []


def test_a_stuck_proxy_command_is_ended(sup, sshd, home):
    sshd.configure_client("ProxyCommand sleep 60")
    sshd.allow(home, connect_timeout_s=0.3)
    assert "did not connect" in refusal(sup)
    assert processes.end_leaks(spared={sshd.process.pid}) == []


def test_a_machine_without_ssh_says_so(sup, target, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    assert "Install the OpenSSH client" in refusal(sup)


def test_a_missing_ssh_config_is_named(sup, sshd, home):
    sshd.allow(home, ssh_config="absent")
    assert str(home / "absent") in refusal(sup)


@pytest.mark.parametrize(
    "script",
    [
        "echo Welcome; printf 'no line break'",
        r"printf '\377RW\0 runward-protocol x\n'; seq 50000; seq 100000 >&2",
        "timeout 0.2 cat >/dev/null",
    ],
)
def test_a_login_script_may_print_and_read(sup, sshd, home, script):
    target = sshd.allow(home, command=f"{script}; runward")
    assert sup.run(["echo", "clean"], target=target).stdout == b"clean\n"


def test_endless_noise_is_given_up(sup, sshd, home):
    sshd.allow(home, command="yes | head -c 50000000; :")
    assert "login scripts" in refusal(sup)


def test_what_a_login_script_said_is_quoted_harmlessly(sup, sshd, home):
    sshd.allow(home, command=r"printf '\033[2JThis account is closed\n'; exit 1; :")
    assert r"\x1b[2JThis account is closed" in refusal(sup)


def test_noise_within_the_session_costs_only_a_new_one(sup, sshd, home, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    job = f"mkdir {tmp_path}/once 2>/dev/null && {{ timeout 60 cat {fifo} & }}"
    run = sup.start(["seq", "3"], target=sshd.allow(home, command=f"{job}; runward"))
    (client,) = sshd.clients()
    fifo.write_text("You have mail.\n")
    eventually(lambda: not processes.is_alive(client))
    assert run.wait().success
    assert run.output() == b"1\n2\n3\n"


def test_a_jump_host_applies(sup, sshd, target):
    # ssh takes a jump through the very same port for a loop.
    with Relay(sshd.port) as jump:
        sshd.configure_client(f"ProxyJump {jump.host}")
        assert sup.run(["true"], target=target).success
    assert sshd.logins() == 2


def test_a_jump_host_never_opens_a_dialog(sup, sshd, target, tmp_path, monkeypatch):
    dialog = tmp_path / "dialog"
    dialog.write_text(f"#!/bin/sh\ntouch {tmp_path}/opened\nexit 1\n")
    dialog.chmod(0o755)
    monkeypatch.setenv("SSH_ASKPASS", str(dialog))
    monkeypatch.setenv("DISPLAY", ":99")
    # The first value counts, so this jump host may ask, and has a key to ask about.
    asks = "Host 127.0.0.1\nBatchMode no\nHostKeyAlias unknown\n"
    sshd.client_config.write_text(asks + sshd.client_config.read_text())
    with Relay(sshd.port) as jump:
        sshd.configure_client(f"ProxyJump {jump.host}")
        assert "host key is not trusted" in refusal(sup)
    assert not (tmp_path / "opened").exists()


def test_a_shared_connection_is_used_and_left_open(sup, sshd, target):
    with sshd.control_master() as shared:
        sshd.configure_client(shared[1].removeprefix("-o"))
        for _ in range(2):
            assert sup.run(["true"], target=target).success
            sup.close()
        assert sshd.logins() == 1


def test_settings_for_interactive_use_are_set_aside(sup, sshd, target, tmp_path):
    sshd.configure_client(
        "RequestTTY force",
        "RemoteCommand tmux attach",
        "PermitLocalCommand yes",
        f"LocalCommand touch {tmp_path}/ran",
        f"LocalForward 127.0.0.1:{sshd.port} 127.0.0.1:{sshd.port}",
        "ExitOnForwardFailure yes",
    )
    data = b"\n~.\r\n\x03\x04"
    assert sup.run(["cat"], input=data, target=target).stdout == data
    assert not (tmp_path / "ran").exists()


def test_lifetime_owner_is_unsupported_before_any_connection(sup, sshd, target):
    for start in (
        lambda: sup.start(["true"], lifetime="owner", target=target),
        lambda: sup.run(["true"], lifetime="owner", target=target),
        lambda: sup.start_batch([["true"]], lifetime="owner", target=target),
        lambda: sup.start_batch([{"argv": ["true"], "lifetime": "owner"}], target=target),
    ):
        with pytest.raises(runward.UnsupportedError, match="lifetime=owner"):
            start()
    assert sshd.connections() == 0
    local, remote = sup.targets()
    assert remote.capabilities == local.capabilities | {"lifetime_owner": False}
