"""The installed command, run as a script would run it and on a real terminal."""

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import termios
import time

import pytest

from support import RUNWARD

PATIENCE_S = 30


def _reset_signals():
    # The suite may itself have been started with `&` or `nohup`.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP):
        signal.signal(number, signal.SIG_DFL)


class Terminal:
    def __init__(self, argv, size):
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.master, size)
        self.first_settings = termios.tcgetattr(self.slave)
        self.seen = b""
        self._matched = 0

        def take_terminal():
            _reset_signals()
            os.login_tty(os.dup(self.slave))

        self.process = subprocess.Popen(argv, preexec_fn=take_terminal)

    def _read(self, seconds):
        if ready := select.select([self.master], [], [], seconds)[0]:
            self.seen += os.read(self.master, 1 << 16)
        return bool(ready)

    def expect(self, pattern):
        """Reads until `pattern` appears after the last match."""
        deadline = time.monotonic() + PATIENCE_S
        while not (match := re.compile(pattern).search(self.seen, self._matched)):
            assert time.monotonic() < deadline, self.seen[-2000:]
            self._read(0.1)
        self._matched = match.end()
        return match

    def type(self, data):
        os.write(self.master, data)

    def finish(self):
        """The exit code, once everything printed is in `seen`."""
        deadline = time.monotonic() + PATIENCE_S
        while self.process.poll() is None:
            assert time.monotonic() < deadline, self.seen[-2000:]
            self._read(0.01)
        while self._read(0.02):
            pass
        return self.process.returncode

    def lines(self):
        """What is left on the screen, for output that only ever redraws its last line."""
        rows = self.seen.decode().split("\r\n")
        return [row.rpartition("\r\x1b[K")[2] for row in rows]

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)


class Cli:
    def __init__(self, cleanup):
        self._cleanup = cleanup

    def begin(self, *args, **options):
        pipe = subprocess.PIPE
        defaults = {"stdin": subprocess.DEVNULL, "stdout": pipe, "stderr": pipe}
        process = subprocess.Popen(
            [RUNWARD, *args], **{**defaults, "preexec_fn": _reset_signals, **options}
        )
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process

    def __call__(self, *args, code=0, input=None, **options):
        """Runs it to the end and checks its exit code. Bytes that are not UTF-8 survive."""
        if input is not None:
            options["stdin"] = subprocess.PIPE
        process = self.begin(*args, **options)
        streams = process.communicate(input and os.fsencode(input), timeout=PATIENCE_S)
        out, err = (os.fsdecode(stream or b"") for stream in streams)
        assert "Traceback" not in err
        assert process.returncode == code, err
        return subprocess.CompletedProcess(args, code, out, err)

    def json(self, command, *args, **options):
        return json.loads(self(command, "--json", *args, **options).stdout)

    def json_lines(self, command, *args, **options):
        lines = self(command, "--json", *args, **options).stdout.splitlines()
        return [json.loads(line) for line in lines]

    def at_terminal(self, *args, size=(24, 80), program=RUNWARD):
        terminal = Terminal([program, *args], size)
        self._cleanup.callback(terminal.close)
        return terminal


@pytest.fixture
def cli(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TERM", "xterm")
    with contextlib.ExitStack() as cleanup:
        yield Cli(cleanup)
