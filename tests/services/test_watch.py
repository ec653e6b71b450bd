"""`watch` and `watch_ignore`: which changes restart a run, and what it does when it has ended."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import runward
from support import RUNWARD, eventually

IDLE = "exec sleep 50"
GIT = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "gc.auto=0"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    write(tmp_path / "project", {"app/main.py": "", "app/last.py": ""})
    return tmp_path / "project"


@pytest.fixture
def watched(service, project):
    return lambda command=IDLE, **fields: service(
        command, **{"cwd": project, "watch": ["app/**/*.py"], **fields}
    )


def write(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def git(project, *words):
    subprocess.run([*GIT, *words], cwd=project, check=True, capture_output=True)


def started(run, attempt):
    """The status of that attempt, which must be the latest, once it runs."""

    def look():
        status = run.status()
        assert status.state != "finished", status
        return status if (status.attempt, status.state == "running") >= (attempt, True) else None

    status = eventually(look, 30)
    assert status.attempt == attempt, status
    return status


def waiting(run, attempt):
    eventually(lambda: (now := run.status()).awaits_change and now.attempt >= attempt, 30)
    assert run.status().attempt == attempt
    return run.status()


def assert_nothing_else_counts(run, project, attempt):
    """Reports come in order, so any earlier change would be named, or would add an attempt."""
    write(project, {"app/last.py": "x"})
    assert started(run, attempt + 1).changed == "app/last.py"


def test_a_change_restarts_it_with_no_client_alive_and_is_no_failure(sup, project):
    flags = ["--watch", "app/**/*.py", "--restart", "on_failure", "--max-restarts", "0"]
    line = [RUNWARD, "start", *flags, "--name", "api", "--timeout", "50", "-c", f"echo up; {IDLE}"]
    subprocess.run(line, cwd=project, check=True, capture_output=True)
    run = sup.get("api")
    for attempt in range(2, 8):
        run.wait(30, until_output="up")
        write(project, {"app/main.py": str(attempt)})
        status = started(run, attempt)
        assert (status.changed, status.error, list(status.warnings)) == ("app/main.py", None, [])

    assert run.poll().stdout.startswith("up\n[runward: attempt 2; app/main.py changed]\nup\n")
    assert run.stop().status.tree_clean
    events = subprocess.run([RUNWARD, "events"], check=True, capture_output=True, text=True).stdout
    assert "attempt 1 stopped: app/main.py changed" in events


@pytest.mark.parametrize(
    "save",
    [
        "echo 1 > main.py.tmp; mv main.py.tmp main.py",
        "sed -i s/a/b/ main.py",
        # As vim does on a slow disk.
        ": > 4913; rm 4913; mv main.py main.py~; (echo 1; sleep 0.2) > main.py; rm main.py~",
        "touch main.py",
        "chmod +x main.py",
        "rm main.py",
        "ln -sf last.py main.py",
    ],
)
def test_each_way_to_save_restarts_it_once(watched, project, save):
    run = watched(watch=["app"])
    subprocess.run(save, shell=True, cwd=project / "app", check=True)
    assert started(run, 2).changed == "app/main.py"
    assert_nothing_else_counts(run, project, 2)


def test_directories_are_followed_as_they_come_move_and_go(watched, project):
    run = watched(watch=["app/**/*.py", "lib/*.py"])
    assert list(run.status().warnings) == [
        'watch: "lib/*.py" matches no file yet, except any that is ignored.'
    ]
    steps = [
        ("mkdir -p app/a/b; echo 1 > app/a/b/x.py", "app/a/b/x.py"),
        ("mv app/a app/c", "app/c/b/x.py and 1 other file"),
        ("echo 2 > app/c/b/x.py", "app/c/b/x.py"),
        ("mv app/c away", "app/c"),
        ("echo 3 > away/b/x.py; mv away/b lib", "lib/x.py"),
    ]
    for attempt, (step, changed) in enumerate(steps, 2):
        subprocess.run(step, shell=True, cwd=project, check=True)
        assert started(run, attempt).changed == changed


def test_what_git_or_watch_ignore_leaves_out_restarts_nothing(watched, project, tmp_path):
    write(tmp_path / "user", {".gitconfig": "[core]\n\texcludesFile = ~/mine", "mine": "*.own"})
    as_on_windows = "\ufeff*.log\r\n!kept.log\r\nbuild/\r\n"
    write(project, {".gitignore": as_on_windows, "app/.gitignore": "/gen"})
    git(project, "init")
    git(project, "add", ".")
    git(project, "commit", "-m", "first")
    write(project, {".git/info/exclude": "*.local"})
    git(project, "worktree", "add", "../other")
    other = tmp_path / "other"
    run = watched(cwd=other / "app", watch=["."], watch_ignore=["data", "**/*.db"])

    names = "a.log a.own a.local build/a gen/a data/a/b a/b.db .main.py.swp __pycache__/a.pyc"
    write(other / "app", dict.fromkeys([*names.split(), "kept.log"], "x"))
    assert started(run, 2).changed == "kept.log"

    write(other / "app", {"cache/.gitignore": "*", "cache/a": "x", "main.py": "x"})
    assert started(run, 3).changed == "main.py"
    write(other / "app", {".gitignore": ""})
    started(run, 4)
    write(other / "app", {"gen/a": "y"})
    assert started(run, 5).changed == "gen/a"


def test_a_path_that_is_spelled_out_is_watched_wherever_it_is(watched, project, tmp_path):
    write(project, {".gitignore": ".env\ndist\n", "dist/a.js": "", "dist/b.py": ""})
    write(tmp_path, {"shared/a": "", "real/a": ""})
    (project / "link").symlink_to(tmp_path / "real")
    run = watched(watch=["**/*.py", ".env", "dist/*.js", "../shared", "link/*"])

    write(project, {"dist/b.py": "x"})
    for attempt, name in enumerate([".env", "dist/a.js", "../shared/a", "link/a"], 2):
        write(project, {name: "x"})
        path = (project / name).resolve()
        assert project / started(run, attempt).changed == path


def test_a_checkout_of_thousands_of_files_restarts_it_once(watched, project):
    git(project, "init", "-b", "few")
    git(project, "add", ".")
    git(project, "commit", "-m", "few")
    git(project, "checkout", "-b", "many")
    write(project, {f"app/{number % 50}/{number}.py": "x" for number in range(3000)})
    git(project, "add", ".")
    git(project, "commit", "-m", "many")
    git(project, "checkout", "few")

    run = watched(f"find app -name '*.py' | wc -l; {IDLE}")
    run.wait(30, until_output="2")
    git(project, "checkout", "many")
    assert started(run, 2).changed.endswith(" and 2999 other files")
    assert run.wait(30, until_output="3002").woke_on == "output"
    assert_nothing_else_counts(run, project, 2)


def test_reports_that_the_kernel_drops_count_as_a_change(watched, project):
    run = watched()
    room = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    if room > 100_000:
        pytest.skip("the kernel's queue is too long to fill")
    runner = run.status().runner_pid
    os.kill(runner, signal.SIGSTOP)
    try:
        for number in range(room + 1):
            os.utime(project / "app" if number % 2 else project / "app/last.py")
        write(project, {"app/unreported/a.py": "x"})
    finally:
        os.kill(runner, signal.SIGCONT)
    started(run, 2)
    write(project, {"app/unreported/a.py": "y"})
    assert started(run, 3).changed == "app/unreported/a.py"


def test_files_that_it_holds_open_or_soon_removes_restart_nothing(watched, project):
    program = """
