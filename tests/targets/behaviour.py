"""What every kind of target does alike.

A kind's test module subclasses these classes, and defines the fixture `target`: the name of a
target that the `sup` fixture may use. Its work must run on this machine, so that the tests can
share files with it and see its processes.
"""

import asyncio
import os
import sys

import pytest

import runward
import runward.aio
from support import eventually, processes, python

COUNTS = ("queued", "running", "succeeded", "failed", "stopped", "skipped", "lost")
#: Prints the pids of a child in its own session, a child that ignores TERM, and the shell.
TREE = "(setsid sleep 60 & echo $!); (trap '' TERM; exec sleep 60) & echo $!; echo $$; wait"
AWKWARD = ["a b", "$(false)", "'; exit 9 #", '"', "\\", "*", "new\nline", "é😀", "", "-x"]


def counts(status):
    """The counts that are not 0, having checked that they add up."""
    found = {name: getattr(status, name) for name in COUNTS if getattr(status, name)}
    assert sum(found.values()) == status.total
    return found


def pids_of_tree(run):
    """The pids that `TREE` prints, once it has."""
    eventually(lambda: run.output().count(b"\n") == 3, 40)
    return [int(pid) for pid in run.output().split()]


class BatchBehaviour:
    def test_it_describes_itself(self, sup, target):
        (info,) = (each for each in sup.targets() if each.name == target)
        assert info.reachable
        assert info.version == runward.__version__
        assert info.capabilities["batches"]
        assert info.capabilities["cancel"]

    def test_results_come_in_input_order_with_their_output(self, sup, target):
        batch = sup.start_batch([["echo", str(n)] for n in range(30)], target=target, concurrency=2)
        status = batch.wait()
        assert (status.outcome, status.target) == ("completed", target)
        assert counts(status) == {"succeeded": 30}
        results = list(batch.results())
        assert [task.run_id for task in results] == [f"{batch.id}/{n}" for n in range(30)]
        assert all(task.success and task.target == target for task in results)
        assert [batch.task(n).output() for n in (0, 29)] == [b"0\n", b"29\n"]
        assert batch.task(7).read().stdout == "7\n"

    def test_each_task_is_reported_once_as_it_finishes(self, sup, target):
        batch = sup.start_batch([["true"]] * 20, target=target)
        assert sorted(task.index for task in batch.as_completed()) == list(range(20))

    def test_a_finished_task_comes_with_all_that_was_kept_of_its_output(self, sup, target):
        tasks = [{"command": f"printf '{n}\\0\\377'; echo no >&2; exit {n % 2}"} for n in range(40)]
        tasks.append({"argv": ["seq", "10000"], "max_output_bytes": 100})
        batch = sup.start_batch(tasks, target=target)
        *small, large = sorted(batch.as_completed(output=True), key=lambda task: task.index)
        expected = [(n % 2, b"%d\0\xff" % n, b"no\n") for n in range(40)]
        assert [(task.exit_code, task.stdout, task.stderr) for task in small] == expected

        with pytest.raises(runward.OutputGapError, match="partial=True"):
            _ = large.stdout
        whole = b"".join(b"%d\n" % n for n in range(1, 10001))
        assert (large.output(partial=True), large.stderr) == (whole[:50] + whole[-50:], b"")

    def test_a_loop_that_times_out_gives_what_has_finished_first(self, sup, target):
        with sup.start_batch([["true"], ["sleep", "60"]], target=target, concurrency=2) as batch:
            batch.task(0).wait()
            for timeout_s in (0, 0.2):
                tasks = batch.as_completed(timeout_s)
                assert next(tasks).index == 0
                with pytest.raises(TimeoutError, match=batch.id):
                    next(tasks)
            assert batch.status().state == "running"
        assert len(list(batch.as_completed(0))) == 2

    def test_an_interrupt_in_a_with_block_leaves_nothing_running(self, sup, target):
        batch = sup.start_batch(
            [{"command": TREE}] * 3, target=target, concurrency=1, kill_after_s=0
        )
        with pytest.raises(KeyboardInterrupt), batch:
            pids = pids_of_tree(batch.task(0))
            raise KeyboardInterrupt
        assert counts(batch.status()) == {"stopped": 3}
        assert not any(map(processes.is_alive, pids))

    def test_the_stack_has_the_size_that_was_asked_for(self, sup, target):
        batch = sup.start_batch([{"command": "ulimit -s"}], target=target, max_stack_mb=3)
        assert [task.stdout for task in batch.as_completed(output=True)] == [b"3072\n"]

    def test_each_task_has_a_scratch_directory_with_its_files(self, sup, target):
        line = "ls; cat shared own; pwd; touch made; sleep 60 &"
        tasks = [{"command": line, "files": {"own": f"{n}\n"}} for n in range(2)]
        batch = sup.start_batch(
            tasks, target=target, files={"shared": "s\n"}, concurrency=1, linger_s=0
        )
        assert counts(batch.wait(30)) == {"succeeded": 2}
        for n, task in enumerate(batch.results()):
            shown = batch.task(n).output().decode().split()
            assert shown == ["own", "shared", "s", str(n), task.scratch_path]
            assert not os.path.exists(task.scratch_path)

    def test_python_tasks_start_warm_and_the_others_are_counted(self, sup, target):
        task = [sys.executable, "-c", "import sys; print('csv' in sys.modules)"]
        batch = sup.start_batch([*[task] * 40, ["true"]], target=target, preload=["csv"])
        status = batch.wait(40)
        assert counts(status) == {"succeeded": 41}
        assert [task.warm for task in batch.results()] == [True] * 40 + [False]
        assert batch.task(39).output() == b"True\n"
        assert list(status.warnings) == [
            '1 task started cold, "40": its program is true, not python'
        ]

    def test_a_failed_preload_is_one_error(self, sup, target, tmp_path):
        tasks = [[sys.executable, "-c", "open('ran', 'w')"]] * 5
        try:
            batch = sup.start_batch(tasks, target=target, preload=["absent"], cwd=tmp_path)
            error = batch.wait(40).error
        except runward.InvalidArgumentError as refusal:
            error = refusal.message
        assert "preload: cannot import absent" in error
        assert not (tmp_path / "ran").exists()

    def test_endings_are_told_apart(self, sup, target):
        tasks = [
            {"command": "echo boom >&2; exit 3"},
            {"command": "kill -9 $$"},
            {"argv": ["sleep", "60"], "timeout_s": 0.2},
            ["/no/such/program"],
        ]
        batch = sup.start_batch(tasks, target=target)
        assert counts(batch.wait()) == {"failed": 4}
        exited, killed, *rest = batch.results("failed")
        assert (exited.outcome, exited.exit_code) == ("exited", 3)
        assert (killed.outcome, killed.signal) == ("killed", "SIGKILL")
        assert [task.outcome for task in rest] == ["timeout", "exec_failed"]
        assert batch.task(0).output("stderr") == b"boom\n"

    def test_task_arguments_and_output_are_exact(self, sup, target):
        batch = sup.start_batch([["printf", "%s\\0", *AWKWARD, b"\xff"]], target=target)
        batch.wait()
        assert batch.task(0).output().split(b"\0") == [*map(os.fsencode, AWKWARD), b"\xff", b""]

    def test_defaults_apply_unless_a_task_has_its_own(self, sup, target, tmp_path):
        show = 'echo "$A $PWD"'
        tasks = [{"command": show}, {"command": show, "env": {"A": "own"}, "cwd": "/"}]
        batch = sup.start_batch(tasks, target=target, env={"A": "shared"}, cwd=tmp_path)
        batch.wait()
        assert batch.task(0).output() == f"shared {tmp_path}\n".encode()
        assert batch.task(1).output() == b"own /\n"

    def test_dependencies_order_tasks_and_a_failed_one_skips_them(self, sup, target, tmp_path):
        tasks = [
            {"name": "use", "command": "cat made", "depends_on": ["make"]},
            {"name": "make", "command": "echo yes >made"},
            {"name": "bad", "argv": ["false"]},
            {"name": "never", "command": "touch never", "depends_on": ["bad"]},
        ]
        batch = sup.start_batch(tasks, target=target, cwd=tmp_path)
        status = batch.wait()
        assert status.outcome == "failed"
        assert counts(status) == {"succeeded": 2, "failed": 1, "skipped": 1}
        assert batch.task("use").output() == b"yes\n"
        assert not (tmp_path / "never").exists()

    def test_a_bad_plan_starts_nothing(self, sup, target, tmp_path):
        tasks = [["touch", str(tmp_path / "ran")], {"argv": ["true"], "depends_on": ["nobody"]}]
        with pytest.raises(runward.InvalidArgumentError, match="nobody"):
            sup.start_batch(tasks, target=target)
        assert not (tmp_path / "ran").exists()

    def test_retries_run_a_failed_task_again(self, sup, target, tmp_path):
        task = {"command": "echo >>tries; test $(wc -l <tries) = 3"}
        batch = sup.start_batch([task], target=target, cwd=tmp_path, retries=5)
        assert counts(batch.wait()) == {"succeeded": 1}
        assert batch.task(0).status().attempt == 3

    def test_the_failure_limit_skips_the_rest(self, sup, target):
        batch = sup.start_batch([["false"]] * 10, target=target, concurrency=1, max_failures=2)
        assert counts(batch.wait()) == {"failed": 2, "skipped": 8}

    def test_retry_runs_only_what_did_not_succeed(self, sup, target, tmp_path):
        tasks = [{"command": "echo >>once"}, ["test", "-e", "mended"]]
        batch = sup.start_batch(tasks, target=target, cwd=tmp_path)
        assert counts(batch.wait()) == {"succeeded": 1, "failed": 1}
        (tmp_path / "mended").touch()
        batch.retry()
        assert counts(batch.wait()) == {"succeeded": 2}
        assert (tmp_path / "once").read_text() == "\n"

    def test_a_stop_ends_every_tree_and_starts_no_more(self, sup, target):
        batch = sup.start_batch([{"command": TREE}] * 5, target=target, concurrency=1)
        pids = pids_of_tree(batch.task(0))
        with pytest.raises(runward.ConflictError):
            batch.retry()
        stop = batch.stop(grace_s=30, kill_after_s=0.2)
        assert (stop.acknowledged, stop.was_running) == (True, True)
        assert not any(map(processes.is_alive, pids))
        assert stop.status.outcome == "stopped"
        assert counts(stop.status) == {"stopped": 5}
        assert not batch.stop().was_running

    def test_a_key_makes_one_batch(self, sup, target):
        first, second = (
            sup.start_batch([["true"]], target=target, idempotency_key="once") for _ in range(2)
        )
        assert first.id == second.id
        with pytest.raises(runward.ConflictError):
            sup.start_batch([["false"]], target=target, idempotency_key="once")
        assert first.wait().success

    def test_a_batch_outlives_its_client_and_is_found_by_id_alone(self, sup, target, tmp_path):
        code = (
            "wait = 'for i in $(seq 900); do test -e go && echo went && exit; sleep .05; done'\n"
            "batch = sup.start_batch([{'command': wait}], target=sys.argv[1], cwd=sys.argv[2])\n"
            "print(batch.id)\n"
            "os.kill(os.getpid(), signal.SIGKILL)"
        )
        with python(code, target, str(tmp_path)) as client:
            batch_id = client.stdout.readline().strip()
        batch = sup.get_batch(batch_id)
        assert batch.wait(0.05).state == "running"
        (tmp_path / "go").touch()
        assert counts(batch.wait()) == {"succeeded": 1}
        assert sup.get(f"{batch_id}/0").output() == b"went\n"
        assert batch_id in [each.batch_id for each in sup.list_batches(target=target)]

    def test_a_batch_is_not_found_in_the_wrong_workspace(self, sup, target):
        batch = sup.start_batch([["true"]], target=target, workspace="mine")
        assert sup.get_batch(batch.id).wait().workspace == "mine"
        with pytest.raises(runward.NotFoundError):
            sup.get_batch(batch.id, workspace="other")
        with pytest.raises(runward.NotFoundError):
            sup.get_batch("b-0123456789ab", target=target)


