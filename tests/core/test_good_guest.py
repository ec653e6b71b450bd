"""The host is left as it was, and its oddities do not reach the program."""

import asyncio
import inspect
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import runward
from support import eventually, processes, python


def printed(code):
    with python(code) as host:
        output = host.stdout.read()
    assert host.returncode == 0
    return output


def test_the_program_inherits_no_blocked_or_ignored_signal(mode):
    output = printed("""
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGCHLD])
signal.signal(signal.SIGQUIT, signal.SIG_IGN)
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
print(sup.run(["grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"]).stdout.decode())
""")
    assert output.split() == ["SigBlk:", "0" * 16, "SigIgn:", "0" * 16]


def test_the_host_gains_no_handler_thread_child_or_descriptor(mode):
    output = printed("""
import subprocess
def state():
    lines = open("/proc/self/status").read().splitlines()
    return [line for line in lines if line.startswith(("SigCgt", "SigIgn", "SigBlk", "Threads"))]
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
own = subprocess.Popen(["sh", "-c", "exit 9"])
sup.run(["true"]); sup.close()
before = state(), os.listdir("/proc/self/fd")
sup.start(["sleep", "30"]).stop()
sup.start_batch([["true"]]).wait()
sup.close()
print(before == (state(), os.listdir("/proc/self/fd")), own.wait())
try: os.wait()
except ChildProcessError: print("childless")
""")
    assert output == "True 9\nchildless\n"


def test_a_keeper_holds_none_of_the_hosts_descriptors(sup):
    reader, writer = os.pipe()
    os.set_inheritable(writer, True)
    run = sup.start(["sleep", "30"])
    os.close(writer)
    assert os.read(reader, 1) == b""
    os.close(reader)
    run.stop()


def test_a_host_with_no_standard_streams_works(tmp_path):
    printed(f"""
for descriptor in (0, 1, 2): os.close(descriptor)
os._exit(sup.run("cat; echo x >&2", shell=True, cwd={str(tmp_path)!r}).stderr != b"x\\n")
""")


def test_umask_limits_and_niceness_are_the_callers_at_each_call():
    output = printed("""
import resource
def show(): print(*sup.run("umask; ulimit -n; ulimit -f; nice", shell=True).stdout.decode().split())
base = os.nice(0)
os.umask(0o022); resource.setrlimit(resource.RLIMIT_NOFILE, (300, 1000)); show()
os.umask(0o007); show()
resource.setrlimit(resource.RLIMIT_FSIZE, (1024, resource.RLIM_INFINITY)); os.nice(1); show()
print(len(sup.run(["head", "-c", "5000", "/dev/zero"]).stdout))
""")
    nice = os.nice(0)
    assert output.splitlines() == [
        f"0022 300 unlimited {nice}",
        f"0007 300 unlimited {nice}",
        f"0007 300 1 {min(nice + 1, 19)}",
        "5000",
    ]


def test_a_forked_host_and_its_parent_both_go_on(mode):
    output = printed("""
sup.run(["true"])
child = os.fork()
words = [sup.run(["echo", str(os.getpid())]).stdout for _ in range(30)]
good = set(words) == {b"%d\\n" % os.getpid()}
if child == 0:
    sup.close(); os._exit(not good)
print(good, os.wait()[1], sup.run(["true"]).success, len(sup.list(limit=100)))
""")
    assert output == "True 0 True 62\n"


def test_the_last_line_is_never_lost_under_load_from_many_threads(each_sup):
    def fail(number):
        done = each_sup.run(f"echo boom {number} >&2; exit 1", shell=True)
        return done.stderr, done.exit_code

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(fail, range(300))) == [(b"boom %d\n" % n, 1) for n in range(300)]


def test_an_idle_runner_and_its_keeper_make_no_wake_ups(sup):
    run = sup.start(["sleep", "30"], timeout_s=25)
    runner = run.status().runner_pid

    def switches():
        texts = (
            Path(f"/proc/{pid}/status").read_text() for pid in (runner, processes.parent_of(runner))
        )
        return [text[text.index("voluntary_ctxt") :] for text in texts]

    eventually(
        lambda: {processes.stat(runner)[0], processes.stat(processes.parent_of(runner))[0]} == {"S"}
    )
    before = switches()
    assert run.wait(0.5, until_output="never").woke_on == "timeout"
    assert switches() == before
    run.stop()


def test_descriptors_and_processes_return_to_the_baseline(sup):
    def descriptors(pid):
        return len(os.listdir(f"/proc/{pid}/fd"))

    baseline = descriptors("self")
    for _ in range(1000):
        assert sup.start(["true"], stdin="pty").wait().success
    for run in [sup.start(["sleep", "50"]) for _ in range(200)]:
        assert run.stop(20).acknowledged
    eventually(lambda: len(processes.descendants()) <= 5)
    assert all(descriptors(pid) <= 18 for pid in processes.descendants())
    sup.close()
    assert descriptors("self") == baseline


def test_async_waits_take_no_threads_and_cancelling_one_leaves_the_run():
    async def main():
        async with runward.aio.Supervisor() as sup:
            runs = await asyncio.gather(*(sup.start(["cat"], stdin="pipe") for _ in range(40)))
            waits = [asyncio.create_task(run.wait()) for run in runs]
            assert not (await asyncio.wait(waits, timeout=0.1))[0]
            assert threading.active_count() == threads
            waits.pop().cancel()
            await asyncio.gather(*(run.send(eof=True, wait_s=0) for run in runs[:-1]))
            assert all(status.success for status in await asyncio.gather(*waits))
            assert (await runs[-1].stop()).was_running

    threads = threading.active_count()
    asyncio.run(main())


def test_cancelling_an_async_foreground_run_stops_it():
    async def main():
        async with runward.aio.Supervisor() as sup:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(sup.run(["sleep", "30"]), 0.5)
            assert [status.outcome for status in await sup.list()] == ["stopped"]
            batch = await sup.start_batch([["true"], ["false"]], concurrency=1)
            assert [task.success async for task in batch.as_completed()] == [True, False]

    asyncio.run(main())


@pytest.mark.parametrize("name", ["Supervisor", "Run", "Batch"])
def test_aio_mirrors_the_blocking_api(name):
    def methods(module):
        members = inspect.getmembers(getattr(module, name), inspect.isfunction)
        return {n: inspect.signature(f).parameters for n, f in members if not n.startswith("_")}

    assert methods(runward.aio) == methods(runward)


def test_importing_loads_nothing_heavy():
    heavy = "{'asyncio', 'mcp', 'pydantic', 'rich', 'ray', 'click'}"
    assert (
        printed(f"sup.run([{sys.executable!r}, '-V']); print(set(sys.modules) & {heavy})")
        == "set()\n"
    )


def test_the_host_exits_cleanly_while_its_daemon_threads_are_in_a_call():
    script = Path(__file__).parents[1] / "support" / "exit_beside_threads.py"
    assert subprocess.run([sys.executable, script], timeout=30).returncode == 0