import sqlite3, time
log, base = open("app.log", "w"), sqlite3.connect("app.db")
for number in range(3):
    print(number, file=log, flush=True)
    base.executescript(f"create table t{number} (a)")
    open("app/main.py", "r+").close()
print("written", flush=True)
time.sleep(50)
"""
    run = watched(f"exec {shlex.join([sys.executable, '-c', program])}", watch=["."])
    assert run.wait(30, until_output="written").attempt == 1
    assert_nothing_else_counts(run, project, 1)


@pytest.mark.parametrize("ending", [IDLE, "exit 1"])
def test_a_program_that_writes_a_watched_file_at_each_start_does_not_loop(watched, project, ending):
    run = watched(f"echo $$ > pid-$$; {ending}", watch=["."])
    eventually(lambda: "seems to write it" in " ".join(run.status().warnings), 30)
    settled = run.status()
    assert "watch: pid-" in settled.warnings[0] and "watch_ignore" in settled.warnings[0]

    write(project, {"app/last.py": "x"})
    eventually(lambda: run.status().attempt > settled.attempt and run.status().warnings, 30)
    assert run.status().attempt == settled.attempt + 1


@pytest.mark.parametrize(
    "writing", ["echo 1 > $(mktemp -up . XXXXXXXX)", "d=$(mktemp -dp .); echo 1 | tee $d/a $d/b"]
)
def test_nor_does_one_that_writes_files_with_random_names(watched, project, writing):
    run = watched(f"{writing}; {IDLE}", watch=["."])
    eventually(lambda: "seems to write it" in " ".join(run.status().warnings), 30)
    settled = run.status()

    write(project, {"app/last.py": "x"})
    eventually(lambda: run.status().attempt > settled.attempt and run.status().warnings, 30)


@pytest.mark.parametrize("edits", [3, 4, 7])
def test_the_last_of_several_evenly_spaced_edits_is_not_lost(watched, project, edits):
    # Like most programs, it writes something somewhere.
    run = watched(f"echo x >/dev/null; cat app/main.py; {IDLE}")
    started(run, 1)
    for number in range(1, edits + 1):
        time.sleep(0.3)
        write(project, {"app/main.py": f"edit {number}\n"})
    assert run.wait(15, until_output=f"edit {edits}").woke_on == "output"


def test_it_ends_rather_than_restart_with_the_old_values_of_its_env_file(watched, project):
    write(project, {".env": "A=1"})
    run = watched(f"echo $A; {IDLE}", env_file=".env", watch=[".env"])
    run.wait(30, until_output="1")
    write(project, {".env": "A=2"})
    status = run.wait(30)
    assert status.outcome == "exec_failed" and ".env has changed" in status.error

    again = run.restart()
    assert again.poll(wait_s=30, until_output="\n").stdout == "2\n"
    again.stop()


def test_the_state_directory_is_never_watched(watched, project, tmp_path):
    run = watched(f"echo up; {IDLE}", cwd=tmp_path, watch=["."])
    run.wait(30, until_output="up")
    write(project, {"app/last.py": "x"})
    assert started(run, 2).changed == "project/app/last.py"


@pytest.mark.parametrize(
    ("fields", "attempt", "error"),
    [
        ({}, 2, "attempt 1 exited with code 3"),
        (
            {"restart": "on_failure", "max_restarts": 1, "restart_delay_s": 0},
            3,
            "max_restarts: gave up after 1 restart in a row; attempt 2 exited with code 3;"
            " its last output: broken",
        ),
    ],
)
def test_one_that_has_failed_or_been_given_up_waits_for_the_next_change(
    watched, project, fields, attempt, error
):
    write(project, {"app/main.py": "echo broken; exit 3"})
    run = watched(". app/main.py", ready_output="serving", **fields)
    status = run.wait(30, until_ready=True)
    assert (status.woke_on, status.state, status.attempt) == ("awaits_change", "queued", attempt)
    assert (status.error, status.restart_at, status.previous_exit_code) == (error, None, 3)
    assert run.status(details=True).last_line == "broken"

    # It has all its restarts again.
    write(project, {"app/main.py": "echo broken; exit 3 # still"})
    waiting(run, 2 * attempt - 1)

    write(project, {"app/main.py": f"echo serving; {IDLE}"})
    status = started(run, 2 * attempt - 1)
    assert (status.changed, status.awaits_change, status.error) == ("app/main.py", None, None)
    assert run.wait(30, until_ready=True).ready
    assert "[runward: waiting for a change; attempt" in run.poll().stdout


def test_a_change_cuts_the_delay_before_a_restart_short(watched, project):
    run = watched(f"test -s app/main.py && {IDLE}", restart="always", restart_delay_s=45)
    eventually(lambda: run.status().restart_at, 30)
    write(project, {"app/main.py": "x"})
    assert started(run, 2).changed == "app/main.py"


def test_while_it_waits_it_obeys_a_restart_a_stop_and_its_deadline(watched):
    run = watched("true")
    assert waiting(run, 2).error is None
    run.restart()
    waiting(run, 3)
    assert run.stop().status.outcome == "stopped"
    assert watched("false", timeout_s=0.5).wait(30).outcome == "timeout"


def test_it_goes_on_watching_when_its_runner_is_killed(watched, project):
    run = watched(f"test -s app/main.py && {IDLE}")
    first = waiting(run, 2).runner_pid
    os.kill(first, signal.SIGKILL)
    # Nothing says when the next runner has begun to watch.
    eventually(lambda: write(project, {"app/main.py": "x"}) or run.wait(0.2).pid, 30)
    assert run.status().runner_pid != first and run.status().changed == "app/main.py"


def test_it_ends_when_its_directory_is_gone(watched, project):
    run = watched()
    subprocess.run(["rm", "-r", project], check=True)
    status = run.wait(30)
    assert status.outcome == "exec_failed" and f"cannot watch {project}" in status.error


def test_it_makes_no_wake_ups_while_nothing_changes(watched):
    def switches(run):
        lines = Path(f"/proc/{run.status().runner_pid}/status").read_text().splitlines()
        return [line for line in lines if "ctxt_switches" in line]

    running, ended = watched(), watched("false")
    waiting(ended, 2)
    running.wait(0.3)
    before = [switches(running), switches(ended)]
    running.wait(1)
    assert [switches(running), switches(ended)] == before


def test_running_out_of_watches_is_a_clear_error(project):
    """The limit that is lowered is that of a new user namespace."""
    limit = "echo 5 > /proc/sys/user/max_inotify_watches"
    if subprocess.run(["unshare", "-Ur", "sh", "-c", limit], capture_output=True).returncode:
        pytest.skip("there are no user namespaces")
    program = """
