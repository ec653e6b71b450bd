"""The command line, from its start to its exit."""

import os
import subprocess
import sys

import pytest

from harness import interleave, timed
from support import RUNWARD

TASKS = 10_000


@pytest.fixture
def command(tmp_path):
    """Makes a contender. Python finds its bytecode cached, as it does after an install."""
    environment = {**os.environ, "PYTHONPYCACHEPREFIX": str(tmp_path / "bytecode")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)

    def make(*argv):
        return timed(lambda: subprocess.run(argv, env=environment, capture_output=True, check=True))

    return make


@pytest.mark.parametrize("words", ["run -- true", "ps"])
def test_start_up(sup, command, figure, rounds, words):
    for _ in range(10):
        sup.run(["/bin/true"])
    contenders = {
        f"runward {words}": command(RUNWARD, *words.split()),
        "python -c pass": command(sys.executable, "-c", "pass"),
    }
    floor = {"importing click": command(sys.executable, "-c", "import click, json")}
    samples = interleave(contenders | floor, rounds(50))
    figure.ratio(f"`runward {words}`, against `python -c pass`", samples, *contenders, at_most=4)


@pytest.mark.parametrize("program", ["/bin/true", "/bin/echo"])
def test_foreground_batch(sup, command, figure, rounds, tmp_path, program):
    values = tmp_path / "values"
    values.write_text("".join(f"{number}\n" for number in range(TASKS)))
    # With exactly one argument, GNU's programs load their locale first.
    argv = (program, "-")
    contenders = {
        "xargs -P2": command("xargs", "-a", values, "-P2", "-n1", *argv),
        "runward batch -j2": command(RUNWARD, "batch", "-j2", values, "--", *argv),
    }
    samples = interleave(contenders, rounds(7))
    assert {status.succeeded for status in sup.list_batches()} == {TASKS}
    title = f"`runward batch` of {TASKS:,} {program}, throughput to xargs"
    figure.ratio(title, samples, *contenders, at_least=1.45 if program == "/bin/true" else None)
