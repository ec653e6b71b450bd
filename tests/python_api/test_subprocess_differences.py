"""The same code, run with the standard `subprocess` and with ours, gives the same result."""

import hashlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

import pytest

import runward.subprocess
from support import eventually

BOTH = "echo out; echo err >&2; echo more"
CAPTURE = {"capture_output": True}
SHELL = {"shell": True, **CAPTURE}


@pytest.fixture(autouse=True)
def place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PWD", str(tmp_path))
    Path("~").mkdir()
    Path("data").write_text("from a file\n")
    Path("no-interpreter").write_text("echo hi\n")
    Path("no-interpreter").chmod(0o755)
    yield
    runward.subprocess.close()


def observed(use, module, capfd):
    before = set(os.listdir("/proc/self/fd"))
    try:
        result = use(module)
        if isinstance(result, subprocess.CompletedProcess):
            result = (result.args, result.returncode, result.stdout, result.stderr)
    except subprocess.SubprocessError as error:
        result = type(error), {k: v for k, v in vars(error).items() if k != "run_id"}
    except OSError as error:
        result = type(error), error.errno, error.filename
    except (ValueError, TypeError) as error:
        result = type(error)

    runward.subprocess.close()
    # The thread that watches a terminated tree closes its descriptors just after a wait returns.
    eventually(lambda: set(os.listdir("/proc/self/fd")) <= before)
    return result, capfd.readouterr()


def assert_alike(use, capfd):
    assert observed(use, runward.subprocess, capfd) == observed(use, subprocess, capfd)


CALLS = [
    (["echo", "a b", "$HOME", "", "é", b"\xff", Path("p")], CAPTURE),
    ("pwd", CAPTURE),
    (Path("/bin/pwd"), {"cwd": Path("/"), **CAPTURE}),
    (["pwd"], {"cwd": "~", **CAPTURE}),
    (BOTH, {"shell": True}),
    (BOTH, SHELL),
    (BOTH, {"shell": True, "stdout": PIPE}),
    (BOTH, {"shell": True, "stderr": PIPE}),
    (BOTH, {"shell": True, "stdout": PIPE, "stderr": STDOUT}),
    (BOTH, {"shell": True, "stdout": DEVNULL, "stderr": STDOUT}),
    (BOTH, {"shell": True, "stdout": 2}),
    (["echo $0 $1", "zero", "one"], SHELL),
    ("echo $0 ${BASH_VERSION:+bash}", SHELL),
    ("echo $0 ${BASH_VERSION:+bash}", {"executable": "/bin/bash", **SHELL}),
    (["alias", "-c", "echo $0"], {"executable": "sh", **CAPTURE}),
    (r"printf 'a\r\nb\rc\303\251'", {"text": True, **SHELL}),
    (r"printf '\351'", {"encoding": "latin-1", **SHELL}),
    (r"printf '\351'", {"text": True, **SHELL}),
    (r"printf '\351'", {"errors": "replace", **SHELL}),
    (["cat"], {"input": bytes(range(256)) * 4096, **CAPTURE}),
    (["cat"], {"input": "é\n", "universal_newlines": True, **CAPTURE}),
    (["cat"], {"input": b"", **CAPTURE}),
    (["true"], {"input": b"unread" * 100_000}),
    (["cat"], {"stdin": DEVNULL, **CAPTURE}),
    (["/usr/bin/env"], {"env": {"B": "1", "A": "x=y", b"C": b"\xff"}, **CAPTURE}),
    (["env"], {"env": {}, **CAPTURE}),
    (["env"], CAPTURE),
    ("ls /proc/$$/fd", SHELL),
    ("grep -E 'SigBlk|Umask' /proc/self/status", SHELL),
    ("exit 255", SHELL),
    ("kill -KILL $$", SHELL),
    ("kill -35 $$", SHELL),
    (f"{BOTH}; exit 3", {"check": True, "text": True, **SHELL}),
    ("(sleep 0.2; echo late) & echo early", SHELL),
    (r"printf 'so far\303'; exec sleep 30", {"timeout": 1, "text": True, **SHELL}),
    (["sleep", "30"], {"timeout": 0.1, **CAPTURE}),
    (["echo", "in time"], {"timeout": 30, **CAPTURE}),
    (["echo"], {"start_new_session": True, "close_fds": False, "bufsize": 0, **CAPTURE}),
    (["echo"], {"preexec_fn": os.setsid, **CAPTURE}),
    (["no-such-program"], CAPTURE),
    ("echo hi", {}),
    ("no-such-program", SHELL),
    (["./data"], {}),
    (["./no-interpreter"], {}),
    (["true"], {"cwd": "missing"}),
    (["true"], {"cwd": "data"}),
    (["true"], {"executable": "missing"}),
    (["true", "x" * 200_000], {}),
    (["echo", "a\0b"], {}),
    (["echo", 1], {}),
    (["true"], {"env": {"A=B": "1"}}),
    (["true"], {"env": {"A": 1}}),
    (Path("true"), {"shell": True}),
    (["true"], {"input": b"", "stdin": PIPE}),
    (["true"], {"stdout": PIPE, **CAPTURE}),
    (["true"], {"timout": 1}),
]


