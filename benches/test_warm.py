"""Warm starts, against cold ones and against the usual ways to evaluate generated Python.

Every contender runs two programs at a time, and its time includes its own start and its imports.
Cold batches and the harness run fewer tasks, so each figure compares the time for one task.
"""

import json
import subprocess
import sys

import pytest

from harness import interleave, timed

WARM_TASKS = 1000
#: Each peer is a Python of its own, since a fork of this large process would cost it more.
POOL = """
import json, multiprocessing, sys
import numpy
def run(program): exec(program, {"__name__": "__main__"})
with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
    pool.map(run, json.load(sys.stdin), chunksize=1)
"""
HARNESS = """
import concurrent.futures, json, sys
import numpy
from human_eval.execution import check_correctness
def run(problem): return check_correctness(problem, problem["canonical_solution"], 10)["passed"]
with concurrent.futures.ThreadPoolExecutor(2) as pool:
    assert all(pool.map(run, json.load(sys.stdin)))
"""


def supervised(sup, tasks, **options):
    def action():
        batch = sup.start_batch(tasks, concurrency=2, timeout_s=30, **options)
        status = batch.wait()
        assert (status.succeeded, list(status.warnings)) == (len(tasks), [])

    return lambda: timed(action)() / len(tasks)


def peer(source, items):
    def action():
        subprocess.run([sys.executable, "-c", source], input=json.dumps(items).encode(), check=True)

    return lambda: timed(action)() / len(items)


def program_of(problem):
    parts = (problem["prompt"], problem["canonical_solution"], "\n", problem["test"])
    return f"{''.join(parts)}\ncheck({problem['entry_point']})\n"


def test_human_eval(figure, rounds, sup, tmp_path):
    data = pytest.importorskip("human_eval.data")
    problems = [
        it | {"prompt": "import numpy\n" + it["prompt"]} for it in data.read_problems().values()
    ]
    # Whole passes over the problems, since a few of them take far longer than the rest.
    many = problems * -(-WARM_TASKS // len(problems))
    (project := tmp_path / "project").mkdir()

    def inline(chosen):
        return [[sys.executable, "-c", program_of(problem)] for problem in chosen]

    in_files = [
        {"argv": [sys.executable, "main.py"], "files": {"main.py": program_of(problem)}}
        for problem in many
    ]
    contenders = {
        "warm": supervised(sup, inline(many), preload=["numpy"], cwd=project),
        "warm, sandboxed": supervised(sup, in_files, preload=["numpy"], cwd=project, sandbox=True),
        "cold": supervised(sup, inline(problems), cwd=project),
        "human-eval": peer(HARNESS, problems * 3),
        "forking pool": peer(POOL, [program_of(problem) for problem in many]),
    }
    samples = interleave(contenders, rounds(2), warm_up=0)
    for title, pair, goal in (
        ("HumanEval with numpy: warm throughput to cold", ("cold", "warm"), 10),
        (
            "HumanEval, warm and sandboxed: throughput to its harness",
            ("human-eval", "warm, sandboxed"),
            2,
        ),
        ("HumanEval, warm: throughput to a pool that forks", ("forking pool", "warm"), 0.8),
    ):
        figure.ratio(title, {name: samples[name] for name in pair}, *pair, at_least=goal)


def warm_over_cold(sup, argv, cold_tasks, **options):
    preload = options.pop("preload")
    contenders = {
        "cold": supervised(sup, [argv] * cold_tasks, **options),
        "warm": supervised(sup, [argv] * WARM_TASKS, preload=preload, **options),
    }
    supervised(sup, [argv], **options)()
    return interleave(contenders, 1, warm_up=0)


def test_a_task_that_imports_pandas(figure, sup, tmp_path):
    argv = [sys.executable, "-c", "import pandas"]
    samples = warm_over_cold(sup, argv, 20, preload=["pandas"], cwd=tmp_path)
    figure.ratio(
        "A task that imports pandas: warm throughput to cold", samples, *samples, at_least=20
    )


def test_a_run_of_pytest(figure, sup, tmp_path):
    """With none of the plugins that happen to be installed here."""
    (project := tmp_path / "project").mkdir()
    (project / "pytest.ini").touch()
    (project / "test_one.py").write_text("def test_one():\n    assert 1 + 1 == 2\n")
    argv = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    samples = warm_over_cold(sup, argv, 30, preload=["pytest"], cwd=project, env=env)
    figure.ratio("pytest with one test: warm throughput to cold", samples, *samples, at_least=3.5)
