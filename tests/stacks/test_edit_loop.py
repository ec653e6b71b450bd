"""A day's work on one project: two worktrees, an owner and a sandboxed agent."""

import subprocess
import sys

import pytest

from support import eventually
from support.mcp_client import serve

STACK = f"""
[defaults]
timeout_s = 100
env = {{ STORE_URL = "http://127.0.0.1:${{STORE_PORT}}" }}

[services.store]
command = "{sys.executable} store.py"
port = "auto"
env_file = []

[services.api]
command = "{sys.executable} api.py"
port = "auto"
watch = ["api.py"]
max_restarts = 0
depends_on = ["store"]

[services.assets]
command = "cat"
"""
SERVER = """
import itertools, os, urllib.request
from wsgiref.simple_server import make_server

visits = itertools.count(1)

def app(_, respond):
    respond("200 OK", [])
    return [str({}).encode()]

make_server("127.0.0.1", int(os.environ["PORT"]), app).serve_forever()
"""
FETCH = "urllib.request.build_opener(urllib.request.ProxyHandler({{}})).open({}).read().decode()"
API = SERVER.format("os.environ['WORD'] + ' ' + " + FETCH.format("os.environ['STORE_URL']"))
VISIT = FETCH.format("'http://127.0.0.1:' + os.environ['API_PORT']")
FILES = {
    "runward.toml": STACK,
    ".env": "WORD=visit\n",
    # It keeps its count only in memory, so the count shows whether it was ever replaced.
    "store.py": SERVER.format("next(visits)"),
    "api.py": API,
    "visit.py": f"import os, urllib.request\nprint({VISIT})",
}


@pytest.fixture
def second(project, tmp_path, cli):
    for name, text in FILES.items():
        (project / name).write_text(text)
    git = "git -c user.name=a -c user.email=a@example.com"
    line = f"{git} init && {git} add . && {git} commit -m first && {git} worktree add ../second"
    subprocess.run(line, shell=True, cwd=project, check=True, capture_output=True)
    yield tmp_path / "second"
    cli("down", cwd=tmp_path / "second")


@pytest.mark.timeout(120)
def test_edit_break_fix_and_take_down(project, second, cli, sup):
    if not sup.targets()[0].capabilities["sandbox"]:
        pytest.skip("there is no sandbox")

    def visit(cwd=project):
        return cli("exec", "--", sys.executable, "visit.py", cwd=cwd).stdout

    cli("up")
    cli("up", cwd=second)
    assert [visit(), visit(), visit(second)] == ["visit 1\n", "visit 2\n", "visit 1\n"]

    with serve("--agent", "--sandbox", cwd=project) as agent:
        assert all(row["reused"] for row in agent.call("stack_up")["services"])

        agent.call("run_start", command="echo 'def (' >> api.py")
        eventually(lambda: agent.call("run_poll", run_id="api", wait_s=0).get("awaits_change"))
        broken = agent.call("run_poll", run_id="api", until_ready=True)
        assert broken["woke_on"] == "awaits_change"
        assert "SyntaxError" in cli("logs", "api").stdout

        agent.call("run_start", command="git checkout api.py")
        assert agent.call("run_poll", run_id="api", until_ready=True)["woke_on"] == "ready"
        seen = agent.call("run_start", command=f"{sys.executable} visit.py")
        assert seen["stdout"] == "visit 3\n"

    (project / ".env").write_text("WORD=call\n")
    assert "api is started anew, because $WORD changed" in cli("up").stderr
    assert [visit(), visit(second)] == ["call 4\n", "visit 2\n"]

    cli("down")
    assert visit(second) == "visit 3\n"
    cli("down", cwd=second)
    assert cli("ps", "--all-workspaces", "--json").stdout.count('"running"') == 0