@pytest.mark.parametrize(("args", "options"), CALLS, ids=lambda value: ascii(value)[:40])
def test_a_call(args, options, capfd):
    assert_alike(lambda module: module.run(args, **options), capfd)


def files_as_streams(module):
    with open("data", "rb", buffering=0) as source, open("log", "w") as log:
        source.seek(5)
        print("before", file=log, flush=True)
        module.run(
            f"cat; {BOTH}; test -f /dev/stdout",
            shell=True,
            stdin=source,
            stdout=log,
            stderr=log,
            check=True,
        )
        print("after", file=log)
        return os.get_blocking(log.fileno()), source.tell(), log.flush(), Path("log").read_text()


def a_terminal_stays_one(module):
    ours, theirs = os.openpty()
    with open(ours), open(theirs):
        return module.call("test -t 0 && test -t 1", shell=True, stdin=theirs, stdout=theirs)


def a_pipeline_whose_reader_leaves(module):
    source = module.Popen(["timeout", "20", "yes"], stdout=PIPE)
    reader = module.Popen(["head", "-n2"], stdin=source.stdout, stdout=PIPE)
    source.stdout.close()
    return reader.communicate(), source.wait()


def a_dialogue(module):
    with module.Popen(["cat"], stdin=PIPE, stdout=PIPE, text=True, bufsize=1) as cat:
        cat.stdin.write("one\n")
        return cat.stdout.readline(), cat.poll(), cat.communicate("two\n"), cat.poll()


def output_that_is_closed_before_the_exit(module):
    with module.Popen("echo hi; exec >&-; read go", shell=True, stdin=PIPE, stdout=PIPE) as shell:
        return shell.stdout.read(), shell.poll()


def output_that_is_read_after_the_exit(module):
    with module.Popen(["seq", "10000"], stdout=PIPE) as counter:
        return counter.wait(), counter.stdout.read()


def more_than_the_record_keeps(module):
    done = module.run("seq 1000; head -c 70M /dev/zero; seq 1000", **SHELL)
    return hashlib.sha256(done.stdout).digest()


def a_wait_that_runs_out_leaves_the_program(module):
    with module.Popen(["cat"], stdin=PIPE, stdout=PIPE) as cat:
        with pytest.raises(module.TimeoutExpired):
            cat.wait(0.01)
        return cat.communicate(b"alive")


def signals(module):
    script = (
        "trap 'echo usr1' USR1; trap 'echo term' TERM; echo $$; for _ in 1 2 3 4; do read go; done"
    )
    with module.Popen(script, shell=True, stdin=PIPE, stdout=PIPE) as shell:
        heard = [int(shell.stdout.readline()) == shell.pid]
        for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGTERM):
            shell.send_signal(number)
            heard.append(shell.stdout.readline())
        shell.kill()
        heard.append(shell.wait())
        shell.terminate()
        shell.send_signal(signal.SIGHUP)
        return heard


def terminating(module):
    with module.Popen(["sleep", "30"]) as sleeper:
        sleeper.terminate()
    return sleeper.returncode


def a_passed_descriptor(module):
    with open("data") as file:
        return module.check_output(
            ["bash", "-c", f"cat <&{file.fileno()}"], pass_fds=[file.fileno()]
        )


def the_shorthands(module):
    return (
        module.call(["false"]),
        module.check_call(["echo", "inherited"]),
        module.check_output(["cat"], input=None, text=True),
        module.getstatusoutput(f"{BOTH}; exit 4"),
        module.getoutput("echo; echo"),
    )


def a_failed_check_call(module):
    module.check_call(args=["false"])


def a_call_that_times_out(module):
    module.check_output(["sleep", "30"], timeout=0.1)


def many_threads(module):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda n: module.check_output(["cat"], input=b"%d" % n), range(40)))


def the_callers_own_input(module):
    code = f"import {module.__name__} as m; m.run(['head', '-c3']); m.run(['cat'])"
    return subprocess.check_output([sys.executable, "-c", code], input=b"abcdef")


@pytest.mark.parametrize(
    "use",
    [
        files_as_streams,
        a_terminal_stays_one,
        a_pipeline_whose_reader_leaves,
        a_dialogue,
        output_that_is_closed_before_the_exit,
        output_that_is_read_after_the_exit,
        more_than_the_record_keeps,
        a_wait_that_runs_out_leaves_the_program,
        signals,
        terminating,
        a_passed_descriptor,
        the_shorthands,
        a_failed_check_call,
        a_call_that_times_out,
        many_threads,
        the_callers_own_input,
    ],
    ids=lambda use: use.__name__,
)
def test_a_use(use, capfd):
    assert_alike(use, capfd)


def test_every_standard_name_is_there():
    assert set(subprocess.__all__) <= set(runward.subprocess.__all__)
