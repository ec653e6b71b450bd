"""Bring up a stack, kill its caller and then its server, and find it serving all the same.

It needs only runward installed, keeps to a temporary directory, and exits 1 if a step goes wrong.
"""

import contextlib
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from http.client import HTTPConnection
from pathlib import Path

import runward

STACK = f"""
[services.build]
command = "sleep 0.3; echo Hello >index.html"
once = true

[services.web]
command = "setsid sleep 60 & exec {shlex.quote(sys.executable)} -m http.server -b 127.0.0.1 $PORT"
port = "auto"
ready_http = "/index.html"
depends_on = ["build"]
timeout_s = 60
"""
DOOMED_CALLER = """
import os, signal, sys, runward
print(runward.Supervisor(sys.argv[2]).up(sys.argv[1], wait_s=0).workspace, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def expect(holds: object, claim: str) -> None:
    if not holds:
        raise SystemExit(f"expected that {claim}")


def page(port: int) -> str:
    with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        connection.request("GET", "/index.html")
        return connection.getresponse().read().decode().strip()


def show(web: runward.Run) -> None:
    status = web.wait(30, until_ready=True)
    expect(status.ready and status.port, "the server would be ready")
    port = status.port or 0
    print(f"2. The stack came up without it: port {port} says {page(port)!r}.")

    before = {process.pid for process in web.processes()}
    cursor = web.read().cursor
    web.signal("SIGKILL", pid=status.pid)
    print(f"3. The server (pid {status.pid}) is killed, and leaves a child in another session.")

    web.wait(30, until_output="attempt 2", cursor=cursor)
    status = web.wait(30, until_ready=True)
    expect((status.attempt, status.port) == (2, port), "it would come back on the same port")
    expect(not any(Path(f"/proc/{pid}").exists() for pid in before), "the child would be gone")
    print(f"4. The child is gone, and attempt 2 (pid {status.pid}) says {page(port)!r} there.")
    print(f"   | {status.warnings[0]}")

    stop = web.stop(30)
    with socket.socket() as probe:
        expect(stop.status.tree_clean and probe.connect_ex(("127.0.0.1", port)), "it would be gone")
    print("5. It is stopped: the port is closed, and no process is left.")


def main() -> None:
    with tempfile.TemporaryDirectory() as project, tempfile.TemporaryDirectory() as state:
        Path(project, "runward.toml").write_text(STACK)
        argv = [sys.executable, "-c", DOOMED_CALLER, project, state]
        caller = subprocess.run(argv, stdout=subprocess.PIPE, text=True)
        expect(caller.returncode == -signal.SIGKILL, "the caller would be killed")
        print("1. A caller asks for a build step and a web server, and is killed at once.")

        with runward.Supervisor(state, caller.stdout.strip()) as sup, sup.get("web") as web:
            show(web)


if __name__ == "__main__":
    main()
