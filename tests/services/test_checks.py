"""Ports, readiness, health and stop commands."""

import os
import signal
import socket

import pytest

import runward
from support import eventually, processes
from support.mcp_client import serve
from support.programs import free_port
from support.trees import await_sleepers, gated, members, survivors


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


IPV6 = pytest.param("::1", marks=pytest.mark.skipif(not has_ipv6(), reason="no IPv6"))


def await_ready(run):
    status = run.wait(30, until_ready=True)
    assert (status.woke_on, status.ready) == ("ready", True), status
    return status


def pids_in(path):
    return eventually(lambda: path.exists() and [int(pid) for pid in path.read_text().split()])


def test_an_automatic_port_stays_with_its_workspace_and_name(service):
    def port_of(**place):
        run = service("echo $PORT", port="auto", **place)
        port = run.wait().port
        assert run.output() == b"%d\n" % port
        return port

    first = port_of(name="web")
    assert len({first, port_of(name="api"), port_of(name="web", workspace="other"), port_of()}) == 4
    assert port_of(name="web") == first
    with socket.create_server(("127.0.0.1", first)):
        assert port_of(name="web") != first


@pytest.mark.parametrize("host", ["127.0.0.1", IPV6])
def test_a_port_that_is_held_is_a_conflict_that_names_the_holder(service, sup, host):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with (
        socket.create_server((host, 0), family=family) as stranger,
        pytest.raises(runward.ConflictError, match=f"held by process {os.getpid()} "),
    ):
        service("true", port=stranger.getsockname()[1])
    assert sup.list() == []


def test_a_run_holds_its_port_before_it_listens(service):
    port = free_port()
    first = service("sleep 30", port=port, name="web")
    assert service("sleep 30", port=port, name="web") == first
    with pytest.raises(runward.ConflictError, match=first.id):
        service("true", port=port)
    first.stop()
    assert service("true", port=str(port)).wait().port == port


@pytest.mark.parametrize("host", ["127.0.0.1", IPV6])
def test_all_checks_must_hold(service, server, tmp_path, host):
    (tmp_path / "mode").write_text("503")
    checks = {"ready_output": "^serving$", "ready_http": "/health", "ready_command": "test -e ok"}
    run = service(server(host), port="auto", **checks)
    assert run.wait(30, until_output="503").ready is False
    (tmp_path / "mode").write_text("302")
    assert run.wait(30, until_output="302").ready is False
    (tmp_path / "ok").touch()
    await_ready(run)
    assert b"Traceback" not in run.output("stderr")


def test_a_stranger_on_the_port_is_not_readiness(service, server):
    elsewhere = free_port()
    run = service(f"PORT={elsewhere} {server()}", port="auto", ready_timeout_s=4)
    with socket.create_server(("127.0.0.1", run.status().port)):
        status = run.wait(30, until_ready=True)
    assert (status.outcome, status.ready, status.tree_clean) == ("unhealthy", False, True)
    assert f"listens on port {elsewhere}, and not on {status.port}" in status.error


def test_ready_output_is_of_this_attempt_and_sees_through_colour(service, tmp_path):
    command = f"{gated(tmp_path / 'go')}; rm go; printf 'is \\033[32mup\\033[m' >&2; sleep 30"
    run = service(command, ready_output="is up")
    for _ in range(2):
        assert run.wait(0.1, until_ready=True).ready is False
        (tmp_path / "go").touch()
        await_ready(run)
        run.restart()


def test_a_run_with_no_checks_is_ready_while_it_runs(service):
    status = service("sleep 30").wait(30, until_ready=True)
    assert (status.woke_on, status.ready) == ("ready", None)


@pytest.mark.parametrize(
    ("check", "reason"),
    [
        ({"ready_output": "never"}, "has not printed ready_output"),
        ({"port": "auto"}, "does not listen on port"),
        ({"ready_command": "echo no socket; exit 2"}, "exited with code 2 (no socket)"),
        ({"ready_command": "sleep 30"}, "ready_command did not end"),
    ],
)
def test_not_being_ready_in_time_is_unhealthy_and_says_why(service, check, reason):
    status = service("sleep 30", ready_timeout_s=1, **check).wait()
    assert status.outcome == "unhealthy" and reason in status.error


def test_three_failures_of_health_in_a_row_restart_it(service, server, tmp_path):
    checks = {"port": "auto", "health_http": "/health", "health_interval_s": 0.05}
    run = service(server(), restart="on_failure", restart_delay_s=30, **checks)
    port = await_ready(run).port
    (tmp_path / "mode").write_text("500")
    eventually(lambda: run.status().state == "queued")
    assert run.output("stderr").count(b'" 500 ') == 3
    assert "3 times in a row, and last was answered with 500" in run.status().warnings[0]

    (tmp_path / "mode").unlink()
    assert await_ready(run.restart()).port == port


