import shlex
import sys

import pytest

#: Answers as the file `mode` in its directory says, for half a minute at most.
SERVER = """
import http.server, os, pathlib, signal, socket, sys, time

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        mode = pathlib.Path("mode")
        code = mode.read_text().strip() if mode.exists() else "200"
        if code == "hang":
            time.sleep(30)
        self.send_response(int(code) if self.path == "/health" else 404)
        self.end_headers()

class Server(http.server.ThreadingHTTPServer):
    address_family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET

signal.alarm(30)
server = Server((sys.argv[1], int(os.environ["PORT"])), Handler)
print("serving", flush=True)
server.serve_forever()
"""


@pytest.fixture
def service(sup, tmp_path):
    """Starts a shell command in the test's directory. Its deadline bounds its restarts too."""
    started = []

    def start(command, **fields):
        fields = {"cwd": tmp_path, "timeout_s": 50, **fields}
        started.append(sup.start(command, shell=True, **fields))
        return started[-1]

    yield start
    for run in started:
        run.stop(kill_after_s=0)


@pytest.fixture
def server(tmp_path):
    """The command of a web server, given its host."""
    (tmp_path / "server.py").write_text(SERVER)
    return lambda host="127.0.0.1": shlex.join([sys.executable, "server.py", host])
