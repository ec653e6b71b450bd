"""What an import takes from the task that starts the template must not reach the other tasks."""

import sys

import pytest

SHOW = [sys.executable, "-c", "import early; print(early.VALUE)"]


@pytest.fixture
def run(sup, tmp_path, monkeypatch):
    """Runs the tasks in one slot with `source` preloaded. Returns each one's output and `warm`."""
    (tmp_path / "lib").mkdir()
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}/lib:{tmp_path}/built")

    def run_tasks(source, tasks):
        (tmp_path / "lib" / "early.py").write_text(source)
        batch = sup.start_batch(tasks, preload=["early"], concurrency=1)
        tasks = batch.as_completed(50, output=True)
        return [((task.stdout + task.stderr).decode().strip(), task.warm) for task in tasks]

    return run_tasks


def test_an_import_that_lists_the_variables_finds_the_task_s_own(run):
    source = "import os; VALUE = [it for name, it in os.environ.items() if name[:4] == 'APP_']"
    tasks = [{"argv": SHOW, "env": env} for env in ({}, {"APP_MODE": "a"}, {"APP_MODE": "b"})]
    assert run(source, tasks) == [("[]", True), ("['a']", True), ("['b']", True)]


def test_a_variable_that_an_import_sets_replaces_the_task_s_own(run):
    argv = [sys.executable, "-c", "import early, os; print(os.environ['MODE'])"]
    tasks = [{"argv": argv, "env": {"MODE": "own"}}]
    assert run("import os; os.environ['MODE'] = 'set'", tasks) == [("set", True)]


@pytest.mark.parametrize(
    "source",
    [
        "with open('settings') as file: VALUE = file.read()",
        "from pathlib import Path; VALUE = (Path.cwd() / 'settings').read_text()",
    ],
)
def test_an_import_reads_the_files_of_each_task_s_own_directory(run, tmp_path, source):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "settings").write_text(name)
    tasks = [{"argv": SHOW, "cwd": tmp_path / name} for name in "aba"]
    tasks += [{"argv": SHOW, "scratch": True, "files": {"settings": name}} for name in "cd"]
    assert run(source, tasks) == [(name, True) for name in "abacd"]


@pytest.mark.parametrize(
    ("source", "printed"),
    [
        ("import sys; VALUE = sys.argv[1]", "7"),
        ("from sys import argv; VALUE = '7' in argv", "True"),
        (
            "import argparse; parser = argparse.ArgumentParser()\n"
            "parser.add_argument('n', type=int); VALUE = parser.parse_args().n",
            "7",
        ),
        ("import os; os.chdir('/'); VALUE = os.getcwd()", "/"),
    ],
)
def test_an_import_that_reads_the_arguments_or_moves_makes_a_start_cold(run, source, printed):
    assert run(source, [[*SHOW, "7"]]) == [(printed, False)]


@pytest.mark.parametrize(
    "source",
    [
        "random.seed(1); random.seed(); numpy.random.seed(1); numpy.random.seed()",
        "state = random.getstate(); random.seed(1); random.setstate(state)\n"
        "state = numpy.random.get_state(); numpy.random.seed(1); numpy.random.set_state(state)",
    ],
)
def test_a_seed_that_an_import_takes_back_is_not_kept(run, source):
    argv = [
        sys.executable,
        "-c",
        "from early import *; print(random.random(), numpy.random.rand())",
    ]
    results = run(f"import random, numpy.random\n{source}", [argv] * 2)
    assert len({float(word) for printed, warm in results if warm for word in printed.split()}) == 4


def test_a_task_imports_from_a_directory_that_an_earlier_one_has_made(run, tmp_path):
    build = f"import os; os.mkdir('{tmp_path}/built'); open('{tmp_path}/built/made.py', 'w')"
    tasks = [[sys.executable, "-c", code] for code in (build, "import made; print('found')")]
    assert run("import csv", tasks) == [("", True), ("found", True)]


def test_an_import_keeps_its_own_hook_and_none_of_the_template_s(run):
    source = """
import builtins
from io import open as opener
from sys import argv
plain = builtins.__import__
def hook(*arguments): return plain(*arguments)
builtins.__import__ = hook
"""
    code = "from early import *; print(__import__ is hook, opener is open, type(open), argv)"
    printed = "True True <class 'builtin_function_or_method'> ['-c', 'a']"
    assert run(source, [[sys.executable, "-c", code, "a"]]) == [(printed, True)]
