"""The caller, the keeper and the runner are each killed."""

import json
import os
import signal
import time

import pytest

import runward
from support import eventually, processes, python
from support.trees import await_sleepers, gated, keeper_of, start_ready, survivors


def kill_and_await(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: not survivors(pids))


def start_in_a_doomed_caller(sup, command, prologue="", **fields):
    code = "run = sup.start(sys.argv[1], shell=True, **__import__('json').loads(sys.argv[2]))\n"
    code += f"{prologue}\nprint(run.id); time.sleep(30)"
    with python(code, command, json.dumps(fields)) as caller:
        run = sup.get(caller.stdout.readline().strip())
        caller.kill()
    return run


def test_a_run_outlives_its_caller(each_sup):
    run = start_in_a_doomed_caller(
        each_sup, "for i in $(seq 25); do echo $i; sleep .02; done; exit 7"
    )
    assert run.wait(30).exit_code == 7
    assert run.output().split() == [b"%d" % line for line in range(1, 26)]


def test_a_deadline_fires_with_no_client_alive(mode):
    others = processes.descendants()
    code = "run = sup.start(['sleep', '30'], timeout_s=float(sys.argv[1]))\n"
    code += "print(run.id); os.kill(os.getpid(), signal.SIGKILL)"
    # On a slow machine a short deadline may pass before the caller has died, which proves nothing.
    for timeout_s in ("0.5", "2", "8"):
        with python(code, timeout_s) as caller:
            run_id = caller.stdout.readline().strip()
        alone_from = time.time()
        # The program, its runner and its keeper all end before this process opens a client.
        eventually(lambda: not processes.descendants(spared=others), 25)

        with runward.Supervisor() as sup:
            status = sup.get(run_id).status()
        assert (status.outcome, status.signal) == ("timeout", "SIGTERM")
        if status.deadline_at.timestamp() > alone_from:
            return
    pytest.fail("the caller never died before the deadline")


def test_an_owned_run_ends_with_its_owner_even_if_a_fork_of_it_lives(each_sup, tmp_path):
    fork = f"""
if os.fork() == 0:
    for _ in range(3000):
        os.path.exists({str(tmp_path / "go")!r}) and os._exit(0)
        time.sleep(0.01)
    os._exit(0)"""
    run = start_in_a_doomed_caller(each_sup, "sleep 30", fork, lifetime="owner")
    assert run.wait(20).outcome == "stopped"
    (tmp_path / "go").touch()


def test_closing_the_supervisor_stops_nothing(mode):
    with runward.Supervisor() as sup:
        run = sup.start(["cat"], stdin="pipe", lifetime="owner")
    assert run.send("still here\n", eof=True, wait_s=20).status.success


def test_ctrl_c_stops_a_foreground_run(sup):
    code = "try: sup.run('echo ready; sleep 30', shell=True, lifetime='detached')\n"
    code += "except KeyboardInterrupt: print(sup.list()[0].outcome)"
    with python("signal.signal(2, signal.default_int_handler)\n" + code) as caller:
        eventually(lambda: sup.list() and sup.list()[0].stdout_bytes)
        caller.send_signal(signal.SIGINT)
        assert caller.stdout.read() == "stopped\n"


def test_a_runner_whose_keeper_dies_finishes_its_run(each_sup, tmp_path):
    run = each_sup.start(gated(tmp_path / "go") + "; echo done; exit 4", shell=True)
    kill_and_await(keeper_of(run))
    assert run.status().state == "running"
    (tmp_path / "go").touch()
    assert (run.wait(20).exit_code, run.output()) == (4, b"done\n")
    assert each_sup.run(["true"]).success


def test_a_killed_runners_tree_is_ended_and_the_others_are_spared(sup):
    victim = start_ready(sup, "echo ready; (setsid sleep 30 &); sleep 30 & sleep 30")
    other = sup.start("(setsid sleep 30 &); sleep 30", shell=True)
    tree, spared = await_sleepers(victim, 3), await_sleepers(other, 2)
    with python("print(); print(sup.get(sys.argv[1]).wait().outcome)", victim.id) as waiter:
        waiter.stdout.readline()
        os.kill(victim.status().runner_pid, signal.SIGKILL)
        assert waiter.stdout.read() == "lost\n"
    assert survivors(tree) == []
    status = victim.wait()
    assert (status.tree_clean, status.exit_code, status.success) == (True, None, False)
    assert victim.output() == b"ready\n"
    assert set(survivors(spared)) == spared
    assert other.stop(20).status.outcome == "stopped"


