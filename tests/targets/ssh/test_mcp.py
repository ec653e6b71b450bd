"""An agent's calls, from a real MCP server to a real SSH host."""

import os
import signal

from support.mcp_client import serve


def test_runs_and_batches_are_started_by_one_server_and_found_by_the_next(target):
    with serve() as client:
        listed = client.call("target_list")["targets"]
        assert [(each["name"], each["kind"]) for each in listed] == [
            ("local", "local"),
            (target, "ssh"),
        ]
        assert not listed[1]["capabilities"]["lifetime_owner"]
        started = client.call(
            "run_start",
            command='echo "pager $PAGER"; cat',
            stdin="pipe",
            timeout_s=60,
            target=target,
            until_output="pager.*\n",
            wait_s=30,
        )
        assert (started["target"], started["stdout"]) == (target, "pager cat\n")
        tasks = [{"argv": ["true"]}, {"name": "bad", "command": "echo boom >&2; exit 3"}]
        run_id = started["run_id"]
        batch_id = client.call("batch_start", tasks=tasks, target=target)["batch_id"]
        client.kill()
    with serve() as client:
        sent = client.call("run_input", run_id=run_id, text="hi\n", until_output="hi\n", wait_s=30)
        assert sent["stdout"] == "hi\n"
        assert [each["run_id"] for each in client.call("run_list", target=target)["runs"]] == [
            run_id
        ]
        stop = client.call("run_stop", run_id=run_id, grace_s=30)
        assert (stop["acknowledged"], stop["outcome"]) == (True, "stopped")
        waited = client.call("run_wait", ids=[run_id, batch_id])
        assert [each["outcome"] for each in waited["statuses"]] == ["stopped", "failed"]
        assert client.call("run_poll", run_id=f"{batch_id}/bad")["stderr"] == "boom\n"
        client.call("batch_retry", batch_id=batch_id)
        batch = client.call("batch_poll", batch_id=batch_id, wait_s=30)
        assert (batch["succeeded"], batch["failed"]) == (1, 1)
        assert client.call("run_poll", run_id=f"{batch_id}/bad")["attempt"] == 2


def test_a_dropped_link_is_unreachable_until_it_is_back(sshd, target):
    with serve() as client:
        run_id = client.call("run_start", argv=["sleep", "60"], target=target, wait_s=0)["run_id"]
        sshd.stop()
        os.kill(*sshd.clients(), signal.SIGKILL)
        assert client.refusal("run_poll", run_id=run_id).startswith("target_unreachable")
        assert "refused" in client.call("target_list")["targets"][1]["error"]
        sshd.start()
        assert client.call("run_stop", run_id=run_id, grace_s=30)["was_running"]


def test_what_is_not_allowed_or_not_supported_makes_no_connection(sshd, home):
    home.mkdir()
    (home / "config.toml").write_text(sshd.settings("a") + sshd.settings("b"))
    with serve("--allow-target", "a") as client:
        for name in ("b", "local", "box"):
            assert client.refusal("run_start", argv=["true"], target=name).startswith("denied")
        refusal = client.refusal("run_start", argv=["true"], target="a", lifetime="owner")
        assert refusal.startswith("unsupported")
        assert sshd.connections() == 0
        assert [each["name"] for each in client.call("target_list")["targets"]] == ["a"]
        assert sshd.logins() == 1


def test_the_policy_applies_to_remote_work(sshd, home, target):
    with (home / "config.toml").open("a") as settings:
        settings.write('[policy]\ndefault = "deny"\n')
    with serve() as client:
        assert client.refusal("run_start", argv=["true"], target=target).startswith("denied")
        assert client.call("run_list", target=target)["runs"] == []
