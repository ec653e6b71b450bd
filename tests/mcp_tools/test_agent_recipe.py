"""The agents' page: its dev loop is replayed call by call, and its settings start a server."""

import json
import re
from pathlib import Path

import pytest

from support import RUNWARD
from support.mcp_client import serve

ROOT = Path(__file__).parents[2]


def comparable(reply):
    text = re.sub(r'"port": \d+', '"port": 0', json.dumps(reply))
    return json.loads(re.sub("r-[0-9a-f]{12}", "ID", text))


def test_the_dev_loop_gets_the_replies_that_are_shown(tmp_path):
    calls = re.findall(r"^> (\w+) (.*)\n< (.*)", (ROOT / "docs/agents.md").read_text(), re.M)
    assert len(calls) >= 8
    # No pause is long enough on every machine.
    pause = f"cd {tmp_path}; {RUNWARD} wait watch &>/dev/null; cd site"
    with serve("--agent", cwd=tmp_path) as client:
        try:
            for tool, arguments, shown in calls:
                reply = client.call(tool, **json.loads(arguments.replace("sleep 1", pause)))
                assert comparable(reply) == comparable(json.loads(shown))
        finally:
            for row in client.call("run_list", state="unfinished")["runs"]:
                client.call("run_stop", run_id=row["run_id"])


@pytest.mark.parametrize("page", ["README.md", "docs/agents.md"])
def test_a_host_with_no_set_up_is_told_to_run_the_agents_server(page):
    text = (ROOT / page).read_text()
    server = json.loads(re.search('^{"servers".*', text, re.M)[0])["servers"]["runward"]
    assert [server["command"], *server["args"]] == ["runward", "mcp", "--agent"]
