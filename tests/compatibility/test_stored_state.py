"""What each released format stored must open whole. Never rewrite a fixture: add one."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

import runward
from support import RUNWARD
from support.mcp_client import serve

HERE = Path(__file__).parent


@pytest.fixture(params=sorted(path.stem for path in HERE.glob("format-*.json")))
def recorded(request, home):
    shutil.copytree(HERE / request.param, home)
    return json.loads((HERE / f"{request.param}.json").read_text())


def is_batch(work_id):
    return work_id.startswith("b-") and "/" not in work_id


def test_every_status_and_all_output_read_as_they_did(recorded, sup):
    for work_id, then in recorded.items():
        work = sup.get_batch(work_id) if is_batch(work_id) else sup.get(work_id)
        assert then["status"].items() <= work.status().to_json().items()
        for stream in () if is_batch(work_id) else ("stdout", "stderr"):
            assert (
                work.output(stream, partial=True).decode(errors="surrogateescape") == then[stream]
            )


def test_listings_names_screens_and_the_limit_are_kept(recorded, sup):
    listed = {status.id for status in sup.list() + sup.list_batches()}
    assert listed == {work_id for work_id in recorded if "/" not in work_id}
    assert sup.get("named").status().exit_code == 3
    (terminal,) = (status for status in sup.list() if status.stdin == "pty")
    assert sup.get(terminal.id).read(view="screen").stdout.splitlines()[1] == "  screen"
    assert sup.max_running() == 5


def test_a_stored_key_still_stands_for_its_request(recorded, sup):
    command = "echo out; echo err >&2; exit 3"
    again = sup.start(command=command, cwd="/", name="named", idempotency_key="key")
    assert again.id in recorded
    with pytest.raises(runward.ConflictError):
        sup.start(["true"], idempotency_key="key")


def test_a_stored_batch_can_be_retried(recorded, sup):
    (failed,) = (status for status in sup.list_batches() if status.outcome == "failed")
    batch = sup.get_batch(failed.id)
    batch.retry()
    assert batch.wait().round == failed.round + 1
    for task in batch.results():
        then = recorded[task.id]["status"]
        assert (task.attempt == then["attempt"]) == then["success"]


def test_the_audit_log_is_still_read(recorded):
    entries = json.loads(subprocess.check_output([RUNWARD, "audit", "--json"]))
    assert [entry["decision"] for entry in entries] == ["allow", "deny"]


@pytest.mark.parametrize("settings", sorted(HERE.glob("settings-*.toml")), ids=lambda p: p.stem)
def test_settings_still_mean_what_they_did(settings, home):
    home.mkdir()
    shutil.copy(settings, home / "config.toml")
    with serve() as client:
        assert "deadline_at" in client.call("run_start", argv=["true"], cwd="/")
        assert client.refusal("run_start", command="true").startswith("denied")
        assert client.refusal("run_start", argv=["false"]).startswith("approval_required")
