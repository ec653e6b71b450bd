"""A warm task is stopped, limited and accounted for like any other, whoever is killed."""

import contextlib
import os
import signal
import sys

import pytest

import support
from support import eventually, processes

#: Prints its pid, and those of a child in a session of its own and of an orphan that ignores TERM.
TREE = """
import os, signal, time
reader, writer = os.pipe()
def stay(): os.write(writer, b"%9d" % os.getpid()); time.sleep(40); os._exit(0)
if not os.fork(): os.setsid(); stay()
if not os.fork():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os._exit(0) if os.fork() else stay()
os.wait()
print(os.getpid(), int(os.read(reader, 9)), int(os.read(reader, 9)), "up", flush=True)
"""
STAY = TREE + "time.sleep(40)"
UNTIL_RELEASED = """
import os, time
print("up", flush=True)
for _ in range(4000):
    if os.path.exists("release"): break
    time.sleep(0.01)
"""


def python(code, **fields):
    return {"argv": [sys.executable, "-c", code], **fields}


def start(sup, *tasks, **options):
    return sup.start_batch(
        tasks, **{"warm": True, "concurrency": 1, "kill_after_s": 0.2, **options}
    )


def pids_of(task):
    task.wait(30, until_output="up")
    return [int(word) for word in task.output().split()[:-1]]


def is_template(pid):
    """A task has its template's command line too, but it was forked and has not executed since."""
    forked_without_exec = 0x40
    fields = processes.stat(pid)
    is_named = "runward-template" in processes.command_line(pid)
    return is_named and fields is not None and not int(fields[6]) & forked_without_exec


def templates():
    return list(filter(is_template, processes.descendants()))


def assert_gone(pids):
    assert pids and not any(map(processes.is_alive, pids))


def test_a_stop_ends_the_tree_and_spares_the_template(sup):
    batch = start(sup, python(STAY), python(STAY))
    pids, before = pids_of(batch.task(0)), templates()
    assert {each.pid for each in batch.task(0).processes()} == set(pids)

    status = batch.task(0).stop().status
    assert (status.outcome, status.tree_clean, status.warm) == ("stopped", True, True)
    assert_gone(pids)

    pids = pids_of(batch.task(1))
    assert templates() == before and len(before) == 1
    batch.stop()
    assert_gone(pids)
    eventually(lambda: not templates())


@pytest.mark.parametrize("first", [[], [python("pass")]], ids=["alone", "beside a template"])
@pytest.mark.parametrize("flags", [[], ["-x"]], ids=["warm", "cold"])
def test_leftovers_are_ended_and_counted(sup, first, flags):
    task = {"argv": [sys.executable, *flags, "main.py"], "files": {"main.py": TREE}}
    batch = start(sup, *first, task, linger_s=0)
    status = batch.task(len(first)).wait(30)
    assert (status.success, status.tree_clean, status.leftovers_killed) == (True, True, 2)
    assert status.warm == (not flags)
    assert_gone(pids_of(batch.task(len(first))))


def test_kept_leftovers_do_not_keep_the_template(sup):
    batch = start(sup, python(TREE, leftovers="keep", linger_s=0), python("pass"))
    assert batch.wait(30).succeeded == 2
    eventually(lambda: not templates())
    kept = sup.get(batch.task(0).status().leftovers_run_id)
    assert len(kept.processes()) == 2
    assert kept.stop().status.tree_clean
    assert_gone(pids_of(batch.task(0)))


def test_limits_count_what_the_task_has_added(sup, tmp_path):
    source = "import time; held = b'x' * (120 << 20)\nwhile time.process_time() < 1.2: pass"
    (tmp_path / "large.py").write_text(source)
    hold = "import time; own = b'x' * ({} << 20); time.sleep({})"
    forks = "import os, time\nfor _ in range({}): os.fork()\ntime.sleep({})"
    tasks = [
        python(hold.format(20, 0.2), timeout_s=30),
        python("pass", timeout_s=1, max_processes=1),
        python(forks.format(2, 0.3)),
        python(hold.format(80, 20)),
        python(hold.format(80, 0)),
        python("import os; os.fork(); os.fork()\n" + hold.format(20, 20)),
        python("for _ in range(10**9): pass"),
        python(forks.format(3, 20), max_processes=4),
        python(STAY, timeout_s=0.3),
    ]
    batch = start(sup, *tasks, preload=["large"], cwd=tmp_path, max_memory_mb=50, max_cpu_s=1)
    batch.wait(55)
    assert all(task.warm and task.tree_clean for task in batch.results())
    endings = [(task.error or task.outcome).partition(":")[0] for task in batch.results()]
    assert endings == ["exited"] * 3 + ["max_memory_mb"] * 3 + [
        "max_cpu_s",
        "max_processes",
        "timeout",
    ]


