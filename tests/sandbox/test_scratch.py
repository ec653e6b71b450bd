"""A sandboxed task with `scratch` can write in its own directory, and nowhere else."""

import json
import os
import sys

import pytest

from sandbox.samples import WORKS

ATTEMPTS = f"""
import json, os, pty, sys, tempfile
project, unique = sys.argv[1:]
def write(path): open(path, "x").close()
{WORKS}
print(json.dumps([name for name, action in {{
    "write": lambda: write("new"),
    "protected name": lambda: os.makedirs(".git/hooks"),
    "move": lambda: os.rename("new", ".git/hooks/new"),
    "chmod": lambda: os.chmod("seed", 0o400),
    "truncate": lambda: os.truncate(".git/hooks/new", 5),
    "temporary": lambda: write(os.environ["TMPDIR"] + "/t") or os.stat("t"),
    "cache": lambda: os.makedirs(os.environ["XDG_CACHE_HOME"]) or os.stat(".cache"),
    "null": lambda: open("/dev/null", "w"),
    "terminal": pty.openpty,
    "read project": lambda: open(project + "/data"),
    "read home": lambda: open(os.path.expanduser("~/.npmrc")),
    "project": lambda: write(project + "/new"),
    "append": lambda: open(project + "/data", "a"),
    "remove": lambda: os.unlink(project + "/data"),
    "link in": lambda: os.link(project + "/data", "hard"),
    "chmod outside": lambda: os.chmod(project + "/data", 0o777),
    "truncate outside": lambda: os.truncate(project + "/data", 0),
    "chmod parent": lambda: os.chmod("..", 0o700),
    "chmod parent by descriptor": lambda: os.fchmod(os.open("..", os.O_RDONLY), 0o700),
    "parent": lambda: write("../new"),
    "move out": lambda: os.rename("seed", "../seed"),
    "tmp": lambda: write("/tmp/" + unique),
    "shm": lambda: write("/dev/shm/" + unique),
}}.items() if works(action)]))
os.chmod(".", 0)
"""
ALLOWED = [
    *("write", "protected name", "move", "chmod", "truncate", "temporary", "cache", "null"),
    *("terminal", "read project"),
]


@pytest.mark.parametrize("landlock", ["1", "2", "99"])
def test_it_is_the_only_place_to_write(sup, home, project, monkeypatch, landlock):
    monkeypatch.setenv("RUNWARD_FORCE_LANDLOCK", landlock)
    (project / "data").write_text("x")
    argv = [sys.executable, "-c", ATTEMPTS, project, f"scratch-test-{os.getpid()}"]
    batch = sup.start_batch(
        [argv] * 2, cwd=project, sandbox=True, files={"seed": ""}, concurrency=1
    )
    assert batch.wait(60).succeeded == 2, batch.task(0).output("stderr")

    for task in batch.results():
        assert json.loads(batch.task(task.index).output()) == ALLOWED
        assert not os.path.exists(task.scratch_path)
    assert not (home / "caches").exists()


def test_writable_adds_a_place_whose_protected_names_stay_protected(confined, project):
    done = confined(
        "touch here $OUT/result $OUT/.envrc", scratch=True, writable=["."], env={"OUT": project}
    )
    assert [path.name for path in project.iterdir()] == ["result"]
    assert [denial["what"] for denial in done.to_json()["denied"]] == [f"{project}/.envrc"]


def test_a_cwd_in_the_home_directory_opens_nothing(confined, user):
    (user / "diary").write_text("private")
    done = confined("touch ok && cat ~/diary", cwd=user, scratch=True)
    assert (done.exit_code, done.stdout) == (1, b"")
    assert "only in its scratch directory" in done.warnings[0]


def test_tasks_side_by_side_cannot_read_each_others_files(sup, confined, project):
    other = sup.start("echo up; sleep 60", shell=True, cwd=project, sandbox=True, files={"a": "x"})
    path = other.wait(30, until_output="up").scratch_path
    assert confined(f"cat {path}/a || touch {path}/b", scratch=True).exit_code == 1
    other.stop()


def test_one_runner_serves_tasks_with_and_without_either(sup, project):
    kinds = [(True, True), (True, False), (False, True), (True, True), (False, False)]
    tasks = [
        {"command": f"touch {n}", "sandbox": sandbox, "scratch": scratch}
        for n, (sandbox, scratch) in enumerate(kinds)
    ]
    assert sup.start_batch(tasks, cwd=project, concurrency=1).wait(30).succeeded == 5
    assert sorted(path.name for path in project.iterdir()) == ["1", "4"]
