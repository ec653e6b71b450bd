"""The differential test: a program does the same whether it starts warm or cold."""

import glob
import os
import re
import shutil
import subprocess
import sys

import pytest

from support.python_programs import HELPERS, INVOCATIONS, SCRIPTS

PRELOAD = ["hashlib", "json.tool", "logging", "multiprocessing.pool", "random", "tempfile"]


def find_python(version):
    managed = glob.glob(os.path.expanduser(f"~/.pyenv/versions/{version}.*/bin/python"))
    found = next(iter(managed), None) or shutil.which(f"python{version}")
    if not found or subprocess.run([found, "-c", ""], capture_output=True).returncode:
        pytest.skip(f"there is no Python {version}")
    return found


def observe(sup, root, cases, **options):
    """Runs each case in a directory of its own, and returns all that can be seen of each."""
    shutil.rmtree(root, ignore_errors=True)
    tasks = []
    for number, (argv, fields, files) in enumerate(cases.values()):
        for name, content in files.items():
            path = root / str(number) / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(os.fsencode(content))
        tasks.append({"argv": argv, "cwd": root / str(number), **fields})

    batch = sup.start_batch(tasks, concurrency=2, timeout_s=60, **options)
    status = batch.wait()
    assert not [text for text in status.warnings if "started cold" in text]

    seen = {}
    for name, task in zip(cases, batch.results(), strict=True):
        assert task.tree_clean and task.warm is (True if options else None), name
        files = (path for path in (root / str(task.index)).rglob("*") if path.is_file())
        seen[name] = {
            "ending": (task.outcome, task.exit_code, task.signal),
            "stdout": steady(batch.task(task.index).output("stdout")),
            "stderr": steady(batch.task(task.index).output("stderr")),
            "files": {str(it): it.suffix == ".pyc" or it.read_bytes() for it in files},
        }
    return seen


def steady(output):
    """Without addresses, and without the time that a test runner prints."""
    return re.sub(r"0x[0-9a-f]+| in [\d.]+s", "", output.decode(errors="replace"))


def compare(sup, root, groups, preload):
    """A group needs no more kinds of template than a runner keeps."""
    differences = {}
    for cases in groups:
        cold, warm = observe(sup, root, cases), observe(sup, root, cases, preload=preload)
        differences |= {
            (name, part): (cold[name][part], warm[name][part])
            for name in cases
            for part in cold[name]
            if cold[name][part] != warm[name][part]
        }
    assert not differences, "\n".join(
        f"{key}\n  cold: {cold!r:.3000}\n  warm: {warm!r:.3000}"
        for key, (cold, warm) in differences.items()
    )
    return warm


@pytest.mark.timeout(200)
@pytest.mark.parametrize("version", ["own", "3.9", "3.12", "3.13", "3.14"])
def test_programs_cannot_tell(sup, tmp_path, version):
    python = sys.executable if version == "own" else find_python(version)
    cases = {
        name: ([python, "main.py"], {}, {"main.py": source, "helper.py": ""})
        for name, source in SCRIPTS.items()
    }
    cases |= {
        name: ([python, *words], fields, HELPERS) for name, (words, fields) in INVOCATIONS.items()
    }
    special = [
        ["isolated", "optimised", "development mode", "joined command"],
        ["zone", "path", "hash seed", "file size"],
    ]
    groups = [{name: cases.pop(name) for name in names} for names in special]

    seen = compare(sup, tmp_path / "work", [*groups, cases], PRELOAD)
    assert seen["interrupt"]["ending"] == ("killed", None, "SIGINT")
    assert seen["pool by spawn"]["stdout"] == "[0, 1, 4, 9]\n"
    assert b"text" in seen["c file"]["files"].values()


@pytest.mark.timeout(200)
def test_pytest_coverage_and_numpy_cannot_tell(sup, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    files = {
        "pytest.ini": "",
        "test_a.py": "def test_good(): print('hidden')\ndef test_bad(): assert [1] == [2]",
        "main.py": "import sys\nif sys.argv[1:]:\n    print('missed')\n",
        "covered.py": """
import coverage
measure = coverage.Coverage(data_file=None, include="main.py")
measure.start(); import main; measure.stop()
measure.report(show_missing=True)
""",
        "algebra.py": """
import numpy
matrix = numpy.random.default_rng(1).random((300, 300))
print(round((matrix @ matrix).sum()), numpy.float64(1) / 0)
kept = numpy.memmap("made", mode="w+", shape=4); kept[:] = 65
""",
    }
    lines = {
        "pytest": "-m pytest -q -p no:cacheprovider",
        "coverage": "covered.py",
        "coverage run": "-m coverage run --data-file=../coverage main.py a",
        "numpy": "algebra.py",
    }
    cases = {name: ([sys.executable, *line.split()], {}, files) for name, line in lines.items()}

    seen = compare(sup, tmp_path / "work", [cases], ["pytest", "coverage", "numpy.random"])
    assert "1 failed, 1 passed" in seen["pytest"]["stdout"]
    assert "67%" in seen["coverage"]["stdout"]
    assert b"AAAA" in seen["numpy"]["files"].values()
    report = [sys.executable, "-m", "coverage", "report", "--data-file=work/coverage"]
    assert "100%" in subprocess.check_output(report, cwd=tmp_path, text=True)
