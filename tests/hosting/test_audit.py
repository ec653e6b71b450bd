import json
import stat
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from hosting import calls, owner
from runward.guard.audit import FILES, AuditLog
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


def test_the_log_is_bounded_and_keeps_the_newest(home):
    log = AuditLog(str(home), file_bytes=10_000)
    for number in range(100):
        log.write(number=number, command="x" * 1_000_000)
    files = list((home / "guard").glob("audit*.jsonl"))
    assert len(files) == FILES
    assert all(file.stat().st_size <= 10_000 for file in files)
    numbers = [entry["number"] for entry in log.read()]
    assert numbers == list(range(100 - len(numbers), 100))


def test_writers_at_once_lose_nothing_across_a_rotation(home):
    def write(number):
        AuditLog(str(home), file_bytes=10_000).write(number=number)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(400)))
    assert sorted(entry["number"] for entry in owner.audit()) == list(range(400))


def test_a_torn_line_spoils_no_other(home):
    log = AuditLog(str(home))
    log.write(number=1)
    with open(log.paths[0], "ab") as file:
        file.write(b'{"number": \xff')
    log.write(number=2)
    assert [entry["number"] for entry in owner.audit()] == [1, 2]


def test_reading_an_absent_log_makes_nothing(home):
    assert (owner.audit(), owner.waiting(), home.exists()) == ([], [], False)
