"""What `runward.subprocess` adds to the standard module, and what it refuses."""

import os
import signal
import threading

import pytest

import runward
from runward import subprocess
from runward.subprocess import PIPE
from support import eventually, processes, python, trees
from support.secrets import files_with

#: Prints the pid of a descendant that has left the group and ignores TERM.
ESCAPING = "setsid sh -c 'trap \"\" TERM; echo $$; exec sleep 30' &"


@pytest.fixture(autouse=True)
def closed():
    yield
    subprocess.close()


def test_the_record_has_the_result_and_on_request_what_was_piped(sup, capfd):
    line = "echo out; echo err >&2; exit 3"
    done = subprocess.run(line, shell=True, stdout=PIPE, max_output_bytes=1000)
    run = sup.get(done.run_id)
    assert (run.status().exit_code, run.output(), run.output("stderr")) == (3, b"out\n", b"")
    assert capfd.readouterr().err == "err\n"

    with pytest.raises(subprocess.CalledProcessError) as caught:
        done.check_returncode()
    assert caught.value.run_id == done.run_id


def test_a_wait_does_not_need_the_output_to_have_been_read():
    # More than the caller's pipe holds, so the runner still has the rest when the program ends.
    with subprocess.Popen(["head", "-c", "100000", "/dev/zero"], stdout=PIPE) as process:
        assert process.wait(20) == 0
        assert len(process.stdout.read()) == 100_000


def test_a_run_that_was_pruned_before_its_wait_is_not_found(sup):
    with runward.Supervisor() as other:
        run = sup.start(["true"], max_output_bytes=0)
        other.get(run.id).wait()
        eventually(lambda: other.prune(older_than_s=0, keep_status_s=0).removed)
    with pytest.raises(runward.NotFoundError):
        run.wait()


def test_no_copy_is_kept_of_what_the_caller_has_been_given(home, tmp_path):
    (token := tmp_path / "token").write_text("hush-1")
    assert subprocess.check_output(["cat", token]) == b"hush-1"
    assert subprocess.getoutput(f"cat {token} >&2") == "hush-1"
    with subprocess.Popen(["sh", "-c", "cat >&2"], stdin=PIPE, stderr=PIPE) as process:
        assert process.communicate(b"hush-2") == (None, b"hush-2")
    assert files_with(b"hush-", home) == []


@pytest.mark.parametrize(("then", "outcome"), [("wait", "timeout"), ("exit", "exited")])
def test_a_time_out_ends_the_whole_tree(sup, then, outcome):
    with pytest.raises(subprocess.TimeoutExpired) as caught:
        subprocess.run(f"{ESCAPING} {then}", shell=True, capture_output=True, timeout=1.5)
    assert not processes.is_alive(int(caught.value.stdout))
    assert sup.get(caught.value.run_id).status().outcome == outcome
    assert sup.list("unfinished") == []


def test_a_call_with_no_pipes_times_out():
    with pytest.raises(subprocess.TimeoutExpired, match=r"after 0\.1 seconds"):
        subprocess.call(["sleep", "30"], timeout=0.1)


@pytest.mark.parametrize(("how", "code"), [("kill", -9), ("terminate", -15)])
def test_kill_and_terminate_end_the_whole_tree(how, code):
    with subprocess.Popen(f"{ESCAPING} wait", shell=True, stdout=PIPE) as shell:
        escaped = int(shell.stdout.readline())
        getattr(shell, how)()
        assert shell.wait() == code
        assert not processes.is_alive(escaped)


def test_a_daemon_goes_on_until_it_is_killed():
    with subprocess.Popen(ESCAPING, shell=True, stdout=PIPE) as shell:
        daemon = int(shell.stdout.readline())
        assert shell.wait() == 0 and processes.is_alive(daemon)
        shell.kill()
        assert not processes.is_alive(daemon)


def test_a_program_ends_with_its_caller_unless_it_has_its_own_session(sup):
    code = """
for own in (False, True):
    print(runward.subprocess.Popen(["sleep", "30"], start_new_session=own).run_id)
os.kill(os.getpid(), signal.SIGKILL)
"""
    with python(code) as caller:
        owned, detached = (sup.get(caller.stdout.readline().strip()) for _ in range(2))
    with detached:
        assert owned.wait().outcome == "stopped"
        assert detached.status().state == "running"


