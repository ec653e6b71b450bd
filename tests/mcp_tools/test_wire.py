"""What no SDK client would send, and streams that are not pipes."""

import contextlib
import json
import socket
import subprocess
from pathlib import Path

import pytest

from support import RUNWARD

HELLO = {"protocolVersion": "2024-11-05", "capabilities": {}}
HELLO["clientInfo"] = {"name": "raw", "version": "1"}


def line(method, params, **number):
    return json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **number}).encode()


def start(number, **arguments):
    return line("tools/call", {"name": "run_start", "arguments": arguments}, id=number)


@contextlib.contextmanager
def raw_server():
    """On one socket for both streams, much as Node's hosts do. Gives a function to converse."""
    ours, theirs = socket.socketpair()
    with ours, subprocess.Popen([RUNWARD, "mcp"], stdin=theirs, stdout=theirs) as server:
        theirs.close()
        with ours.makefile("rb") as replies:

            def ask(number, *pieces):
                for piece in pieces:
                    ours.sendall(piece)
                return next(
                    reply for reply in map(json.loads, replies) if reply.get("id") == number
                )

            try:
                assert ask(0, line("initialize", HELLO, id=0), b"\n")["result"]
                ours.sendall(line("notifications/initialized", {}) + b"\n")
                ask.pid = server.pid
                yield ask
            finally:
                ours.shutdown(socket.SHUT_WR)
        assert server.wait(30) == 0


def test_the_server_outlives_whatever_it_is_sent():
    def text(reply):
        return reply["result"]["content"][0]["text"]

    with raw_server() as ask:
        surrogate = ask(1, b"not json\n\n\xff\xfe\n[]\n", start(1, command="echo \ud800"), b"\n")
        assert "error" in surrogate or surrogate["result"]["isError"]
        not_a_number = ask(2, start(2, argv=["true"], timeout_s=float("nan")), b"\n")
        assert "timeout_s must be a finite number" in text(not_a_number)

        request = start(3, command="echo é", wait_s=30).replace(b"\\u00e9", "é".encode()) + b"\r\n"
        assert json.loads(text(ask(3, *(bytes([byte]) for byte in request))))["stdout"] == "é\n"

        large = "x" * 99 + "\n"
        request = start(4, argv=["cat"], input=large * 20_000, max_bytes=3 << 20, wait_s=30)
        assert json.loads(text(ask(4, request, b"\n")))["stdout"] == large * 20_000


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads /proc")
def test_a_line_past_the_limit_is_refused_unparsed():
    def peak_kib(pid):
        return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])

    params = b'"params": {"name": "batch_start", "arguments": {"tasks": [%s{"id": 9}]}}'
    params %= b"{}," * (13 << 20)
    with raw_server() as ask:
        # The first request after the opening waits for the SDK to be loaded.
        ask(9, line("ping", {}, id=9), b"\n")
        before = peak_kib(ask.pid)
        # Python's SDK puts the id first, and TypeScript's last.
        for number, form in (
            (1, b'{"jsonrpc": "2.0", "id": 1, "method": "tools/call", %s}\r\n'),
            ("b", b'{"method":"tools/call",%s,"jsonrpc":"2.0","id":"b"}\n'),
        ):
            result = ask(number, form % params)["result"]
            assert result["isError"]
            assert result["content"][0]["text"].startswith("limit_exceeded: a request is at most 4")
        other = ask(3, b'{"jsonrpc": "2.0", "id": 3, "method": "ping", %s}\n' % params)
        assert other["error"]["code"] == -32600
        assert "4 MiB" in ask(None, b"[" * (5 << 20), b"\n")["error"]["message"]
        assert peak_kib(ask.pid) - before < 30 << 10
        assert not ask(4, start(4, argv=["true"], wait_s=30), b"\n")["result"]["isError"]


def test_files_serve_as_streams(tmp_path):
    (tmp_path / "in").write_bytes(line("initialize", HELLO, id=1) + b"\n")
    with open(tmp_path / "in") as incoming, open(tmp_path / "out", "w") as outgoing:
        subprocess.run([RUNWARD, "mcp"], stdin=incoming, stdout=outgoing, check=True)
    assert json.loads((tmp_path / "out").read_text())["result"]["serverInfo"]["name"] == "runward"
