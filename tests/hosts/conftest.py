"""Real hosts contact outside addresses, so these tests run only where there is none to reach."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from hosts.real import HOSTS, MODULES


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    links = json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))
    if [link["ifname"] for link in links if link] != ["lo"]:
        pytest.exit("these tests need a network namespace with only loopback: `make test-hosts`", 1)
    if not MODULES.is_dir() or not shutil.which("node"):
        pytest.exit("these tests need Node 22 and the pinned hosts: `make test-hosts`", 1)


@pytest.fixture(params=list(HOSTS))
def host(request, no_leaked_process):
    # Not in /tmp, which the hosts' sandboxes let a command write. The path is short, for sockets.
    root = Path(tempfile.mkdtemp(prefix="hosts-", dir="/var/tmp"))
    host = HOSTS[request.param](root)
    yield host
    host.close()
    if host.state.exists():
        host.runward("stop", "--all")
    shutil.rmtree(root, ignore_errors=True)


def pytest_terminal_summary(terminalreporter):
    """Prints the table of survivors that the README has."""
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    rows = [value for it in reports for name, value in it.user_properties if name == "survivors"]
    if rows:
        terminalreporter.section("survivors, of 4 processes")
    for name, kind, counts in sorted(rows):
        cells = "".join(f"  {ending} {count}" for ending, count in counts.items())
        terminalreporter.line(f"{name:<10}{kind:<7}{cells}")
