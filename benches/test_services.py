"""A stack of ten services, beside honcho and supervisord."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness import interleave, proc_field, timed
from support import RUNWARD, processes
from support.stacks import write_stack

NAMES = [f"s{number}" for number in range(10)]
SERVICE = "echo ready; exec sleep 100"
BIN = Path(sys.executable).parent


class Peer:
    """It stays in the foreground. It is up once every service has said so, and TERM ends it."""

    def __init__(self, directory, *argv):
        self._directory, self._argv = directory, argv

    def up(self):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        self.process = subprocess.Popen(self._argv, cwd=self._directory, **options)
        waiting = len(NAMES)
        while waiting:
            line = self.process.stdout.readline()
            assert line, "it ended"
            waiting -= line.endswith("ready\n")

    def down(self):
        self.process.terminate()
        self.process.communicate()


class Ours:
    def __init__(self, directory):
        self._options = {"cwd": directory, "check": True, "stdout": subprocess.DEVNULL}

    def up(self):
        subprocess.run([RUNWARD, "up"], **self._options)

    def down(self):
        subprocess.run([RUNWARD, "down"], **self._options)


@pytest.fixture
def managers(tmp_path):
    write_stack(tmp_path, **{name: {"command": SERVICE, "ready_output": "ready"} for name in NAMES})
    (tmp_path / "Procfile").write_text("".join(f"{name}: {SERVICE}\n" for name in NAMES))
    program = f"command=sh -c '{SERVICE}'\nstartsecs=0\n"
    program += "stdout_logfile=/dev/stdout\nstdout_logfile_maxbytes=0"
    settings = [
        "[supervisord]\nnodaemon=true\nsilent=true",
        *(f"[program:{name}]\n{program}" for name in NAMES),
    ]
    (tmp_path / "supervisord.conf").write_text("\n".join(settings))
    return {
        "runward": Ours(tmp_path),
        "honcho": Peer(tmp_path, BIN / "honcho", "start"),
        "supervisord": Peer(tmp_path, BIN / "supervisord", "-c", "supervisord.conf"),
    }


def test_up_and_down(figure, rounds, managers):
    def cycle(manager):
        up = timed(manager.up)()
        time.sleep(0.2)
        return up, timed(manager.down)()

    samples = interleave(
        {name: lambda it=it: cycle(it) for name, it in managers.items()}, rounds(7)
    )
    for position, verb in enumerate(("up", "down")):
        taken = {name: [each[position] for each in pairs] for name, pairs in samples.items()}
        faster = min(
            ("honcho", "supervisord"), key=lambda name: sorted(taken[name])[len(taken[name]) // 2]
        )
        title = f"`runward {verb}` of 10 services, against the faster peer"
        figure.ratio(title, taken, "runward", faster, at_most=1)


def test_idle_supervision(figure, managers):
    def supervisors():
        return [
            pid
            for pid in processes.descendants()
            if not processes.command_line(pid).startswith("sleep")
        ]

    def switches():
        return sum(proc_field(f"{pid}/status", "voluntary_ctxt_switches") for pid in supervisors())

    memory, wake_ups = {}, {}
    for name in ("runward", "supervisord"):
        managers[name].up()
        time.sleep(2)
        before = switches()
        time.sleep(3)
        wake_ups[name] = switches() - before
        memory[name] = [sum(proc_field(f"{pid}/smaps_rollup", "Pss") for pid in supervisors())]
        managers[name].down()
        assert processes.end_leaks() == []

    title = "Memory to supervise 10 idle services, against supervisord"
    figure.ratio(title, memory, *memory, at_most=0.1, sample_unit="KiB")
    figure.value("Wake-ups for 10 idle services in 3 s", wake_ups["runward"], "in all", at_most=0)