import os, time, runward
with runward.Supervisor() as sup:
    run = sup.start(["sleep", "30"], watch=["app"], timeout_s=30)
    os.makedirs("app/a/b/c/d/e")
    while not run.wait(0.05).warnings and run.status().outcome is None:
        pass
    print(run.status().state, *run.status().warnings)
    run.stop()
    status = sup.run(["true"], watch=["app"], timeout_s=30)
    print(status.outcome, status.error)
"""
    line = f"{limit} && exec {shlex.join([sys.executable, '-c', program])}"
    options = {"cwd": project, "check": True, "capture_output": True, "text": True, "timeout": 50}
    done = subprocess.run(["unshare", "-Ur", "sh", "-c", line], **options)
    later, at_start = done.stdout.splitlines()
    assert later.startswith("running Some changes will be missed. watch: this user has reached")
    assert at_start.startswith("exec_failed watch: this user has reached")
    assert "watch_ignore" in at_start and "sysctl fs.inotify.max_user_watches" in at_start


def test_a_sandboxed_run_watches_only_its_own_directory(sup, watched, project, tmp_path):
    if not sup.targets()[0].capabilities["sandbox"]:
        pytest.skip("there is no sandbox")
    (project / "link").symlink_to(tmp_path)
    for glob in ("..", "link/*"):
        status = watched(watch=[glob], sandbox=True).wait(30)
        assert status.outcome == "exec_failed" and "leads out of" in status.error
    assert_nothing_else_counts(watched(sandbox=True), project, 1)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"watch": "src"}, "watch must be a list"),
        ({"watch": ["src/[a"]}, r'watch: "src/\[a" is not a glob: unclosed'),
        ({"watch": ["!dist"]}, "goes in watch_ignore"),
        ({"watch": ["src"], "watch_ignore": ["*/../a"]}, "watch_ignore: .* after a wildcard"),
    ],
)
def test_a_bad_glob_is_refused(sup, fields, words):
    with pytest.raises(runward.InvalidArgumentError, match=words):
        sup.start(["true"], **fields)