def test_a_success_resets_the_count_of_failures(service, tmp_path):
    probe = "echo >> count; n=$(wc -l < count); [ $n = 3 ] || [ $n = 6 ]"
    status = service("sleep 30", health_command=probe, health_interval_s=0.01).wait()
    assert status.outcome == "unhealthy" and (tmp_path / "count").read_text() == "\n" * 9


def test_a_probe_is_outside_the_tree_and_gone_with_the_run(service, tmp_path):
    probe = "setsid sleep 30 & echo $$ $! > new; mv new pids; wait"
    run = service("exec sleep 30", ready_command=probe)
    pids = pids_in(tmp_path / "pids")
    assert members(run) == {run.status().pid}
    assert run.stop().status.tree_clean and survivors(pids) == []


@pytest.mark.parametrize("victim", ["runner", "prober"])
def test_a_probe_does_not_outlive_its_supervision(service, tmp_path, victim):
    probe = "[ -e pids ] && exit; setsid sleep 30 & echo $PPID $! > new; mv new pids; wait"
    run = service("sleep 30", ready_command=probe)
    prober, escaped = pids_in(tmp_path / "pids")
    os.kill(prober if victim == "prober" else run.status().runner_pid, signal.SIGKILL)
    eventually(lambda: not processes.is_alive(escaped))


def test_another_runner_s_death_spares_a_probe(service, tmp_path):
    probe = f"echo $$ >> pids; {gated(tmp_path / 'go')}"
    run, other = service("sleep 30", ready_command=probe), service("sleep 30")
    pids_in(tmp_path / "pids")
    os.kill(other.status().runner_pid, signal.SIGKILL)
    assert other.wait().tree_clean
    (tmp_path / "go").touch()
    await_ready(run)
    assert len(pids_in(tmp_path / "pids")) == 1


def test_a_ready_service_makes_no_wake_ups(service):
    run = service("echo up; exec sleep 30", restart="always", ready_command="true")
    runner = await_ready(run).runner_pid

    def switches():
        with open(f"/proc/{runner}/status") as status:
            return [line for line in status if "ctxt_switches" in line]

    eventually(lambda: processes.stat(runner)[0] == "S" and run.output())
    before = switches()
    run.wait(0.7)
    assert switches() == before


def test_the_stop_command_runs_first_in_the_run_s_place(service, tmp_path):
    command = "trap 'echo term >> order; exit' TERM; sleep 30 & wait"
    run = service(command, stop_command="sleep .1; echo $WORD >> order", env={"WORD": "command"})
    await_sleepers(run, 1)
    status = run.stop().status
    assert (status.outcome, status.warnings) == ("stopped", [])
    assert (tmp_path / "order").read_text() == "command\nterm\n"


def test_a_stop_command_that_ends_the_program_is_seen_to_its_end(service, tmp_path):
    run = service(gated(tmp_path / "go"), stop_command="touch go; sleep .3; touch done")
    assert run.stop().status.outcome == "stopped" and (tmp_path / "done").exists()


@pytest.mark.parametrize(
    ("stop_command", "kill_after_s", "problem"),
    [
        ("echo no such container; exit 1", 20, "exited with code 1 (no such container)"),
        ("sleep 30", 0.3, "did not end in time"),
        ("true", 0, "was not run"),
    ],
)
def test_a_stop_command_that_fails_is_a_warning(service, stop_command, kill_after_s, problem):
    status = service("sleep 30", stop_command=stop_command).stop(kill_after_s=kill_after_s).status
    assert status.tree_clean and problem in status.warnings[0]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"ready_http": "/health"}, "needs port"),
        ({"port": "auto", "ready_http": "http://example.com/"}, "a path such as"),
        ({"port": "auto", "health_http": "/a HTTP/1.1\r\nX: y"}, "a path such as"),
        ({"port": 70000}, "at most 65535"),
        ({"port": "any"}, 'a number or "auto"'),
        ({"ready_output": "("}, "not valid"),
        ({"stop_command": " "}, "is empty"),
        ({"restart": "yes"}, "one of never"),
    ],
)
def test_a_mistake_starts_nothing(sup, fields, message):
    with pytest.raises(runward.InvalidArgumentError, match=message):
        sup.start(["true"], **fields)
    assert sup.list() == []


@pytest.mark.parametrize("field", ["ready_command", "health_command", "stop_command"])
def test_the_policy_judges_and_logs_each_command(home, field):
    home.mkdir()
    (home / "config.toml").write_text('[[policy.rules]]\ndecision = "deny"\nprogram = "rm"\n')
    with serve() as client:
        refusal = client.refusal("run_start", argv=["true"], **{field: "rm -f nothing"})
    assert refusal.startswith("denied") and f"for {field}" in refusal
    assert "rm -f nothing" in (home / "guard" / "audit.jsonl").read_text()
