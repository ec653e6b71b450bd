import pytest

from hosting import calls
from support import mcp_client
from support.mcp_client import ToolError

CAP = "[policy]\nmax_unfinished = 3\n"


@pytest.mark.parametrize("era", mcp_client.ERAS)
def test_another_accounts_work_is_not_found_through_any_tool(oauth, token, era):
    with oauth.client(token(), era) as alice, oauth.client(token("bob"), era) as bob:
        run = alice.call("run_start", **calls.LISTENER, name="mine")
        batch = alice.call("batch_start", tasks=[calls.SLEEPER], wait_s=0)["batch_id"]
        for reference in (run["run_id"], "mine", f"{batch}/0"):
            every = calls.changes(reference, batch, run["pid"]) | calls.reads(reference, batch)
            for tool, arguments in every.items():
                assert bob.refusal(tool, **arguments).startswith("not_found: "), tool
        for tool in calls.LISTS:
            assert any(alice.call(tool).values()), tool
            assert not any(bob.call(tool).values()), tool
        stopped = bob.call("target_stop", target="local")
        assert (stopped["runs_stopped"], stopped["batches_stopped"]) == (0, 0)

        assert alice.call("run_poll", run_id="mine")["stdout"] == ""
        stopped = alice.call("target_stop", target="local")
        assert (stopped["runs_stopped"], stopped["batches_stopped"]) == (1, 1)


def test_every_tool_that_names_work_is_tried_above(guarded):
    tools = guarded().tools()
    naming = {
        name
        for name, tool in tools.items()
        if {"run_id", "run", "id", "ids", "batch_id"} & tool["inputSchema"]["properties"].keys()
    }
    assert naming == (calls.changes("r", "b", 2) | calls.reads("r", "b")).keys()


def test_another_accounts_id_reads_like_one_that_never_was(guarded):
    alice, bob = guarded(account="alice"), guarded(account="bob")
    real, invented = alice.call("run_start", argv=["true"])["run_id"], "r-0123456789ab"
    refusal = bob.refusal("run_poll", run_id=real)
    assert refusal.replace(real, invented) == bob.refusal("run_poll", run_id=invented)


def test_names_and_keys_are_each_accounts_own(guarded):
    alice, bob = guarded(account="alice"), guarded(account="bob")
    same = {"name": "build", "idempotency_key": "k", "wait_s": 30}
    hers = alice.call("run_start", argv=["echo", "alice"], **same)
    his = bob.call("run_start", argv=["echo", "bob"], **same)
    assert (hers["stdout"], his["stdout"]) == ("alice\n", "bob\n")
    assert alice.call("run_poll", run_id="build")["run_id"] == hers["run_id"]
    assert alice.call("run_start", argv=["echo", "alice"], **same)["run_id"] == hers["run_id"]
    batch = {"tasks": [{"argv": ["true"]}], "idempotency_key": "k", "wait_s": 30}
    assert len({each.call("batch_start", **batch)["batch_id"] for each in (alice, bob)}) == 2


def test_the_owner_sees_all_work_and_an_account_none_of_the_owners(guarded, sup):
    alice = guarded(account="alice")
    assert sup.get(alice.call("run_start", argv=["true"])["run_id"]).wait().account == "alice"
    assert alice.refusal("run_poll", run_id=sup.run(["true"]).id).startswith("not_found")


def test_the_cap_counts_runs_and_tasks_in_every_workspace(guarded, marker):
    alice, bob = guarded(CAP, "alice"), guarded(account="bob")
    first = alice.call("run_start", **calls.SLEEPER, workspace="one", wait_s=0)
    batch = alice.call("batch_start", tasks=[calls.SLEEPER] * 2, concurrency=1, wait_s=0)
    for tool, arguments in calls.starts(marker).items():
        refusal = alice.refusal(tool, **arguments, workspace="another")
        assert refusal.startswith("limit_exceeded: this account has 3 unfinished"), tool
    assert not marker.exists()
    assert bob.call("run_start", argv=["true"], wait_s=30)["success"]

    alice.call("run_stop", run_id=first["run_id"])
    assert alice.refusal("batch_start", tasks=[calls.SLEEPER] * 2).startswith("limit_exceeded")
    assert alice.call("run_start", argv=["true"], wait_s=30)["success"]
    alice.call("batch_stop", batch_id=batch["batch_id"])


def test_a_retry_counts_against_the_cap_where_its_batch_is(guarded):
    alice = guarded(CAP, "alice")
    batch = alice.call("batch_start", tasks=[calls.SLEEPER] * 3, workspace="far", wait_s=0)
    ref = {"batch_id": batch["batch_id"]}
    alice.call("batch_stop", **ref)
    run = alice.call("run_start", **calls.SLEEPER, wait_s=0)
    assert alice.refusal("batch_retry", **ref).startswith("limit_exceeded")
    alice.call("run_stop", run_id=run["run_id"])
    alice.call("batch_retry", **ref, wait_s=0)
    assert alice.refusal("run_start", argv=["true"]).startswith("limit_exceeded")
    alice.call("batch_stop", **ref)


@pytest.mark.parametrize("same", [{"name": "n"}, {"idempotency_key": "k"}], ids=str)
def test_a_repeat_at_the_cap_is_answered(guarded, same):
    alice = guarded("[policy]\nmax_unfinished = 1\n", "alice")
    start = calls.SLEEPER | same | {"wait_s": 0}
    run_id = alice.call("run_start", **start)["run_id"]
    assert alice.call("run_start", **start)["run_id"] == run_id
    assert alice.refusal("run_start", argv=["true"], **same).startswith("conflict")
    alice.call("run_stop", run_id=run_id)


def test_starts_that_race_through_two_servers_do_not_pass_the_cap(guarded):
    servers = [guarded(CAP, "alice"), guarded(account="alice")]
    racing = [each.begin("run_start", **calls.SLEEPER, wait_s=0) for each in servers * 6]
    errors = [error for future in racing if (error := future.exception())]
    assert [type(error) for error in errors] == [ToolError] * 9
    assert servers[0].call("target_stop", target="local")["runs_stopped"] == 3


def test_an_account_has_a_cap_by_default_and_the_owner_none(guarded):
    tasks = {"tasks": [calls.SLEEPER] * 1001, "wait_s": 0}
    assert "cap of 1000" in guarded(account="alice").refusal("batch_start", **tasks)
    owner = guarded()
    batch_id = owner.call("batch_start", **tasks)["batch_id"]
    assert owner.call("batch_stop", batch_id=batch_id)["stopped"] == 1001
