"""What is synced, and in what order with the writes, the spawn and the answer.

`make test-machines` shows with real power cuts that this order is enough.
"""

import errno
import itertools
import json
import re

import pytest

from support import eventually, processes
from support.hosts import failing, printed
from support.programs import require

KINDS = {"pwrite64": "write", "fdatasync": "sync", "fsync": "sync", "execve": "exec"}
KINDS |= {"renameat": "rename", "renameat2": "rename", "unlinkat": "unlink"}
PRELUDE = "mark = lambda word: os.access(f'/mark/{word}', 0)\n"


class Trace(list):
    """Calls as in "sync claims/#", where # is an id or a number. `times` says when each came."""

    def between(self, first, last):
        return self[self.index(f"mark {first}") : self.index(f"mark {last}")]


@pytest.fixture
def trace(home, tmp_path):
    """Runs a host's code under strace. The code can `mark` a moment with a word."""

    def run(code):
        log = tmp_path / "trace"
        calls = "/^(p?write(64)?|f(data)?sync|syncfs|execve|rename.*|unlink.*|f?access.*)$"
        strace = [require("strace"), "-f", "-y", "-ttt", "-s0", "--seccomp-bpf", "-e", calls]
        printed([*strace, "-o", log], PRELUDE + code)

        found = Trace()
        found.times = []
        for at, call, rest in re.findall(r"(?m)^\d+ +([\d.]+) (\w+)\((.*)", log.read_text()):
            kind = KINDS.get(call, call)
            if mark := re.search(r'"/mark/(\w+)"', rest):
                found.append(f"mark {mark[1]}")
            elif kind == "exec":
                found.append("exec " + re.match(r'"(?:.*?/)?([^/"]*)"', rest)[1])
            elif paths := re.findall(rf'{re.escape(str(home))}/?([^">]*)', rest):
                found.append(f"{kind} " + re.sub(r"[rb]-\w{12}|[0-9a-f-]{6,}|\d+", "#", paths[-1]))
            elif "sync" in kind:
                found.append(f"sync {rest}")
            found.times += [float(at)] * (len(found) - len(found.times))
        return found

    return run


def syncs(calls):
    return [call.removeprefix("sync ") for call in calls if call.startswith("sync")]


def assert_in_order(calls, *expected):
    rest = iter(calls)
    assert [call for call in expected if call not in rest] == [], calls


def test_work_with_no_key_syncs_nothing(trace):
    calls = trace("""
sup.run(["echo", "a"])
sup.run("cd /; export A=1", shell=True, session="main")
sup.start(["sleep", "30"], name="server", port="auto").stop()
sup.list(), sup.prune()
""")
    assert {"write runs/#.jsonl", "write claims/#", "exec sleep"} <= set(calls)
    assert syncs(calls) == []


def test_a_key_and_its_run_are_synced_before_the_spawn(trace):
    calls = trace('sup.run(["/bin/true"], idempotency_key="k")')
    for file in ("claims/#", "runs/#.jsonl", "workspaces/default/runs/#"):
        directory = file.rpartition("/")[0]
        assert_in_order(calls, f"write {file}", f"sync {file}", f"sync {directory}", "exec true")
    assert syncs(calls[calls.index("exec true") :]) == []


def test_a_key_that_finds_a_run_by_its_name_syncs_that_run(trace):
    calls = trace("""
run = sup.start(["sleep", "30"], name="server")
mark("asked")
assert sup.start(["sleep", "30"], name="server", idempotency_key="k").id == run.id
mark("answered")
run.stop()
""")
    assert {"claims/#", "runs/#.jsonl"} <= set(syncs(calls.between("asked", "answered")))


def test_a_keyed_stop_is_sent_before_its_sync_and_answered_after_it(trace):
    calls = trace("""
sup.start(["sleep", "30"]).stop(idempotency_key="k")
mark("answered")
""")
    order = ["write claims/#", "write live/#/#.control", "sync runs/#.jsonl", "sync claims/#"]
    assert_in_order(calls, *order, "sync claims", "mark answered")


def test_a_batch_is_whole_on_the_disk_before_it_is_visible(trace):
    calls = trace("""
batch = sup.start_batch([["/bin/true"]], env={"A": "1"}, name="n", idempotency_key="k")
mark("answered")
batch.wait()
""")
    visible = calls.index("rename batches/#/journal.jsonl")
    files = ["batches/#/plan.jsonl", "batches/#/secrets.jsonl", "batches/#/journal.new"]
    assert {*files, "workspaces/default/batches/#", "claims"} <= set(syncs(calls[:visible]))
    assert syncs(calls[:visible]).count("claims/#") == 2
    assert_in_order(calls[visible:], "sync batches/#", "mark answered")
    assert_in_order(calls[visible:], "sync batches/#", "exec true")

    # Its results are what makes its secrets needless.
    ending = ["exec true", "sync batches/#/journal.jsonl", "unlink batches/#/secrets.jsonl"]
    assert_in_order(calls, *ending)


def test_added_tasks_are_synced_before_their_line_and_the_line_before_the_answer(trace):
    calls = trace("""
batch = sup.start_batch([], open=True)
mark("asked")
batch.add([{"argv": ["true"], "env": {"A": "1"}}], close=True)
mark("answered")
batch.wait()
""")
    files = [f"batches/#/{name}.jsonl" for name in ("secrets", "plan", "journal")]
    order = [f"{call} {file}" for file in files for call in ("write", "sync")]
    assert_in_order(calls.between("asked", "answered"), *order)