class RunBehaviour:
    def test_a_run_reports_its_ending_and_output(self, sup, target):
        done = sup.run("echo out; echo err >&2; exit 7", shell=True, target=target)
        assert (done.outcome, done.exit_code, done.target) == ("exited", 7, target)
        assert (done.stdout, done.stderr) == (b"out\n", b"err\n")

    def test_a_run_ends_with_the_owner_that_it_names(self, sup, target):
        with python("time.sleep(50)") as owner:
            run = sup.start(["sleep", "40"], owner_pid=owner.pid, target=target)
            owner.kill()
        status = run.wait(30)
        assert (status.outcome, status.owner_pid) == ("stopped", owner.pid)

    def test_a_missing_program_is_a_result(self, sup, target):
        status = sup.start(["/no/such/program"], target=target).status()
        assert status.outcome == "exec_failed"
        assert "/no/such/program" in status.error

    def test_a_watched_run_waits_for_a_change_and_names_it(self, sup, target, tmp_path):
        (source := tmp_path / "main.sh").write_text("exit 3")
        fields = {"cwd": tmp_path, "watch": ["*.sh"], "ready_output": "up", "timeout_s": 50}
        run = sup.start(["sh", "main.sh"], target=target, **fields)
        assert run.wait(30, until_ready=True).awaits_change
        source.write_text("echo up; exec sleep 50")
        run.wait(30, until_output="up")
        assert run.stop().status.changed == "main.sh"

    def test_arguments_and_variables_are_exact(self, sup, target):
        done = sup.run(["printf", "%s\\0", *AWKWARD, b"\xff"], target=target)
        assert done.stdout.split(b"\0") == [*map(os.fsencode, AWKWARD), b"\xff", b""]
        assert done.argv[-1] == "\udcff"
        done = sup.run(["/usr/bin/env"], env={"A": b"$B \xff"}, clear_env=True, target=target)
        assert done.stdout == b"A=$B \xff\n"

    def test_large_binary_data_goes_both_ways(self, sup, target):
        data = bytes(range(256)) * 20_000
        assert sup.run(["cat"], input=data, target=target).stdout == data

    def test_a_cut_in_the_output_is_never_silent(self, sup, target):
        run = sup.start(["seq", "100000"], max_output_bytes=8192, target=target)
        assert run.wait().stdout_dropped_bytes > 0
        with pytest.raises(runward.LimitExceededError):
            run.output()
        assert run.output(partial=True).endswith(b"100000\n")

    def test_a_stop_leaves_nothing_alive(self, sup, target):
        run = sup.start(TREE, shell=True, target=target)
        pids = pids_of_tree(run)
        assert set(pids) <= {process.pid for process in run.processes()}
        stop = run.stop(grace_s=30, kill_after_s=0.2)
        assert (stop.acknowledged, stop.was_running) == (True, True)
        assert (stop.status.outcome, stop.status.tree_clean) == ("stopped", True)
        assert not any(map(processes.is_alive, pids))
        assert not run.stop().was_running

    def test_leftovers_are_kept_until_a_stop_of_what_left_them(self, sup, target):
        line = "setsid sleep 60 & echo $!"
        run = sup.start(line, shell=True, target=target)
        batch = sup.start_batch([{"command": line}], target=target)
        for work, program in ((run, run), (batch, batch.task(0))):
            assert work.wait().success
            daemon = int(program.output())
            assert processes.is_alive(daemon)
            assert work.stop(30).acknowledged and not processes.is_alive(daemon)

    def test_a_restart_of_a_finished_run_ends_what_it_kept(self, sup, target):
        first = sup.start("setsid sleep 60 & echo $!", shell=True, target=target)
        assert first.wait().success
        with sup.get(first.restart().id) as second:
            assert second.id != first.id and not processes.is_alive(int(first.output()))

    def test_a_restart_whose_name_is_taken_ends_nothing(self, sup, target):
        with sup.start("setsid sleep 60 & echo $!", shell=True, name="db", target=target) as first:
            assert first.wait().success
            with sup.start(["sleep", "60"], name="db", target=target) as other:
                with pytest.raises(runward.ConflictError, match=other.id):
                    first.restart()
                assert processes.is_alive(int(first.output()))

    def test_the_deadline_fires(self, sup, target):
        assert sup.run(["sleep", "60"], timeout_s=0.1, target=target).outcome == "timeout"

    def test_input_waits_and_cursors(self, sup, target):
        run = sup.start(["cat"], stdin="pipe", timeout_s=60, target=target)
        first = run.send("one\n", until_output="one", wait_s=30)
        assert (first.stdout, first.woke_on) == ("one\n", "output")
        assert run.poll(first.cursor, wait_s=0.05).woke_on == "timeout"
        run.send("two\n", eof=True, wait_s=30)
        assert run.read(first.cursor).stdout == "two\n"
        assert run.status().success

    def test_a_terminal_has_a_screen_and_keys(self, sup, target):
        run = sup.start("stty size; sleep 60", shell=True, stdin="pty", rows=9, target=target)
        assert run.poll(until_output=r"9 \d+", wait_s=30, view="screen").stdout.startswith("9 ")
        assert run.send(keys=["ctrl-c"], wait_s=30).status.signal == "SIGINT"

    def test_an_id_or_a_name_alone_finds_the_run(self, sup, target):
        run = sup.start(["sleep", "60"], name="web", target=target)
        assert sup.start(["sleep", "60"], name="web", target=target) == run
        with pytest.raises(runward.ConflictError):
            sup.start(["sleep", "61"], name="web", target=target)
        with runward.Supervisor() as other:
            assert other.get(run.id) == other.get("web") == run
            assert [each.run_id for each in other.list("running", target=target)] == [run.id]
            assert other.get("web").stop(30).acknowledged
            with pytest.raises(runward.NotFoundError):
                other.get("r-0123456789ab")

    def test_a_key_makes_one_run(self, sup, target):
        first, second = (sup.start(["true"], idempotency_key="k", target=target) for _ in range(2))
        assert first == second
        assert first.wait().success

    def test_the_running_limit_queues(self, sup, target):
        sup.set_max_running(1, target=target)
        assert sup.max_running(target=target) == 1
        slow, queued = (sup.start(argv, target=target) for argv in (["sleep", "60"], ["true"]))
        assert queued.status().state == "queued"
        slow.stop(30)
        assert queued.wait().success

    def test_waiting_for_any_leaves_the_others_running(self, sup, target):
        runs = [sup.start(argv, target=target) for argv in (["sleep", "60"], ["true"])]
        assert [each.state for each in sup.wait(runs, "any")] == ["running", "finished"]
        assert runs[0].stop(30).was_running

    def test_async_calls_run_side_by_side(self, target):
        async def echo_all():
            async with runward.aio.Supervisor() as sup:
                runs = [sup.run(["echo", str(n)], target=target) for n in range(10)]
                return [int(done.stdout) for done in await asyncio.gather(*runs)]

        assert asyncio.run(echo_all()) == list(range(10))
