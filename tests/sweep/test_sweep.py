"""The sweep's own machinery. `make sweep-planted` shows what it catches."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import eventually, processes
from sweep import ptrace
from sweep.faults import KINDS

pytestmark = [
    pytest.mark.skipif(not ptrace.SUPPORTED, reason="needs Linux on x86-64"),
    pytest.mark.timeout(240),
]

#: Cases that the sample is not left to find again.
FOUND = [
    # A keeper that dies before it has detached must be replaced, like any other.
    "run,kill@keeper1:spawn:1",
    # The next keeper must not add its first line to the journal that this one had begun.
    "batch_stop,kill@keeper1:rename:batches/b-ID/journal.jsonl:1",
    # A service's program has started, and its runner dies before it can say so.
    "restart,kill@runner1:write:runs/r-ID.jsonl:2",
]


@pytest.fixture
def sweep(tmp_path):
    (tmp_path / "scratch").mkdir()
    added = {"PYTHONPATH": str(Path(__file__).parents[1]), "TMPDIR": str(tmp_path / "scratch")}

    def start(*options):
        argv = [sys.executable, "-m", "sweep", *map(str, options)]
        return subprocess.Popen(argv, env=os.environ | added, stdout=subprocess.PIPE, text=True)

    yield start
    assert os.listdir(tmp_path / "scratch") == []


def test_a_sample_is_reported_and_a_case_of_it_replays(sweep, tmp_path):
    report = tmp_path / "report"
    with sweep("stop", "--sample=22", "--pairs=2", "--report", report) as sample:
        printed = sample.stdout.read()
    assert sample.returncode == 0, printed
    assert re.search(r"\d+ of [\d,]+ single faults were made, at \d+ points", printed)

    results = dict(line.split("\t") for line in report.read_text().splitlines())
    assert len(results) == 24
    kinds = set(re.findall(r",([\w-]+)@", " ".join(results)))
    assert kinds == KINDS.keys() - {"stall", "kill-after"}

    with sweep("--replay", "stop,kill@runner1:signal:SIGTERM:1") as replay:
        steps = replay.stdout.read()
    assert replay.returncode == 0, steps
    assert re.search(r"(?s)FAULT kill@.* runner1 \d+ ends with -9.*'outcome': 'lost'", steps)


@pytest.mark.parametrize("case", FOUND)
def test_a_fault_that_once_did_harm_does_none(sweep, case):
    with sweep("--replay", case) as replay:
        steps = replay.stdout.read()
    assert replay.returncode == 0, steps


def test_a_replay_that_never_comes_to_its_point_does_not_pass(sweep):
    with sweep("--replay", "run,kill@runner1:spawn:99") as replay:
        assert replay.stdout.read().endswith("not reached\n")
    assert replay.returncode == 1


def test_term_ends_it_and_all_that_it_started(sweep):
    others = processes.descendants()
    with sweep("--replay", "leftovers,stall@runner2:spawn:1") as replay:
        assert any("FAULT" in line for line in replay.stdout)
        assert eventually(lambda: len(processes.descendants(replay.pid)) >= 5)
        replay.terminate()
        assert replay.wait() == 143
        assert processes.descendants(spared=others) == set()