def test_a_retry_is_synced_before_a_task_runs_again(trace):
    calls = trace("""
batch = sup.start_batch([["/bin/false"]])
batch.wait()
mark("asked")
batch.retry(idempotency_key="k")
batch.wait()
mark("ended")
""")
    journal = "batches/#/journal.jsonl"
    order = ["write claims/#", f"write {journal}", f"sync {journal}", "sync claims/#", "exec false"]
    assert_in_order(calls.between("asked", "ended"), *order)


def test_results_and_output_are_synced_once_a_second_and_never_for_a_task(trace):
    calls = trace("""
batch = sup.start_batch([["sh", "-c", "echo a; sleep .05"]] * 50, concurrency=1)
mark("started")
batch.task(49).wait()
mark("ended")
batch.wait()
""")
    running = range(calls.index("mark started"), calls.index("mark ended"))
    times = [calls.times[at] for at in running if calls[at] == "sync batches/#/journal.jsonl"]
    # The last may be the one that closes the batch.
    gaps = [later - earlier for earlier, later in itertools.pairwise(times[:-1])]
    assert len(times) >= 2 and all(gap > 0.5 for gap in gaps), times

    output = "batches/#/output/#.#.stdout"
    assert output in syncs(calls.between("started", "ended"))
    assert calls[::-1].index(f"sync {output}") < calls[::-1].index(f"write {output}")


def test_a_batch_that_falls_idle_syncs_its_last_result_and_then_makes_no_wake_ups(trace):
    calls = trace("""
batch = sup.start_batch([["/bin/true"], ["sleep", "30"]], concurrency=1)
batch.task(0).wait()
keeper = f"/proc/{batch.status().keeper_pid}"
def switches():
    return open(f"{keeper}/status").read().partition("voluntary_ctxt")[2]

for _ in range(10):
    before = switches()
    time.sleep(1.3)
    if switches() == before:
        break
assert (switches(), len(os.listdir(f"{keeper}/task"))) == (before, 1)
mark("idle")
batch.stop()
""")
    journal = "batches/#/journal.jsonl"
    assert_in_order(calls, "exec true", f"write {journal}", f"sync {journal}", "mark idle")


def test_a_runner_whose_keeper_has_died_syncs_its_own_result(trace):
    calls = trace("""
batch = sup.start_batch([["sleep", "30"]])
while not batch.task(0).status().pid:
    time.sleep(0.01)
import select, signal
keeper = os.pidfd_open(batch.status().keeper_pid)
signal.pidfd_send_signal(keeper, signal.SIGKILL)
# A keeper that is in a sync dies only when the sync has ended.
select.select([keeper], [], [])
batch.task(0).signal("SIGTERM")
batch.wait()
""")
    assert [call for call in calls if "journal" in call][-1] == "sync batches/#/journal.jsonl"


def test_an_approval_a_rule_and_their_audit_entries_are_synced_before_the_answer(trace):
    calls = trace("""
from runward._guard.always import Offer, add_rule
from runward._guard.approvals import Approvals
from runward._guard.audit import AuditLog

home = os.environ["RUNWARD_HOME"]
approvals, request = Approvals(home), (None, {"command": "true"}, "a test", 60)
approval = approvals.claim(*request)
mark("filed")
approvals.answer(approval, yes=True, by="owner")
mark("approved")
approvals.claim(*request)
mark("used")
add_rule(home, Offer("true", [], "local", "/tmp", [], False))
mark("added")
AuditLog(home).write(operation="start", decision="allow")
mark("logged")
""")
    record, audit = "guard/approvals/#.json", "guard/audit.jsonl"
    order = [f"write {audit}", f"sync {audit}", f"sync {record}.#.new", f"rename {record}"]
    assert_in_order(calls.between("filed", "approved"), *order, "sync guard/approvals")
    assert_in_order(calls.between("approved", "used"), f"unlink {record}", "sync guard/approvals")
    order = ["sync config.toml.#.new", "rename config.toml", "sync ", f"sync {audit}"]
    assert_in_order(calls.between("used", "added"), *order)

    # An ordinary entry does not wait for the disk, and is synced later or on exit.
    assert_in_order(calls[calls.index("mark added") :], "mark logged", f"sync {audit}")


def test_when_a_sync_fails_nothing_starts_and_the_key_stays_free(sup, tmp_path):
    code = """
errors = []
for start in (sup.start, lambda argv, **key: sup.start_batch([argv], **key)):
    try:
        start(["touch", sys.argv[1]], idempotency_key="k")
    except runward.StorageError as error:
        errors.append(error.message)
print(json.dumps([errors, sup.run(["true"]).success]))
"""
    acted = tmp_path / "acted"
    errors, unkeyed_works = json.loads(printed(failing(errno.EIO, ["fdatasync"]), code, acted))
    eventually(lambda: not processes.descendants())
    assert [error.startswith("cannot sync") for error in errors] == [True, True]
    assert (unkeyed_works, acted.exists(), sup.list_batches()) == (True, False, [])
    assert sup.run(["touch", acted], idempotency_key="k").success and acted.exists()


def test_a_filesystem_that_cannot_sync_still_works():
    code = """
sup.set_max_running(2)
print(sup.run(["true"], idempotency_key="k").success, sup.start_batch([["true"]]).wait().success)
"""
    assert printed(failing(errno.EINVAL, ["fsync", "fdatasync"]), code) == "True True\n"
