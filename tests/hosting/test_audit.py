import json
import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from hosting import calls, owner
from runward import StorageError
from runward._guard.audit import MAX_ENTRY_BYTES, MAX_FILES, MIN_FILES, AuditLog
from support.issuer import READ

POLICY = """
[policy]
rules = [{ decision = "ask", program = "id" }, { decision = "deny", program = "false" }]
"""


def test_an_entry_says_who_what_when_the_decision_and_the_run(guarded, tmp_path):
    client = guarded(account="alice")
    run = client.call("run_start", argv=["echo", "two words"], workspace="w", wait_s=30)
    client.call("run_poll", run_id=run["run_id"])
    client.call("run_stop", run_id=run["run_id"])
    start, stop = owner.audit()
    assert abs(datetime.now(UTC) - datetime.fromisoformat(start.pop("at"))).total_seconds() < 60
    assert start == {
        "format": 1,
        "account": "alice",
        "client": "tests",
        "tool": "run_start",
        "operation": "start",
        "target": "local",
        "workspace": "w",
        "decision": "allow",
        "reason": "the default is allow",
        "id": run["run_id"],
        "command": "echo 'two words'",
        "cwd": str(tmp_path),
    }
    assert (stop["operation"], stop["id"], stop["workspace"]) == ("stop", run["run_id"], "w")


def test_every_decision_is_logged_and_can_be_picked_out(guarded):
    alice, bob = guarded(POLICY, "alice"), guarded(account="bob")
    bob.refusal("run_start", argv=["false"])
    bob.refusal("run_start", argv=["true"], target="elsewhere")
    start = {"argv": ["id"], "idempotency_key": "k", "wait_s": 30}
    owner.approve(held := alice.refusal("run_start", **start))
    run_id = alice.call("run_start", **start)["run_id"]
    alice.refusal("run_input", run_id=run_id, signal="SIGINT")

    def decisions(*arguments):
        return " ".join(entry["decision"] for entry in owner.audit(*arguments))

    assert decisions() == "deny deny ask approved allow allow failed"
    assert decisions("--account", "bob") == decisions("--decision", "deny") == "deny deny"
    assert decisions(owner.approval_id(held)) == "ask approved allow"
    assert decisions(run_id) == "allow allow failed"
    assert decisions("-n", "1") == "failed"


def test_a_repeated_name_is_logged_under_the_run_that_it_found(guarded):
    client = guarded()
    ids = {client.call("run_start", **calls.SLEEPER, name="n", wait_s=0)["run_id"] for _ in "12"}
    client.call("run_stop", run_id="n")
    assert [each["decision"] for each in owner.audit(*ids)] == ["allow", "repeated", "allow"]


def test_no_value_of_a_variable_and_no_input_is_logged(guarded, home):
    client = guarded(POLICY)
    secrets = {"env": {"KEY": "hunter2"}, "input": "hunter2"}
    run = client.call("run_start", **calls.LISTENER, **secrets)["run_id"]
    client.call("run_input", run_id=run, text="hunter2", keys=list("hunter2"), wait_s=0)
    client.call("batch_start", tasks=[{"argv": ["true"]} | secrets], **secrets, wait_s=30)
    for program in ("id", "false"):
        assert "hunter2" not in client.refusal("run_start", argv=[program], **secrets)
    client.call("run_stop", run_id=run)
    start, typed, *_ = owner.audit()
    assert (start["env_names"], start["input_bytes"], typed["keys"]) == (["KEY"], 7, 7)
    assert "hunter2" not in (home / "guard" / "audit.jsonl").read_text()
    for path in (home / "guard").rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


def test_refused_tokens_are_logged_without_them_and_cannot_flood_it(oauth, token, monkeypatch):
    monkeypatch.setenv("RUNWARD_HOME", str(oauth.home))
    expired, reader, before = token(exp=1), token(scope=READ), len(owner.audit())
    for _ in range(20):
        oauth.post(expired, "tools/list")
    oauth.post_call(reader, "run_start", {"argv": ["true"]})
    entries = owner.audit()
    assert len(entries) <= before + 2
    assert any(entry.get("address") == "127.0.0.1" for entry in entries)
    assert (entries[-1]["tool"], entries[-1]["decision"]) == ("run_start", "deny")
    assert not any(each.split(".")[2] in json.dumps(entries) for each in (expired, reader))


