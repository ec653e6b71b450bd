"""A host may start the server in a directory that is then removed, as a worktree is."""

import pytest

from hosting import calls
from hosting.policies import rule
from support.http_server import configure
from support.mcp_client import serve


@pytest.mark.parametrize("settings", ["", rule("deny", program="sudo")], ids=["open", "judged"])
def test_a_call_with_an_absolute_cwd_runs(home, sup, tmp_path, settings):
    configure(home, settings)
    (gone := tmp_path / "gone").mkdir()
    place = {"cwd": str(tmp_path)}
    with serve("--tools", "all", cwd=gone) as client:
        gone.rmdir()
        for tool in calls.starts(""):
            arguments = calls.starts(tool)[tool]
            if "tasks" in arguments:
                reply = client.call(tool, tasks=[arguments["tasks"][0] | place])
            else:
                reply = client.call(tool, **arguments, **place)
            assert sup.wait([reply.get("run_id") or reply["batch_id"]])[0].success, tool
            assert (tmp_path / tool).exists()

        task = {"command": "true"}
        assert client.call("batch_start", tasks=[task], wait_s=30, **place)["succeeded"] == 1
        for tool, arguments in (
            ("run_start", task),
            ("run_start", task | {"cwd": "."}),
            ("batch_start", {"tasks": [task | place, task]}),
            ("batch_start", {"tasks": [task | place, task | {"cwd": "tmp"}]}),
        ):
            assert "no longer exists" in client.refusal(tool, **arguments)