def test_a_killed_runner_reads_lost_on_the_fallback_too(each_sup, mode):
    run = each_sup.start(["sleep", "30"])
    os.kill(run.status().runner_pid, signal.SIGKILL)
    status = run.wait(20)
    assert (status.outcome, status.tree_clean) == ("lost", mode == "pidfd")


def test_with_keeper_and_runner_both_dead_nothing_is_claimed(each_sup):
    run = each_sup.start(["sleep", "30"])
    kill_and_await(keeper_of(run), run.status().runner_pid)
    status = run.wait(20)
    assert (status.outcome, status.tree_clean, status.ended_at) == ("lost", False, None)
    stop = run.stop()
    assert (stop.was_running, stop.status) == (False, status)
    assert each_sup.list("running") == []


@pytest.mark.parametrize("victim", ["runner", "keeper"])
def test_term_makes_either_stop_its_work_and_store_the_status(each_sup, victim):
    run = each_sup.start(["sleep", "30"])
    os.kill(keeper_of(run) if victim == "keeper" else run.status().runner_pid, signal.SIGTERM)
    assert run.wait(20).outcome == "stopped"
    assert each_sup.run(["true"]).success


def test_a_dead_idle_runner_costs_no_run(sup):
    kill_and_await(sup.run(["true"]).runner_pid)
    assert sup.run(["true"]).success


def test_a_request_to_a_frozen_runner_goes_elsewhere_and_runs_once(sup, tmp_path):
    runner = sup.run(["true"]).runner_pid
    eventually(lambda: processes.stat(runner)[0] == "S")
    # A keeper that is awake would wake its runner.
    keeper = processes.parent_of(runner)
    os.kill(keeper, signal.SIGSTOP)
    eventually(lambda: processes.stat(keeper)[0] == "T")
    os.kill(runner, signal.SIGSTOP)
    done = sup.run(f"echo x >> {tmp_path}/count", shell=True)
    os.kill(keeper, signal.SIGCONT)
    eventually(lambda: not processes.is_alive(runner))
    assert done.success
    assert (tmp_path / "count").read_text() == "x\n"
    assert len(sup.list()) == 2


@pytest.mark.parametrize(
    ("machine", "state", "outcome"), [("same", "finished", "lost"), ("other", "running", None)]
)
def test_a_run_belongs_to_one_machine_and_boot(sup, home, machine, state, outcome):
    record = home / f"runs/{sup.run(['true']).run_id}.jsonl"
    lines = [line for line in record.read_text().splitlines() if line and '"ended"' not in line]
    keeper = json.loads(lines[0])["event"]["accepted"]["seat"]["keeper"]
    foreign = (keeper[:8] if machine == "same" else "0" * 8) + "0" * 8 + keeper[16:]
    record.write_text("\n".join(lines).replace(keeper, foreign))
    run = sup.get(record.stem)
    assert (run.status().state, run.status().outcome) == (state, outcome)
    if machine == "other":
        assert sup.prune(older_than_s=0, keep_status_s=0).removed == 0
        with pytest.raises(runward.TargetUnreachableError):
            run.stop()


def test_a_record_cut_at_any_byte_is_never_wrong_and_blocks_nothing(sup, home):
    done = sup.run("echo out; exit 5", shell=True)
    record = home / f"runs/{done.run_id}.jsonl"
    sup.close()
    eventually(lambda: not processes.is_alive(done.runner_pid))
    whole, seen = record.read_bytes(), set()
    for length in range(len(whole) + 1):
        for padding in (b"", b"\0" * 40):
            record.write_bytes(whole[:length] + padding)
            seen.add(tuple((status.outcome, status.exit_code) for status in sup.list()))
    assert seen == {(), (("lost", None),), (("exited", 5),)}
