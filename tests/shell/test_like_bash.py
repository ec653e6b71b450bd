"""Each scenario is played under bash and under `runward-shell`, and must go the same way."""

import contextlib
import fcntl
import os
import pty
import resource
import signal
import socket
import subprocess
import sys
import termios
from subprocess import DEVNULL, PIPE, STDOUT

import pytest

from support import eventually, processes
from support.shell import SHELL, as_claude_code

# With one command in the line, bash executes it and changes no signal of its own.
SHOW_SIGNALS = "grep -E '^Sig(Blk|Ign)' /proc/self/status"


@pytest.fixture
def alike(sup):
    """Plays `scenario(shell)` under both, and returns what it found."""

    def play(scenario, is_supervised=True):
        expected = scenario("bash")
        assert scenario(SHELL) == expected
        assert bool(sup.list()) == is_supervised
        return expected

    return play


def outcome(*argv, **options):
    done = subprocess.run(argv, **{"stdout": PIPE, "stderr": PIPE, **options})
    return done.returncode, done.stdout, done.stderr


def start(shell, line, **options):
    return subprocess.Popen(
        [shell, "-c", line], **{"stdin": DEVNULL, "stdout": PIPE, "bufsize": 0, **options}
    )


@pytest.mark.parametrize(
    "line",
    [
        "",
        "exit 255",
        "echo out; echo err >&2; exit 3",
        "no-such-program",
        "if then",
        "/",
        "echo $0 $# $- $SHLVL $PWD; umask; ulimit -a; nice",
        "env -u _ | sort",
        "ls /proc/self/fd",
        SHOW_SIGNALS,
        "cat; printf '\\0\\377'",
        "head -c 5000000 /dev/zero; head -c 300000 /dev/zero >&2",
        "echo a >/dev/stdout; echo b >/dev/stderr",
        "echo late > >(sleep .1; cat)",
        "yes | head -1; echo ${PIPESTATUS[@]}",
        "pgrep -fc '^[^p]*shell.*a-rare-patter[n]' # a-rare-pattern",
        b"echo \xff",
        "kill -TERM $$",
        "kill -KILL $$",
        "kill -INT $$",
        "kill -RTMIN+2 $$",
        "ulimit -c 0; kill -SEGV $$",
    ],
)
def test_status_and_output(alike, line):
    alike(lambda shell: outcome(shell, "-c", line, input=b"some\0input"))


@pytest.mark.parametrize(
    "words",
    [
        ["-c", 'echo "$0" "$@"', "name", "a b", ""],
        ["-ec", "false; echo reached"],
        ["--noprofile", "-c", "-l", "shopt login_shell"],
        ["-o", "pipefail", "-c", "--", "false | true"],
    ],
)
def test_options_and_arguments(alike, words):
    alike(lambda shell: outcome(shell, *words, stdin=DEVNULL))


@pytest.mark.parametrize("words", [["--version"], [], ["-c"], ["-e", "script", "argument"]])
def test_a_call_without_a_line_is_left_to_bash(alike, project, words):
    (project / "script").write_text("echo $0 $1")
    alike(lambda shell: outcome(shell, *words, input=b"echo read"), is_supervised=False)


def test_a_link_named_bash_is_bash_and_never_finds_itself(sup, project, tmp_path, monkeypatch):
    links, scripts = tmp_path / "links", tmp_path / "scripts"
    links.mkdir(), scripts.mkdir()
    (links / "bash").symlink_to(SHELL)
    (scripts / "bash").write_text(f'#!/bin/sh\nexec {links}/bash "$@"')
    (scripts / "bash").chmod(0o755)
    (project / "script").write_text("echo from $0")
    monkeypatch.setenv("PATH", f"{scripts}:{links}:{os.environ['PATH']}")

    assert outcome("bash", "script") == (0, b"from script\n", b"")
    assert outcome("bash", "-c", "bash -c 'echo inner'; exit 4") == (4, b"inner\n", b"")
    assert [run.exit_code for run in sup.list()] == [4]


INTERLEAVED = "for n in $(seq 2000); do echo out $n; echo err $n >&2; done"


def test_two_streams_keep_their_order_in_one_pipe(alike):
    alike(lambda shell: outcome(shell, "-c", INTERLEAVED, stderr=STDOUT))


def test_a_file_is_complete_and_in_order_at_the_exit(alike, tmp_path):
    def scenario(shell):
        with open(tmp_path / "log", "w+b", buffering=0) as log:
            log.write(b"before\n")
            outcome(shell, "-c", INTERLEAVED, stdout=log, stderr=log)
            log.write(b"after\n")
        return (tmp_path / "log").read_bytes()

    assert alike(scenario).count(b"\n") == 4002


