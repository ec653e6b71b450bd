"""`examples/stack`: a real PostgreSQL, a migration and a web server, from two checkouts at once."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import pytest

from support import RUNWARD, programs

EXAMPLE = Path(__file__).parents[2] / "examples" / "stack"


@pytest.fixture
def checkouts(cli, monkeypatch):
    """Outside `tmp_path`, which the user that PostgreSQL runs as cannot enter."""
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        top.chmod(0o755)
        (top / "bin").mkdir()
        for program in ("initdb", "postgres", "pg_isready", "psql"):
            script = top / "bin" / program
            script.write_text(f'#!/bin/sh\nexec {shlex.join(programs.postgres(program))} "$@"\n')
            script.chmod(0o755)
        monkeypatch.setenv("PATH", f"{top / 'bin'}:{os.environ['PATH']}")

        made = [top / "one", top / "two"]
        for checkout in made:
            shutil.copytree(EXAMPLE, checkout, ignore=shutil.ignore_patterns("data"))
            checkout.chmod(0o777)
            stack_file = checkout / "runward.toml"
            bounded = stack_file.read_text().replace("\ncommand", "\ntimeout_s = 110\ncommand")
            stack_file.write_text(bounded)
        yield made
        for checkout in made:
            cli("down", cwd=checkout)


def by_name(printed):
    return {status["name"]: status for status in map(json.loads, printed.splitlines())}


def visit(stack):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{stack['web']['port']}/") as page:
        return page.read().decode()


@pytest.mark.timeout(120)
def test_two_checkouts_at_once(checkouts, cli):
    argv = [RUNWARD, "up", "--json"]
    callers = [subprocess.Popen(argv, cwd=each, stdout=subprocess.PIPE) for each in checkouts]
    one, two = (by_name(caller.communicate()[0]) for caller in callers)
    assert [caller.returncode for caller in callers] == [0, 0]
    assert len({stack[name]["port"] for stack in (one, two) for name in ("db", "web")}) == 4
    assert {status["attempt"] for stack in (one, two) for status in stack.values()} == {1}

    assert visit(one) == f"Hello from port {one['web']['port']}. Visits: 1\n"
    assert visit(one).endswith("Visits: 2\n")
    assert visit(two).endswith("Visits: 1\n")

    stopped = by_name(cli("down", "--json", cwd=checkouts[0]).stdout)
    assert list(stopped) == ["web", "db"]
    assert (stopped["db"]["exit_code"], stopped["db"]["tree_clean"]) == (0, True)
    assert visit(two).endswith("Visits: 2\n")

    cli("up", cwd=checkouts[0])
    assert visit(one).endswith("Visits: 3\n")


def test_the_demo():
    demo = Path(__file__).parents[2] / "examples/crashing_stack.py"
    printed = subprocess.check_output([sys.executable, demo], text=True)
    assert printed.count("says 'Hello'") == 2