def test_the_table_cannot_act_on_a_terminal(guarded):
    guarded().call("run_start", argv=["true", "\x1b[2J\nforged line"], wait_s=30)
    _, row = owner.command("audit").stdout.splitlines()
    assert row.endswith(r"true '\x1b[2J\nforged line'")


def test_what_cannot_be_logged_is_not_started_but_can_be_stopped(guarded, sup, home, marker):
    run = sup.start(["sleep", "50"])
    (home / "guard" / "audit.jsonl").mkdir(parents=True)
    client = guarded()
    assert client.refusal("run_start", argv=["touch", str(marker)]).startswith("storage: ")
    assert client.call("run_stop", run_id=run.id)["outcome"] == "stopped"
    assert not marker.exists()


def files_of(home):
    return list((home / "guard").glob("audit*.jsonl"))


def backdate(home, days):
    for file in files_of(home):
        os.utime(file, (time.time() - days * 86_400,) * 2)


def test_long_paths_are_clipped(guarded, home, tmp_path):
    paths = [str(tmp_path.joinpath(*["x" * 200] * 15, str(number))) for number in range(50)]
    for path in paths:
        os.makedirs(path)
    start = {"argv": ["false"], "cwd": paths[0], "sandbox": True, "writable": paths}
    refusal = guarded(POLICY).refusal("run_start", **start)
    assert refusal.startswith("denied: "), refusal
    [entry] = owner.audit()
    assert "/xxx" in entry["writable"][0] and entry["writable"][1] == "[49 more items]"
    assert (home / "guard" / "audit.jsonl").stat().st_size < 5000


def test_whatever_would_widen_a_sandbox_is_recorded(guarded, tmp_path):
    (project := tmp_path / "project").mkdir()
    wider = {"readable": [str(project)], "allow_hosts": ["example.com"]}
    wider |= {"allow_ports": [5432], "pass_env": ["TOKEN"]}
    start = {"argv": ["false"], "cwd": str(project), "sandbox": True}
    refusal = guarded(POLICY).refusal("run_start", **start, **wider)
    assert refusal.startswith("denied: "), refusal
    [entry] = owner.audit()
    assert {name: entry[name] for name in wider} == wider


def test_no_entry_is_over_its_size(home):
    log, text = AuditLog(str(home)), "😀" * 5000
    log.write(command=text, cwd=text, writable=[text] * 50, env_names=[""] * 9999, id="r-1")
    [entry] = log.read()
    assert os.path.getsize(log.path) <= MAX_ENTRY_BYTES
    assert entry["id"] == "r-1" and entry["command"].endswith(" more characters]")


def test_a_flood_evicts_nothing_recent_and_the_log_stays_bounded(home):
    log = AuditLog(str(home), file_bytes=100)
    for number in range(MAX_FILES):
        log.write(number=number)
    with pytest.raises(StorageError, match="full of entries that are under a day old"):
        log.write(number=MAX_FILES)
    assert [entry["number"] for entry in log.read()] == list(range(MAX_FILES))

    backdate(home, days=2)
    log.write(number=MAX_FILES)
    assert [entry["number"] for entry in log.read()] == list(range(1, MAX_FILES + 1))

    backdate(home, days=15)
    log.write(number=MAX_FILES + 1)
    assert len(files_of(home)) == MIN_FILES
    assert [entry["number"] for entry in log.read()][-1] == MAX_FILES + 1


def test_writers_at_once_lose_nothing_across_a_rotation(home):
    def write(number):
        AuditLog(str(home), file_bytes=10_000).write(number=number)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(400)))
    assert sorted(entry["number"] for entry in owner.audit()) == list(range(400))


def test_a_torn_line_spoils_no_other(home):
    log = AuditLog(str(home))
    log.write(number=1)
    with open(log.path, "ab") as file:
        file.write(b'{"number": \xff')
    log.write(number=2)
    assert [entry["number"] for entry in owner.audit()] == [1, 2]


def test_reading_an_absent_log_makes_nothing(home):
    assert (owner.audit(), owner.waiting(), home.exists()) == ([], [], False)
