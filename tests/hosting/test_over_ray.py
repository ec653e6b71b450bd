"""Policy, accounts and approvals for batches on a cluster."""

import pytest

from hosting import calls, owner
from hosting.policies import ASK, DENY, is_denied, rule
from support import processes
from support.ray_cluster import RayCluster

pytestmark = pytest.mark.timeout(240)
FAR = {"target": "far"}


@pytest.fixture(scope="module")
def cluster():
    spared = processes.descendants()
    with RayCluster(2) as started:
        yield started
    assert processes.end_leaks(spared, patience_s=30) == []


@pytest.fixture
def remote(cluster, guarded, home):
    """Like `guarded`, with the target `far` on the allowlist."""
    cluster.allow(home, "far")
    targets = (home / "config.toml").read_text()
    return lambda policy="", account=None: guarded(policy + targets, account)


def test_the_policy_holds_for_tasks_and_their_retries(remote, marker, tmp_path):
    local_rules = rule("allow", program=["sleep", "touch"]) + rule("allow", directory="/")
    tasks = [calls.SLEEPER, {"argv": ["touch", str(marker)], "depends_on": ["0"]}]
    start = {"tasks": tasks, "cwd": str(tmp_path), "wait_s": 0} | FAR
    assert is_denied(remote(DENY + local_rules), "batch_start", **start)
    assert is_denied(remote(rule("deny", directory="/etc")), "batch_start", **start)

    client = remote(ASK + rule("allow", program="sleep", target="far"))
    held = client.refusal("batch_start", **start)
    assert "for task 1, the default is ask" in held
    owner.approve(held)
    batch = {"batch_id": client.call("batch_start", **start)["batch_id"]}
    assert client.call("batch_stop", **batch, grace_s=45)["acknowledged"]
    assert "for task 1, the default is ask" in client.refusal("batch_retry", **batch)
    assert is_denied(remote(rule("deny", program="touch")), "batch_retry", **batch)
    assert not marker.exists()


def test_accounts_and_their_cap_hold_there(remote):
    alice, bob = (remote("[policy]\nmax_unfinished = 2\n", name) for name in ("alice", "bob"))
    start = {"tasks": [calls.SLEEPER] * 2, "idempotency_key": "k", "wait_s": 0} | FAR
    batch_id = alice.call("batch_start", **start)["batch_id"]
    assert alice.refusal("batch_start", **start, workspace="w").startswith("limit_exceeded")

    def is_hidden_from_bob():
        task = f"{batch_id}/0"
        for tool, arguments in (
            calls.changes(task, batch_id, 2) | calls.reads(task, batch_id)
        ).items():
            for where in ({}, FAR):
                assert bob.refusal(tool, **arguments, **where).startswith("not_found: "), tool
        return not any(rows for tool in calls.LISTS for rows in bob.call(tool, **FAR).values())

    assert is_hidden_from_bob()
    assert bob.call("target_stop", **FAR)["batches_stopped"] == 0
    assert alice.call("batch_stop", batch_id=batch_id, grace_s=45)["was_running"]
    # Now from this machine's copy of the results.
    assert alice.call("batch_poll", batch_id=batch_id)["state"] == "finished"
    assert is_hidden_from_bob()
    his = bob.call("batch_start", **start | {"tasks": [{"argv": ["true"]}], "wait_s": 45})
    assert his["outcome"] == "completed"
