"""The policy judges a batch's `preload` as the code that it is."""

import sys

from hosting import owner
from hosting.policies import ASK, rule

TASKS = [{"argv": [sys.executable, "-m", "tabnanny", "absent"]}]
ONLY_THAT_MODULE = rule("allow", program=sys.executable, args=["-m", "tabnanny"])


def test_a_rule_for_some_arguments_does_not_allow_imports(guarded):
    client = guarded(ASK + ONLY_THAT_MODULE)
    assert client.call("batch_start", tasks=TASKS, warm=True, wait_s=30)["state"] == "finished"
    refusal = client.refusal("batch_start", tasks=TASKS, preload=["json"])
    assert refusal.startswith("approval_required") and "for preload" in refusal

    owner.approve(refusal)
    assert client.refusal("batch_start", tasks=TASKS, preload=["csv"]).startswith("approval_")
    assert (
        client.call("batch_start", tasks=TASKS, preload=["json"], wait_s=30)["state"] == "finished"
    )


def test_a_rule_that_denies_inline_code_denies_imports(guarded):
    client = guarded(rule("deny", program=sys.executable, args=["-c"]))
    for tasks in (TASKS, [{"command": f"{sys.executable} main.py"}]):
        refusal = client.refusal("batch_start", tasks=tasks, preload=["json"])
        assert "for preload, rule 1 says deny" in refusal


def test_a_python_that_may_run_anything_may_import(guarded):
    client = guarded(ASK + rule("allow", program=sys.executable))
    assert (
        client.call("batch_start", tasks=TASKS, preload=["json"], wait_s=30)["state"] == "finished"
    )


def test_imports_do_not_get_past_a_ceiling(guarded):
    client = guarded("[policy.ceilings]\nmax_memory_mb = 500\n")
    start = {"tasks": [{"argv": [sys.executable, "-m", "absent"]}], "wait_s": 30}
    assert client.call("batch_start", **start)["state"] == "finished"
    for options in ({"warm": True}, {"preload": ["json"]}):
        refusal = client.refusal("batch_start", **start, **options)
        assert refusal.startswith("approval_required") and "ceiling on max_memory_mb" in refusal

    owner.approve(refusal)
    batch_id = client.call("batch_start", **start, **options)["batch_id"]
    assert client.refusal("batch_retry", batch_id=batch_id).startswith("approval_required")


def test_added_and_retried_tasks_are_judged_with_the_imports(guarded, sup):
    client = guarded(ASK + rule("allow", program=sys.executable, args=["-m", "absent"]))
    tasks = [{"argv": [sys.executable, "-m", "absent"]}]
    opened = client.call("batch_start", tasks=[], open=True, preload=["json"], wait_s=0)["batch_id"]
    assert "for preload" in client.refusal("batch_add", batch_id=opened, tasks=tasks)

    batch = sup.get_batch(opened)
    batch.add(tasks, close=True)
    assert batch.wait(30).failed == 1
    assert client.refusal("batch_retry", batch_id=opened).startswith("approval_required")
