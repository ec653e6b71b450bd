"""Outside checkers, run against a real server. They need Node, and `npm ci` in this directory."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support.http_server import HttpServer

HERE = Path(__file__).parent
#: What the Inspector asks for.
OLDEST_NODE = (22, 19)


@pytest.fixture(scope="session")
def node_tool(tmp_path_factory):
    """Runs a program of the pinned packages, with a HOME of its own and no proxy."""
    wanted = "Node {}.{} or newer".format(*OLDEST_NODE)
    if (node := shutil.which("node")) is None:
        pytest.exit(f"the conformance tests need {wanted} on PATH", 1)
    version = subprocess.check_output([node, "--version"], text=True).strip()
    if tuple(map(int, version[1:].split(".")[:2])) < OLDEST_NODE:
        pytest.exit(f"the conformance tests need {wanted}, and {node} is {version}", 1)
    programs = HERE / "node_modules" / ".bin"
    if not programs.is_dir():
        pytest.exit(f"the conformance tools are not installed: run `npm ci` in {HERE}", 1)
    home = tmp_path_factory.mktemp("node")

    def run(program, *arguments, **variables):
        env = {"PATH": os.environ["PATH"], "HOME": str(home)} | variables
        options = {"capture_output": True, "text": True, "stdin": subprocess.DEVNULL, "timeout": 50}
        return subprocess.run([node, programs / program, *arguments], env=env, cwd=home, **options)

    return run


@pytest.fixture(scope="session")
def server(node_tool, tmp_path_factory):
    with HttpServer(tmp_path_factory.mktemp("server") / "home", "--tools", "all") as running:
        # Its keeper must exist before a test does, or it would count as that test's leak.
        running.post_call(running.stored_token, "run_start", {"argv": ["true"]})
        yield running