def test_what_a_program_leaves_outlives_its_caller(sup, tmp_path):
    line = f"({trees.gated(tmp_path / 'go')}; echo saved >out) >/dev/null 2>&1 &"
    with python("runward.subprocess.run(sys.argv[1], shell=True)", line, cwd=tmp_path) as caller:
        assert caller.wait() == 0
    [kept] = sup.list("unfinished")
    (tmp_path / "go").touch()
    assert sup.get(kept.id).wait().success and (tmp_path / "out").read_text() == "saved\n"


def test_an_interrupt_is_passed_on_and_then_ends_the_tree(sup):
    script = f"trap 'echo interrupted' INT; {ESCAPING} wait; wait"
    code = """
class Announcing(bytes):
    def __len__(self):
        print("communicating")
        return 1

kept = {"capture_output": True, "max_output_bytes": 1000}
runward.subprocess.run(sys.argv[1], shell=True, **kept, input=Announcing(b"x"))
"""
    with python(code, script, stderr=PIPE) as caller:
        run = sup.get(eventually(sup.list)[0].id)
        escaped = int(next(run.lines()))
        assert caller.stdout.readline() == "communicating\n"
        caller.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in caller.communicate()[1]
    assert not processes.is_alive(escaped)
    assert b"interrupted" in run.output()


def test_a_program_waits_its_turn_under_the_running_limit(sup, tmp_path):
    sup.set_max_running(1)
    sup.start(trees.gated(tmp_path / "go"), shell=True)

    def release():
        eventually(lambda: sup.list("queued"))
        (tmp_path / "go").touch()

    releasing = threading.Thread(target=release)
    releasing.start()
    with subprocess.Popen("echo $$", shell=True, stdout=PIPE) as shell:
        assert int(shell.stdout.read()) == shell.pid
    releasing.join()


def test_a_lost_result_is_an_error_and_not_a_code(sup):
    sleeper = subprocess.Popen(["sleep", "30"])
    os.kill(sup.get(sleeper.run_id).status().runner_pid, signal.SIGKILL)
    with pytest.raises(subprocess.SubprocessError, match="cannot be known"):
        sleeper.wait()


def test_a_broken_limit_is_no_success():
    script = "trap 'exit 0' TERM; while [ $SECONDS -lt 30 ]; do :; done"
    assert subprocess.call(["bash", "-c", script], max_cpu_s=0.05) == -signal.SIGTERM


@pytest.mark.parametrize(
    "option",
    [
        {"preexec_fn": print},
        {"user": 1},
        {"group": 1},
        {"extra_groups": []},
        {"umask": 0},
        {"process_group": 12345},
        {"restore_signals": False},
    ],
    ids=lambda option: next(iter(option)),
)
def test_what_cannot_be_honoured_is_refused_by_name(sup, option):
    with pytest.raises(runward.UnsupportedError, match=next(iter(option))):
        subprocess.run(["true"], capture_output=True, **option)
    assert sup.list() == []


def test_a_restart_runs_it_as_an_ordinary_run(sup):
    again = sup.get(subprocess.run(["echo", "hi"], stdout=subprocess.DEVNULL).run_id).restart()
    assert (again.wait().success, again.output()) == (True, b"hi\n")

    with pytest.raises(runward.ConflictError, match="executable"):
        sup.get(subprocess.run(["alias"], executable="true").run_id).restart()


def test_a_time_out_counts_the_time_in_the_queue(sup, tmp_path):
    sup.set_max_running(1)
    with sup.start(["sleep", "30"]), pytest.raises(subprocess.TimeoutExpired):
        subprocess.run(["touch", tmp_path / "ran"], capture_output=True, timeout=0.1)
    assert sup.list("unfinished") == [] and not (tmp_path / "ran").exists()


def test_terminate_from_another_thread_ends_a_wait_that_had_begun():
    line = "(trap '' TERM; echo deaf; exec sleep 100) & wait"
    with subprocess.Popen(line, shell=True, stdout=PIPE) as shell:
        shell.stdout.readline()
        threading.Thread(target=shell.terminate).start()
        try:
            assert shell.communicate(timeout=30) == (b"", None)
        finally:
            shell.kill()