def test_a_killed_template_costs_no_task(sup, tmp_path):
    batch = start(sup, python(UNTIL_RELEASED), python("pass"), cwd=tmp_path)
    batch.task(0).wait(30, until_output="up")
    os.kill(*templates(), signal.SIGKILL)
    eventually(lambda: not templates())
    (tmp_path / "release").touch()
    assert batch.wait(30).succeeded == 2
    assert all(task.warm and task.tree_clean for task in batch.results())


def test_a_frozen_template_is_replaced_and_its_task_runs_once(sup, tmp_path):
    once = python("open('once', 'x')")
    batch = start(sup, python(UNTIL_RELEASED), once, python("pass"), cwd=tmp_path)
    batch.task(0).wait(30, until_output="up")
    os.kill(*templates(), signal.SIGSTOP)
    (tmp_path / "release").touch()
    assert batch.wait(30).succeeded == 3
    assert [task.warm for task in batch.results()] == [True, False, True]


def test_each_task_runs_once_while_templates_are_killed_at_any_moment(sup, tmp_path):
    code = "import sys; open(sys.argv[1], 'x')"
    tasks = [[sys.executable, "-c", code, f"task{n}"] for n in range(300)]
    batch = start(sup, *tasks, cwd=tmp_path, concurrency=2, preload=["json"])
    killed = 0
    for task in batch.as_completed():
        for pid in templates() if task.index % 20 == 0 else ():
            with contextlib.suppress(ProcessLookupError):
                pidfd = processes.open_pidfd(pid)
                with open(pidfd):
                    processes.signal_pidfd(pidfd, signal.SIGKILL if is_template(pid) else 0)
                killed += 1
    assert batch.wait().succeeded == 300 and killed
    assert len(list(tmp_path.glob("task*"))) == 300


def test_a_killed_runner_loses_one_task_and_leaves_nothing(sup):
    batch = start(sup, python(STAY), python("pass"))
    pids = pids_of(batch.task(0)) + templates()
    os.kill(batch.task(0).status().runner_pid, signal.SIGKILL)
    batch.wait(30)
    lost, after = batch.results()
    assert (lost.outcome, lost.tree_clean) == ("lost", True)
    assert after.success and after.warm
    assert_gone(pids)


def test_a_task_outlives_its_keeper_and_is_recorded(sup, tmp_path):
    batch = start(sup, python(UNTIL_RELEASED), python("pass"), cwd=tmp_path)
    batch.task(0).wait(30, until_output="up")
    os.kill(batch.status().keeper_pid, signal.SIGKILL)
    (tmp_path / "release").touch()
    status = batch.task(0).wait(30)
    assert status.success and status.tree_clean and status.warm
    eventually(lambda: not templates())


def test_the_task_and_the_template_die_with_runner_and_keeper(sup, tmp_path):
    batch = start(sup, python(UNTIL_RELEASED), cwd=tmp_path)
    status = batch.task(0).wait(30, until_output="up")
    pids, keeper = [status.pid, *templates()], batch.status().keeper_pid
    os.kill(keeper, signal.SIGSTOP)
    os.kill(status.runner_pid, signal.SIGKILL)
    os.kill(keeper, signal.SIGKILL)
    eventually(lambda: not any(map(processes.is_alive, pids)))
    assert batch.task(0).wait(30).outcome == "lost"


@pytest.mark.parametrize(("lifetime", "outcome"), [("detached", "completed"), ("owner", "stopped")])
def test_a_killed_caller(sup, tmp_path, lifetime, outcome):
    code = f"""
tasks = [[sys.executable, "-c", {UNTIL_RELEASED!r}]] * 2
print(sup.start_batch(tasks, warm=True, concurrency=1, lifetime={lifetime!r}).id)
time.sleep(40)
"""
    with support.python(code, cwd=tmp_path) as caller:
        batch = sup.get_batch(caller.stdout.readline().strip())
        batch.task(0).wait(30, until_output="up")
        caller.kill()
    if lifetime == "detached":
        (tmp_path / "release").touch()
    assert batch.wait(30).outcome == outcome
    assert all(task.tree_clean for task in batch.results())


@pytest.mark.parametrize("ending", ["stop", "runner", "template"])
def test_an_ending_during_the_imports(sup, tmp_path, ending):
    (tmp_path / "slow.py").write_text(
        "import os, time\nif not os.fork(): os.setsid(); time.sleep(40); os._exit(0)\n"
        "open('.pid', 'w').write(str(os.getpid())); os.rename('.pid', 'pid'); time.sleep(40)"
    )
    batch = start(sup, open=True, preload=["slow"], cwd=tmp_path)
    (task,) = batch.add([python("pass")], close=True)
    eventually((tmp_path / "pid").exists)
    template = int((tmp_path / "pid").read_text())
    pids = [template, *processes.descendants(template)]

    if ending == "stop":
        task.stop()
    else:
        os.kill(template if ending == "template" else processes.parent_of(template), signal.SIGKILL)
    status = task.wait(30)
    expected = {"stop": "stopped", "runner": "lost", "template": "exited"}[ending]
    assert (status.outcome, status.tree_clean) == (expected, True)
    assert_gone(pids)