@pytest.mark.parametrize("leftovers", ["", "sleep 1 >&- 2>&- &"])
@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_a_slow_reader_has_all_output_by_the_exit(alike, kind, leftovers):
    def scenario(shell):
        ours, theirs = os.pipe() if kind == "pipe" else (s.detach() for s in socket.socketpair())
        line, count = f"{leftovers} head -c 1000000 /dev/zero", 0
        with start(shell, line, stdout=theirs) as command, open(ours, "rb", 0) as reader:
            os.set_blocking(ours, False)
            while command.poll() is None:
                count += len(reader.read(20_000) or b"")
                with contextlib.suppress(subprocess.TimeoutExpired):
                    command.wait(0.002)
            count += len(reader.read() or b"")
        is_blocking = os.get_blocking(theirs)
        os.close(theirs)
        return count, is_blocking

    assert alike(scenario) == (1_000_000, True)


def test_output_comes_as_it_is_printed_and_ends_when_it_is_closed(alike):
    def scenario(shell):
        line = "printf ask; read a; echo $a; exec >&-; read b; exit $b"
        with start(shell, line, stdin=PIPE) as command:
            prompt = command.stdout.read(3)
            command.stdin.write(b"answer\n")
            rest = command.stdout.read()
            command.stdin.write(b"7\n")
        return prompt, rest, command.returncode

    assert alike(scenario) == (b"ask", b"answer\n", 7)


@pytest.mark.parametrize("line", ["yes", "echo a; read; sleep .3; echo b; touch reached"])
def test_a_reader_that_leaves_breaks_the_pipe(alike, project, line):
    def scenario(shell):
        with start(shell, line, stdin=PIPE) as command:
            command.stdout.read(2)
            command.stdout.close()
        return command.returncode, (project / "reached").exists()

    assert alike(scenario) == (-signal.SIGPIPE, False)


def test_a_pipe_that_is_closed_from_the_start_fails_the_first_write(alike):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        found = alike(lambda shell: outcome(shell, "-c", "echo a; exit 0", stdout=closed))
    assert found[0] == -signal.SIGPIPE


def test_a_device_gives_its_own_errors(alike):
    with open("/dev/full", "wb") as full:
        assert alike(lambda shell: outcome(shell, "-c", "echo a", stdout=full))[0] == 1


def test_unread_input_stays_for_the_next_reader(alike, tmp_path):
    (tmp_path / "input").write_text("one\ntwo\n")

    def scenario(shell):
        with open(tmp_path / "input", "rb", 0) as file:
            return outcome(shell, "-c", "read a; echo $a", stdin=file)[1], file.read()

    assert alike(scenario) == (b"one\n", b"two\n")


def test_a_socket_serves_as_input_and_output(alike):
    def scenario(shell):
        ours, theirs = socket.socketpair()
        with ours, theirs, start(shell, "tr a-z A-Z", stdin=theirs, stdout=theirs):
            theirs.close()
            ours.sendall(b"hello")
            ours.shutdown(socket.SHUT_WR)
            return ours.recv(9), ours.recv(9)

    assert alike(scenario) == (b"HELLO", b"")


def test_further_descriptors_are_inherited(alike):
    def scenario(shell):
        return outcome("bash", "-c", f"{shell} -c 'cat <&3 >&9' 3<<<passed 9>&1 >&2")

    assert alike(scenario) == (0, b"passed\n", b"")


def test_a_closed_stream_stays_closed(alike):
    def scenario(shell):
        return outcome("bash", "-c", f"{shell} -c 'ls /proc/$$/fd; true' <&-")

    alike(scenario, is_supervised=False)


def test_ignored_signals_limits_and_the_umask_are_inherited(alike):
    def prepare():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 200))
        os.umask(0o027)

    line = "grep SigIgn /proc/self/status; ulimit -Sn; umask"
    alike(lambda shell: outcome(shell, "-c", line, preexec_fn=prepare))


@pytest.mark.parametrize("is_supervised", [True, False])
def test_every_ignored_or_blocked_signal_is_inherited(home, is_supervised):
    ignored = [signal.SIGTERM, signal.SIGCHLD, signal.SIGRTMIN, signal.SIGRTMAX]
    blocked = [signal.SIGUSR1, signal.SIGRTMIN + 1]
    if not is_supervised:
        # The runner then fails, after the shell has begun to catch signals.
        home.mkdir(exist_ok=True)
        (home / "workspaces").touch()

    def prepare():
        for number in ignored:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, blocked)

    expected = outcome("bash", "-c", SHOW_SIGNALS, preexec_fn=prepare)
    assert outcome(SHELL, "-c", SHOW_SIGNALS, preexec_fn=prepare) == expected
    assert (home / "unsupervised.json").exists() != is_supervised

    masks = [int(word, 16) for word in expected[1].split()[1::2]]
    for mask, numbers in zip(masks, [blocked, ignored], strict=True):
        assert all(mask >> (number - 1) & 1 for number in numbers)


