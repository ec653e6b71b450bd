"""A warm task has the sandbox of a cold one, and so do the imports of its template."""

import json
import sys

import pytest

from sandbox.samples import WORKS

#: Prints the names of the actions that work.
ATTEMPTS = f"""
import json, os, socket, sys
project, outside = sys.argv[1:]
def serve():
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname()).close()
{WORKS}
print(json.dumps([name for name, action in {{
    "write": lambda: open("new", "w"),
    "move": lambda: (os.makedirs("sub", exist_ok=True), os.rename("new", "sub/new")),
    "chmod": lambda: os.chmod("sub/new", 0o600),
    "project": lambda: open(project + "/other", "w"),
    "protected": lambda: open(project + "/.mcp.json", "w"),
    "outside": lambda: open(outside + "/new", "w"),
    "credentials": lambda: open(os.path.expanduser("~/.ssh/id_ed25519")),
    "own port": serve,
    "signal to the runner": lambda: os.kill(os.getppid(), 0),
}}.items() if works(action)]))
"""
AT_THE_TEMPLATE = """
import marker, os
for action in (
    lambda: os.kill(marker.PID, 15),
    lambda: os.setpriority(os.PRIO_PROCESS, marker.PID, 5),
    lambda: open(f"/proc/{marker.PID}/mem", "rb"),
    lambda: os.readlink(f"/proc/{marker.PID}/fd/4"),
):
    try:
        action()
    except PermissionError:
        print("refused")
"""


@pytest.fixture
def start(sup, project):
    (project / "marker.py").write_text("import os; PID = os.getpid()")

    def run(*tasks, **options):
        common = {"cwd": project, "sandbox": True, "env": {"PYTHONPATH": str(project)}}
        batch = sup.start_batch(tasks, **{**common, "concurrency": 1, **options})
        batch.wait(50)
        return batch

    return run


@pytest.mark.parametrize("landlock", [None, "1", "5"])
@pytest.mark.parametrize("scratch", [False, True])
def test_the_same_is_allowed_and_refused(start, project, outside, monkeypatch, scratch, landlock):
    if landlock:
        monkeypatch.setenv("RUNWARD_FORCE_LANDLOCK", landlock)
    words = ["-c", ATTEMPTS, project, outside]
    warm, cold = [sys.executable, *words], ["env", sys.executable, *words]
    batch = start(warm, cold, warm, preload=["json", "socket"], scratch=scratch)

    results = list(batch.results())
    assert [(task.success, task.warm) for task in results] == [
        (True, it) for it in (True, False, True)
    ]
    allowed = [json.loads(batch.task(n).output()) for n in range(3)]
    assert allowed[0] == allowed[1] == allowed[2]
    assert "write" in allowed[0] and not {"outside", "protected", "credentials"} & {*allowed[0]}
    assert results[0].sandbox_enforced == results[1].sandbox_enforced
    assert results[0].denied == results[1].denied == results[2].denied


@pytest.mark.parametrize("landlock", [None, "1", "5"])
def test_a_task_cannot_reach_its_template(start, monkeypatch, landlock):
    if landlock:
        monkeypatch.setenv("RUNWARD_FORCE_LANDLOCK", landlock)
    batch = start([sys.executable, "-c", AT_THE_TEMPLATE], preload=["marker"], scratch=True)
    assert batch.task(0).status().warm
    assert batch.task(0).output() == b"refused\n" * 4


def test_the_imports_are_confined(start, project, outside):
    (project / "writer.py").write_text(f"open({str(outside / 'new')!r}, 'w')")
    with pytest.raises(Exception, match="cannot import writer: PermissionError"):
        start([sys.executable, "-c", "pass"], preload=["writer"])
    assert not any(outside.iterdir())


def test_a_task_finds_nothing_of_an_earlier_one(start):
    source = """
import os, tempfile
places = tempfile.gettempdir(), os.environ["XDG_CACHE_HOME"]
print(os.listdir(), *(os.path.realpath(place).startswith(os.getcwd()) for place in places))
open("random.py", "w")
"""
    task = {"argv": [sys.executable, "main.py"], "files": {"main.py": source}}
    batch = start(task, task, task, preload=["tempfile"])
    assert all(task.warm for task in batch.results())
    assert {batch.task(n).output() for n in range(3)} == {b"['main.py'] True True\n"}


def test_tasks_with_scratch_directories_share_a_template(start):
    """A change in `/tmp`, which is above this test's state directory, renews the sandbox."""
    task = [sys.executable, "-c", "import marker; print(marker.PID)"]
    batch = start(*[task] * 20, preload=["marker"], scratch=True)
    assert len({batch.task(n).output() for n in range(20)}) <= 10


def test_tasks_that_each_use_up_their_sandbox_are_said_to_start_cold(start):
    task = [sys.executable, "-c", "import os; open(os.environ['TMPDIR'] + '/left', 'x')"]
    status = start(*[task] * 6, warm=True).status()
    assert status.succeeded == 6
    assert "3 tasks started cold" in status.warnings[0] and "new sandbox" in status.warnings[0]
