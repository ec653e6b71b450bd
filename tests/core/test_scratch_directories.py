"""`scratch`, `files` and `max_stack_mb`. The sandbox's part is in `sandbox/test_scratch.py`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import runward
from support import RUNWARD, eventually
from support.installation import Installation
from support.mcp_client import serve
from support.secrets import files_with

#: Leaves all that could keep a directory from being removed, or lead a removal out of it.
MESS = """
import os, sys
os.link(sys.argv[1] + "/precious", "hard")
os.mkfifo("fifo")
os.makedirs(".moved-1/a/b")
for depth in range(600):
    os.mkdir("d" * 20)
    os.symlink(sys.argv[1], "link")
    above = os.open(".", os.O_RDONLY)
    os.chdir("d" * 20)
    os.fchmod(above, (0, 0o500, 0o100)[depth % 3])
    os.close(above)
"""


def temporaries(home):
    return sorted((home / "tmp").iterdir())


def test_a_task_does_not_see_the_module_that_an_earlier_one_wrote(each_sup, tmp_path):
    write = "open('random.py', 'w').write('raise SystemExit(1)')"
    tasks = [[sys.executable, "-c", code] for code in (write, "import random; random.random()")]
    batch = each_sup.start_batch(tasks, cwd=tmp_path, scratch=True, concurrency=1)
    assert batch.wait(30).succeeded == 2

    paths = {task.scratch_path for task in batch.results()}
    assert len(paths) == 2
    assert not any(map(os.path.exists, paths))
    assert not (tmp_path / "random.py").exists()


def test_files_are_exact_and_a_script_is_executable(sup, home):
    files = {"./go": "#!/bin/sh\ncat a//b/c data\n", Path("a/b/c"): "é\r\n", "data": b"\xff\0"}
    done = sup.run(["./go"], files=files)
    assert done.stdout == "é\r\n".encode() + b"\xff\0"
    assert temporaries(home) == []


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        *(
            ({"files": {name: ""}}, "inside the scratch directory")
            for name in ("/etc/x", "../x", "a/../../x", "a/", ".", "a\0")
        ),
        ({"files": {"": ""}}, "not empty"),
        ({"files": {"a": "", "./a": ""}}, "twice"),
        ({"files": {"a": "", "a/b": ""}}, "as a file and as a directory"),
        ({"files": {"a": 1}}, "must be text"),
        ({"files": ["a"]}, "must map paths to text"),
        ({"files": {"a" * 256: ""}}, "longer than 255"),
        ({"files": {"a": "x" * (4 << 20), "b": "x"}}, "4 MiB"),
        ({"files": {"a": ""}, "scratch": False}, "scratch=false"),
        ({"scratch": True, "session": "s"}, "session"),
    ],
)
def test_bad_files_are_refused(sup, fields, cause):
    with pytest.raises(runward.Error, match=cause):
        sup.run(["true"], **fields)


def test_the_core_refuses_a_name_that_leads_out(sup, home, monkeypatch):
    monkeypatch.setattr("runward._model.checks._file_name", lambda field, name: name)
    done = sup.run(["true"], files={"../../out": "x"})
    assert (done.outcome, "outside the scratch" in done.error) == ("exec_failed", True)
    assert not (home / "out").exists()
    assert list((home / "tmp").glob("*/*")) == []


def test_it_is_removed_whatever_an_ordinary_user_left_in_it():
    code = """
outside = os.path.abspath("outside")
os.mkdir(outside)
with open(outside + "/precious", "w") as file:
    os.fchmod(file.fileno(), 0o440)
os.chmod(outside, 0o550)
with sup:
    done = sup.run([sys.argv[1], "-c", sys.argv[2], outside], scratch=True, cwd="/")
