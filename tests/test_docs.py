"""The examples in the README and the reference run as printed, and links lead somewhere."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import RUNWARD
from support.mcp_client import serve

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_EXAMPLES = [
    "README.md",
    "docs/python.md",
    "docs/python-recipes.md",
    "docs/batches.md",
    "docs/sandbox.md",
    "docs/endings.md",
    "docs/services.md",
    "docs/agents.md",
]


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    assert found
    return found


@pytest.mark.parametrize(
    "code", [code for page in WITH_EXAMPLES for code in blocks(page, "python")], ids=len
)
def test_a_python_example(code, tmp_path):
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("session", blocks("README.md", "console"), ids=len)
def test_a_shell_session_prints_what_is_shown(session, tmp_path):
    environment = os.environ | {"PATH": f"{Path(RUNWARD).parent}:{os.environ['PATH']}"}
    for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", session, re.M):
        options = {"cwd": tmp_path, "env": environment, "text": True, "stdout": subprocess.PIPE}
        printed = subprocess.run(["bash", "-c", command], check=True, **options).stdout
        assert re.sub("[rb]-[0-9a-f]{12}", "ID", printed) == re.sub(
            "[rb]-[0-9a-f]{12}", "ID", shown
        )


def test_the_host_settings_start_the_server():
    (settings,) = blocks("README.md", "json")
    server = json.loads(settings)["servers"]["runward"]
    assert (Path(server["command"]).name, server["args"][0]) == ("runward", "mcp")
    with serve(*server["args"][1:]) as client:
        assert "run_start" in client.tools()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