def test_signals_that_the_c_library_keeps_for_itself_are_inherited(alike, project):
    """glibc's `posix_spawn`, which make uses, leaves them ignored."""

    def scenario(shell):
        pid = os.posix_spawnp(shell, [shell, "-c", f"exec {SHOW_SIGNALS} >shown"], os.environ)
        return os.waitpid(pid, 0)[1], (project / "shown").read_text()

    assert alike(scenario)[0] == 0


def test_a_blocked_signal_reaches_a_command_that_waits_for_it(alike):
    program = "import signal; print(flush=True); exit(signal.sigtimedwait([10], 30).si_signo)"

    def block():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

    def scenario(shell):
        with start(shell, f"exec {sys.executable} -c '{program}'", preexec_fn=block) as command:
            command.stdout.readline()
            command.send_signal(signal.SIGUSR1)
        return command.returncode

    assert alike(scenario) == signal.SIGUSR1


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "QUIT", "USR1", "ALRM"])
@pytest.mark.parametrize("is_trapped", [False, True])
def test_a_signal_reaches_the_command(alike, name, is_trapped):
    program = "import os, signal, sys, time; "
    handler = "lambda *_: os._exit(9)" if is_trapped else "signal.SIG_DFL"
    program += f"signal.signal(signal.SIG{name}, {handler}); print(flush=True); time.sleep(30)"

    def scenario(shell):
        with start(shell, f"ulimit -c 0; exec python3 -c '{program}'") as command:
            command.stdout.readline()
            command.send_signal(signal.Signals[f"SIG{name}"])
        return command.returncode

    assert alike(scenario) == (9 if is_trapped else -signal.Signals[f"SIG{name}"])


def test_a_command_may_go_on_after_an_interrupt(alike):
    def scenario(shell):
        line = "trap 'echo caught' INT; echo; until read -t .05 a; do :; done; echo $a"
        with start(shell, line, stdin=PIPE) as command:
            command.stdout.readline()
            command.send_signal(signal.SIGINT)
            caught = command.stdout.readline()
            return caught, command.communicate(b"more\n")[0], command.returncode

    assert alike(scenario) == (b"caught\n", b"more\n", 0)


def test_it_is_suspended_and_continued(alike):
    def scenario(shell):
        with start(shell, "echo $$; read; exit 5", stdin=PIPE, process_group=0) as command:
            pid = int(command.stdout.readline())
            command.send_signal(signal.SIGTSTP)
            eventually(lambda: {processes.stat(it)[0] for it in (pid, command.pid)} == {"T"})
            command.send_signal(signal.SIGCONT)
        return command.returncode

    assert alike(scenario) == 5


@pytest.mark.parametrize(("keys", "code"), [(b"secret\n", 6), (b"\x03", -signal.SIGINT)])
def test_a_terminal_of_its_own_is_the_commands(alike, keys, code):
    line = "[ -t 0 -a -t 1 -a -t 2 ] && echo -n '?' >/dev/tty; read a </dev/tty; exit ${#a}"

    def scenario(shell):
        ours, theirs = pty.openpty()
        options = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        options["preexec_fn"] = lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        with open(ours, "r+b", 0) as screen:
            with start(shell, line, start_new_session=True, **options) as command:
                os.close(theirs)
                prompt = screen.read(1)
                screen.write(keys)
            return prompt, command.returncode

    assert alike(scenario) == (b"?", code)


def test_it_returns_while_background_work_goes_on_printing(alike, project):
    def scenario(shell):
        gate = project / os.path.basename(shell)
        line = f"(until [ -e {gate} -o $SECONDS = 30 ]; do :; done; echo later) & echo first"
        with start(shell, line) as command:
            command.wait(8)
            gate.touch()
            return command.returncode, command.stdout.read()

    assert alike(scenario) == (0, b"first\nlater\n")


def test_claude_codes_directory_and_functions_work(sup, project):
    (project / "sub").mkdir()
    (project / "snapshot").write_text("greet() { echo hello $1; }")
    line = as_claude_code("cd sub && greet 'a b'", project / "snapshot", project / "cwd")

    assert outcome(SHELL, line) == (0, b"hello a b\n", b"")
    assert (project / "cwd").read_text() == f"{project / 'sub'}\n"
    assert [run.title for run in sup.list()] == ["cd sub && greet 'a b'"]


def test_the_result_survives_the_loss_of_the_state_directory():
    assert outcome(SHELL, 'rm -rf "$RUNWARD_HOME"; echo gone; exit 8') == (8, b"gone\n", b"")