assert done.success and not done.warnings, (done, done.stderr)
assert not os.path.lexists(done.scratch_path)
assert [os.stat(outside + it).st_mode & 0o777 for it in ("", "/precious")] == [0o550, 0o440]
os.chmod(outside, 0o700)
"""
    with (
        Installation() as installed,
        installed.python(code, "/usr/bin/python3", MESS, ordinary_user=True) as process,
    ):
        assert process.wait(60) == 0


@pytest.mark.parametrize(
    "line", ["mv $PWD $PWD.old; ln -s {0} $PWD", "touch ../beside; chmod 0 .."]
)
def test_a_task_that_meddles_beside_it_leaves_nothing_for_the_next(sup, tmp_path, line):
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept/precious").touch()
    tasks = [{"command": line.format(tmp_path / "kept")}, {"command": "ls -A .. | wc -l"}]
    batch = sup.start_batch(tasks, scratch=True, concurrency=1)
    assert batch.wait(30).succeeded == 2
    assert batch.task(1).output().strip() == b"1"
    assert not os.path.lexists(os.path.dirname(batch.task(0).status().scratch_path))
    assert (tmp_path / "kept/precious").exists()


def test_leftovers_are_killed_unless_they_are_kept_with_the_directory(sup):
    killed = sup.run("sleep 60 &", shell=True, scratch=True)
    assert (killed.leftovers_run_id, killed.tree_clean) == (None, True)
    assert 'leftovers="keep"' in killed.warnings[0]

    done = sup.run("sleep 60 &", shell=True, files={"a": ""}, leftovers="keep")
    assert os.listdir(done.scratch_path) == ["a"]
    assert sup.get(done.leftovers_run_id).stop().acknowledged
    assert not os.path.exists(done.scratch_path)


def test_each_attempt_has_a_new_one_in_which_its_checks_run(sup):
    line = "ls; touch ready; exec sleep 60"
    run = sup.start(line, shell=True, files={"a": ""}, ready_command="test -e ready")
    first = run.wait(30, until_ready=True)
    run.restart()
    second = run.wait(30, until_ready=True)
    assert (first.ready, second.ready, second.attempt) == (True, True, 2)
    assert [os.path.exists(it.scratch_path) for it in (first, second)] == [False, True]
    assert b"ready" not in run.output()

    run.stop()
    with pytest.raises(runward.ConflictError, match="files is not stored"):
        run.restart()


@pytest.mark.parametrize("is_task", [False, True])
def test_it_is_removed_after_its_runner_is_killed(sup, home, is_task):
    fields = {"command": "echo up; exec sleep 60", "files": {"a": ""}}
    bystander = sup.start(**fields)
    run = sup.start_batch([fields]).task(0) if is_task else sup.start(**fields)
    status = run.wait(30, until_output="up")
    os.kill(status.runner_pid, signal.SIGKILL)

    assert run.wait(30).outcome == "lost"
    eventually(lambda: not os.path.exists(status.scratch_path))
    assert os.listdir(bystander.wait(30, until_output="up").scratch_path) == ["a"]
    bystander.stop()


@pytest.mark.parametrize("by", ["pruning", "the next use"])
def test_what_a_power_cut_left_is_removed(sup, home, by):
    sup.run(["true"])
    (home / "tmp/0123456789ab/1/deep").mkdir(parents=True)
    sup.prune() if by == "pruning" else sup.start_batch([["true"]], scratch=True).wait(30)
    eventually(lambda: temporaries(home) == [])


def test_files_are_stored_only_while_a_task_may_need_them(sup, home, tmp_path):
    assert sup.run(["true"], files={"a": "own-secret"}).success
    task = {"command": f"test -s a -a -s b -a -e {tmp_path}/go", "files": {"a": "own-secret"}}
    batch = sup.start_batch([task], files={"b": "shared-secret"})
    assert batch.wait(30).failed == 1
    assert len(files_with(b"own-secret", home)) == 1

    (tmp_path / "go").touch()
    batch.retry()
    assert batch.wait(30).succeeded == 1
    assert files_with(b"own-secret", home) == files_with(b"shared-secret", home) == []


def test_the_flags_take_text_or_a_path_and_a_resume_tells_files_apart(home, tmp_path):
    (tmp_path / "copied").write_text("one ")

    def command(*words):
        return subprocess.run([RUNWARD, *words], cwd=tmp_path, capture_output=True, text=True)

    done = command("run", "--files", "copied", "--files", "b=two", "--", "cat", "copied", "b")
    assert (done.stdout, done.returncode) == ("one two", 0)
    assert "cannot read 'absent'" in command("run", "--files", "absent", "--", "true").stderr

    lines = [f'{{"argv": ["cat", "a"], "files": {{"a": "{n}"}}}}\n' for n in (1, 2)]
    for count in (1, 2):
        (tmp_path / "tasks.jsonl").write_text("".join(lines[-count:]))
        flag = "--name" if count == 1 else "--resume"
        assert command("batch", flag, "b", "tasks.jsonl").stdout == str(3 - count)


def test_an_agents_scratch_task_keeps_no_leftovers(home):
    task = {"command": "cat a; sleep 60 &", "files": {"a": "hello"}}
    with serve("--agent", "--tools", "all") as client:
        run = client.call("run_start", **task)
        batch = client.call("batch_start", tasks=[task], wait_s=30)
    assert (run["stdout"], "leftovers_run_id" in run, batch["succeeded"]) == ("hello", False, 1)
    assert list((home / "tmp").glob("*/*")) == []


def test_the_stack_can_be_smaller_or_larger(each_sup):
    for mebibytes in (1, 48):
        done = each_sup.run("ulimit -s; ulimit -Hs", shell=True, max_stack_mb=mebibytes)
        assert done.stdout.split() == [b"%d" % (mebibytes * 1024)] * 2

    line = "f() { (( $1 )) && f $(($1 - 1)); :; }; f 2000"
    assert each_sup.run(line, shell=True, max_stack_mb=48).success
    crashed = each_sup.run(line, shell=True, max_stack_mb=0.25)
    assert crashed.signal == "SIGSEGV"
    assert "max_stack_mb" in crashed.warnings[0]
