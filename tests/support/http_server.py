"""A real `runward mcp --http` on loopback, for the SDK's client and for bare requests."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
from typing import NamedTuple

from mcp.client.oauth import BearerAuth

from support import RUNWARD, eventually, mcp_client

STATELESS = "2026-07-28"
TASKS = "io.modelcontextprotocol/tasks"


def configure(home, settings):
    home.mkdir(exist_ok=True)
    (home / "config.toml").write_text(settings)


def message(method, params=None, capabilities=None):
    """The headers and the body of one request in the stateless revision."""
    params = dict(params or {})
    params["_meta"] = {
        "io.modelcontextprotocol/protocolVersion": STATELESS,
        "io.modelcontextprotocol/clientCapabilities": capabilities or {},
    }
    headers = {
        "Content-Type": "application/json",
        "Accept": "application/json, text/event-stream",
        "MCP-Protocol-Version": STATELESS,
        "Mcp-Method": method,
    }
    if name := params.get("name") or params.get("taskId"):
        headers["Mcp-Name"] = name
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return headers, json.dumps(body).encode()


def bearer(token):
    return {"Authorization": f"Bearer {token}"} if token else {}


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)


class HttpServer:
    def __init__(self, home, *flags, settings=None, env=None, port=0):
        self.home, self.port = home, port
        self._flags, self._env = flags, env or {}
        self._log = home.with_name(f"{home.name}-{os.urandom(4).hex()}.log")
        if settings is not None:
            configure(home, settings)

    def __enter__(self):
        inherited = {name: value for name, value in os.environ.items() if name != "RUNWARD_TOKEN"}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [RUNWARD, "mcp", "--http", f"127.0.0.1:{self.port}", *self._flags],
                env=inherited | {"RUNWARD_HOME": str(self.home)} | self._env,
                cwd=self.home.parent,
                stdin=subprocess.DEVNULL,
                stderr=log,
            )
        eventually(lambda: "token" in self.said() or self.process.poll() is not None, 50)
        assert self.process.poll() is None, self.said()
        self.url, port = re.search(r"serving (http://\S+:(\d+)/mcp)", self.said()).groups()
        self.port = int(port)
        return self

    def __exit__(self, *exception):
        self.stop()
        print(self.said(), end="")
        assert "Traceback" not in self.said()

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        try:
            return self.process.wait(20)
        finally:
            self.process.kill()

    def said(self):
        return self._log.read_text()

    @property
    def stored_token(self):
        return (self.home / "token").read_text().strip()

    def client(self, token, era="auto", **options):
        return mcp_client.connect(self.url, era, auth=BearerAuth(token), **options)

    def connection(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=55))

    def request(self, verb, path="/mcp", headers=None, body=None):
        with self.connection() as connection:
            connection.request(verb, path, body, headers or {})
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())

    def post(self, token, method, params=None, *, capabilities=None, headers=None):
        usual, body = message(method, params, capabilities)
        return self.request("POST", "/mcp", usual | bearer(token) | (headers or {}), body)

    def post_call(self, token, tool, arguments, **options):
        return self.post(token, "tools/call", {"name": tool, "arguments": arguments}, **options)
