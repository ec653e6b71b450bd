"""`runward events`."""

import json
import os
import signal
import time
from pathlib import Path

import pytest

import runward
from support import eventually, processes


class Listener:
    def __init__(self, cli, *args):
        self.process = cli.begin("events", "-f", "--json", *args)

    def take(self, count):
        return [json.loads(self.process.stdout.readline()) for _ in range(count)]

    def is_quiet(self, sup):
        """Whether the next events are those of a new run."""
        run = sup.run(["true"])
        return [event.get("run_id") for event in self.take(2)] == [run.id] * 2

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        eventually(lambda: processes.stat(self.process.pid)[0] == "T")

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)


@pytest.fixture
def listener(cli, sup):
    listener = Listener(cli)
    assert listener.is_quiet(sup)
    return listener


def brief(events, *names):
    return [(event["event"], *(event.get(name) for name in names)) for event in events]


def test_a_service_is_told_from_its_start_to_its_end(listener, sup):
    script = "echo up; read code; echo bye; exit $code"
    fields = {"restart": "on_failure", "ready_output": "up", "stdin": "pipe", "timeout_s": 50}
    run = sup.start(script, shell=True, name="web", workspace="other", **fields)
    first = listener.take(2)
    assert brief(first, "attempt") == [("started", 1), ("ready", 1)]
    assert brief(first[:1], "name", "workspace", "command") == [("started", "web", "other", script)]

    run.send("3\n")
    assert brief(listener.take(3), "attempt", "exit_code") == [
        ("restarting", 1, 3),
        ("started", 2, None),
        ("ready", 2, None),
    ]
    run.send("0\n")
    assert brief(listener.take(1), "success", "last_line") == [("ended", True, "bye")]
    assert listener.is_quiet(sup)


def test_none_is_missed_of_work_that_came_and_went_between_two_looks(listener, sup):
    listener.freeze()
    runs = [sup.run(["true"], workspace=f"w{number % 3}").id for number in range(60)]
    unstarted = sup.start(["/no/such/program"])
    batch = sup.start_batch([["true"], ["false"]])
    batch.wait()
    batch.retry()
    batch.wait()
    listener.thaw()

    expected = [(kind, run_id) for run_id in runs for kind in ("started", "ended")]
    assert brief(listener.take(120), "run_id") == expected
    assert brief(listener.take(1), "run_id", "outcome") == [("ended", unstarted.id, "exec_failed")]
    assert brief(listener.take(4), "round", "outcome", "failed") == [
        ("started", 1, None, None),
        ("ended", 1, "failed", 1),
        ("started", 2, None, None),
        ("ended", 2, "failed", 1),
    ]

    batch.retry()
    assert brief(listener.take(2), "round") == [("started", 3), ("ended", 3)]
    assert listener.is_quiet(sup)


def test_work_from_before_is_told_only_from_then_on(cli, sup):
    sup.run(["true"])
    batch = sup.start_batch([["false"]])
    batch.wait()
    run = sup.start(["sleep", "40"])
    # A process's start is known to a hundredth of a second.
    time.sleep(0.03)
    listener = Listener(cli)
    run.stop()
    assert brief(listener.take(1), "run_id", "outcome") == [("ended", run.id, "stopped")]
    batch.retry()
    assert brief(listener.take(2), "round") == [("started", 2), ("ended", 2)]


@pytest.mark.parametrize("keeper_too", [False, True])
def test_a_run_that_is_lost_ends(listener, sup, keeper_too):
    runner = sup.start(["sleep", "40"]).status().runner_pid
    assert brief(listener.take(1)) == [("started",)]
    if keeper_too:
        os.kill(int(processes.stat(runner)[1]), signal.SIGKILL)
    os.kill(runner, signal.SIGKILL)
    assert brief(listener.take(1), "outcome") == [("ended", "lost")]


def test_a_batch_whose_keeper_is_killed_ends(listener, sup):
    batch = sup.start_batch([["sleep", "0.5"]] * 40, concurrency=1)
    os.kill(batch.status().keeper_pid, signal.SIGKILL)
    assert brief(listener.take(2), "outcome") == [("started", None), ("ended", "lost")]


def test_attempts_that_the_record_has_dropped_are_counted(listener, sup):
    listener.freeze()
    run = sup.start(["false"], restart="on_failure", restart_delay_s=0, max_restarts=200)
    run.wait()
    listener.thaw()
    events = listener.take(1)
    while events[-1]["event"] != "ended":
        events += listener.take(1)
    first = events[0]["attempt"]
    assert events[0]["warnings"] == [f"Attempts 1 to {first - 1} are not on record."]
    assert [e["attempt"] for e in events if e["event"] == "started"] == list(range(first, 202))


def test_it_sleeps_while_nothing_happens(listener, sup):
    run = sup.start(["sleep", "40"])
    listener.take(1)

    def stays_asleep():
        status = Path(f"/proc/{listener.process.pid}/status")
        before = status.read_text().split("voluntary_ctxt_switches")[1:]
        time.sleep(0.5)
        is_asleep = processes.stat(listener.process.pid)[0] == "S"
        return is_asleep and status.read_text().split("voluntary_ctxt_switches")[1:] == before

    eventually(stays_asleep)
    run.stop()


def test_a_kernel_without_bells_misses_none(cli, sup, monkeypatch):
    monkeypatch.setenv("RUNWARD_FORCE_FIFO", "silent")
    listener = Listener(cli)
    assert listener.is_quiet(sup) and listener.is_quiet(sup)


def test_without_follow_it_prints_the_past_for_people(cli, sup):
    assert cli("events").stdout == ""
    failed = sup.run("printf 'no \\033[31mdisk\\n'; exit 3", shell=True, name="job")
    with runward.Supervisor(workspace="other") as other:
        other.run(["true"])

    lines = [line.split(None, 2)[2] for line in cli("events").stdout.splitlines()]
    assert len(lines) == 4
    assert lines[1] == f"ended       {failed.id}  default/job  exited with code 3: no disk"
    assert len(cli.json_lines("events", "--workspace", "other", "--since", "10m")) == 2
    assert len(cli.json_lines("events", "--since", failed.ended_at.isoformat())) == 3
    assert "10m" in cli("events", "--since", "yesterday", code=2).stderr
