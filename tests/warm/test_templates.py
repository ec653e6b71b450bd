"""Which tasks start warm, what they have of each other, and what a bad preload does."""

import json
import os
import sys

import pytest

import runward
from support import cli

#: Prints the pid of the process that imported `marker`.
WHO = "import marker; print(marker.PID)"


def python(code, **fields):
    return {"argv": [sys.executable, "-c", code], **fields}


def outputs(batch):
    return [batch.task(n).output().decode().strip() for n in range(batch.wait(50).total)]


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module that every Python of the test can import."""
    (tmp_path / "lib").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "lib"))

    def write(name, source):
        (tmp_path / "lib" / f"{name}.py").write_text(source)

    write("marker", "import os; PID = os.getpid(); print('noise'); state = []")
    return write


def test_the_imports_are_done_once_and_no_task_sees_another(sup, module):
    code = """
import builtins, marker, os, sys
print(marker.PID, marker.state, hasattr(builtins, "left"), os.getenv("LEFT"), "csv" in sys.modules)
import csv
marker.state.append(1); builtins.left = 1; os.environ["LEFT"] = "1"
"""
    tasks = [python("import os; print(os.environ['LEFT'])", env={"LEFT": "own"})]
    batch = sup.start_batch(tasks + [python(code)] * 5, preload=["marker"], concurrency=1)
    first, *others = outputs(batch)
    assert first == "own"
    assert len(set(others)) == 1 and others[0].endswith(" [] False None False")
    assert [task.warm for task in batch.results()] == [True] * 6
    assert len({task.pid for task in batch.results()}) == 6
    assert not batch.status().warnings


def test_random_numbers_and_temporary_directories_are_each_task_s_own(sup, tmp_path, module):
    module("early", "import tempfile; tempfile.gettempdir()")
    code = "import numpy, random; print(random.random(), numpy.random.rand())"
    batch = sup.start_batch([python(code)] * 4, preload=["numpy.random", "random"], concurrency=1)
    assert len(set(" ".join(outputs(batch)).split())) == 8

    places = [str(tmp_path), str(tmp_path / "lib")]
    code = "import tempfile; print(tempfile.gettempdir())"
    tasks = [python(code, env={"TMPDIR": place}) for place in places]
    assert outputs(sup.start_batch(tasks, preload=["early"], concurrency=1)) == places


@pytest.mark.parametrize(
    "seeding",
    [
        "import random, numpy; random.seed(1); numpy.random.seed(2)",
        "from random import seed; seed(a=1); from numpy.random import seed; seed(2)",
    ],
)
def test_a_seed_that_an_import_sets_reaches_each_task(sup, module, seeding):
    module("seeding", seeding)
    task = python("import numpy, random, seeding; print(random.random(), numpy.random.rand())")
    warm = sup.start_batch([task] * 2, preload=["seeding"], concurrency=1)
    assert outputs(warm) == outputs(sup.start_batch([task])) * 2
    assert all(task.warm for task in warm.results())


def test_a_variable_that_an_import_reads_gets_a_template_of_its_own(sup, module):
    module("setting", "import os; VALUE = os.environ.get('SETTING')")
    code = "import setting; print(setting.VALUE)"
    tasks = [python(code, env={"SETTING": value} if value else {}) for value in ("a", "", "b", "a")]
    batch = sup.start_batch(tasks, preload=["setting"], concurrency=1)
    assert outputs(batch) == ["a", "None", "b", "a"]
    assert all(task.warm for task in batch.results())


def test_a_module_beside_the_script_can_be_preloaded(sup, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "own.py").write_text(f"NAME = {name!r}")
    tasks = [python("import own; print(own.NAME)", cwd=tmp_path / name) for name in "aba"]
    batch = sup.start_batch(tasks, preload=["own"], concurrency=1)
    assert outputs(batch) == list("aba")
    assert all(task.warm for task in batch.results())


def test_a_task_that_cannot_be_warm_starts_cold_and_says_why(sup, module):
    reasons = {
        "its program is echo, not python": {"argv": ["echo"]},
        "its command needs a shell": {"command": f"{sys.executable} -c pass | cat"},
        "python is given the flag -V": {"argv": [sys.executable, "-V"]},
        "it has a terminal": python("pass", stdin="pty"),
        "its own marker.py shadows": python(
            "import marker; marker.own", files={"marker.py": "own=1"}
        ),
    }
    tasks = [python("pass"), {"command": f"{sys.executable} -c pass"}, *reasons.values()]
    batch = sup.start_batch(tasks, preload=["marker"])
    status = batch.wait(50)
    assert status.succeeded == len(tasks)
    assert list(status.warnings) == [
        '5 tasks started cold, such as "2": its program is echo, not python'
    ]

    results = list(batch.results())
    assert [task.warm for task in results] == [True] * 2 + [False] * 5
    for reason, task in zip(reasons, results[2:], strict=True):
        assert f"Started cold: {reason}" in task.warnings[0]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("threading.Thread(target=time.sleep, args=(20,), daemon=True).start()", "a thread"),
        ("log = open(__file__)", "unfit.py open"),
        ("memory = mmap.mmap(-1, 4096)", "memory that all tasks would share"),
        ("signal.alarm(20)", "a timer"),
        ("signal.signal(signal.SIGCHLD, signal.SIG_IGN)", "SIGCHLD"),
        ("os.system('sleep 20 &')", "a process"),
    ],
)
def test_imports_that_a_fork_would_spoil_give_cold_starts(sup, module, source, reason):
    module("unfit", f"import mmap, os, signal, threading, time\n{source}")
    batch = sup.start_batch([python("pass")] * 2, preload=["unfit"], concurrency=1)
    status = batch.wait(15)
    assert status.succeeded == 2
    assert "2 tasks started cold" in status.warnings[0] and reason in status.warnings[0]
    assert [(task.warm, task.leftovers_killed) for task in batch.results()] == [(False, 0)] * 2


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import absent", "cannot import bad: ModuleNotFoundError: No module named 'absent'"),
        ("raise SystemExit(0)", "cannot import bad: SystemExit"),
        (
            "import os; os.write(2, b'why\\n'); os._exit(3)",
            "exited with 3 while it imported bad: why",
        ),
        ("import ctypes; ctypes.string_at(0)", "died of SIGSEGV"),
    ],
)
def test_a_failed_preload_is_one_error_before_any_task(sup, tmp_path, module, source, reason):
    module("bad", source)
    with pytest.raises(runward.InvalidArgumentError, match=reason):
        sup.start_batch([python("open('ran', 'w')")] * 20, preload=["bad"], cwd=tmp_path)
    (status,) = sup.list_batches()
    assert (status.state, status.stopped) == ("finished", 20)
    assert reason in status.error
    assert not (tmp_path / "ran").exists()

    module("bad", "")
    batch = sup.get_batch(status.id)
    batch.retry()
    assert batch.wait(50).succeeded == 20


def test_an_open_batch_keeps_its_template_between_additions(sup, module):
    batch = sup.start_batch([], open=True, preload=["marker"], concurrency=1)
    for _ in range(2):
        (task,) = batch.add([python(WHO)])
        assert task.wait(30).warm
    batch.close()
    assert len(set(outputs(batch))) == 1


def test_a_failed_preload_stops_an_open_batch(sup):
    batch = sup.start_batch([], open=True, preload=["absent"])
    batch.add([python("pass")])
    assert "preload: cannot import absent" in batch.wait(30).error


def test_a_later_python_that_lacks_the_module_fails_alone(sup, module):
    tasks = [python(WHO), {"argv": [sys.executable, "-E", "-c", "pass"]}, python(WHO)]
    batch = sup.start_batch(tasks, preload=["marker"], concurrency=1)
    assert batch.wait(30).succeeded == 2
    assert batch.task(1).status().outcome == "exec_failed"
    assert "preload: cannot import marker" in batch.task(1).status().error


@pytest.mark.parametrize("preload", ["numpy", ["numpy,pandas"], ["scikit-learn"], ["a.py/"], [""]])
def test_only_names_of_modules_are_taken(sup, preload):
    with pytest.raises(runward.InvalidArgumentError, match="preload must be"):
        sup.start_batch([python("pass")], preload=preload)


def test_the_fallback_starts_cold(monkeypatch):
    monkeypatch.setenv("RUNWARD_FORCE_FALLBACK", "1")
    with runward.Supervisor() as sup:
        status = sup.start_batch([python("pass")], warm=True).wait(30)
    assert status.succeeded == 1 and "no subreapers" in status.warnings[0]


def test_the_command_line(module):
    code = "import sys; print('marker' in sys.modules, 'csv' in sys.modules)"
    words = ["--", sys.executable, "-c", code, ":::", "a", "b"]
    assert cli("batch", "--preload", "marker,csv", *words).stdout == b"True True\n" * 2

    lines = cli("batch", "--warm", "--json", *words).stdout.splitlines()
    assert [json.loads(line)["warm"] for line in lines[:2]] == [True, True]
    assert b"started cold" in cli("batch", "--warm", "--", "true", ":::", "a").stderr

    refused = cli("batch", "--preload", "absent", *words, code=125)
    assert os.fsdecode(refused.stderr).count("cannot import absent") == 1
