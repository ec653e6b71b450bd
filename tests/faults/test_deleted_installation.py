"""The environment is deleted under a live host, as `uvx` and `pipx` do."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from support.hosts import command
from support.mcp_client import serve

HOST = """
print(sup.start(["sleep", "30"], lifetime="owner").id)
sys.stdin.readline()
with runward.Supervisor() as another:
    print(another.run(["echo", "run"]).stdout.decode().strip())
batch = sup.start_batch([["true"]] * 20)
print(batch.wait().succeeded)
"""


def test_runs_and_batches_still_start_and_doctor_says_what_happened(copy):
    with copy.python(HOST) as host:
        run_id = host.stdout.readline().strip()
        shutil.rmtree(copy.package)
        report = command([], "doctor", RUNWARD_HOME=str(copy.home))
        assert host.communicate("\n")[0] == "run\n20\n"
    assert f"the installation that started {run_id} has been deleted" in report


def test_a_host_that_has_only_imported_runward_can_still_start_work(copy):
    script = f"""
import runward, shutil
assert runward.__file__.startswith({str(copy.package)!r})
shutil.rmtree({str(copy.package)!r})
assert runward.Supervisor().run(["true"]).success
"""
    environment = os.environ | {"PYTHONPATH": str(copy.root)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=50)


def test_an_mcp_server_still_starts_runs_and_batches(copy):
    with serve(env={"PYTHONPATH": str(copy.root)}) as client:
        assert str(copy.package) in Path(f"/proc/{client.pid}/maps").read_text()
        # The server answers a greeting while it is still loading, and a call only afterwards.
        assert "run_strat" in client.refusal("run_strat")
        shutil.rmtree(copy.package)
        assert client.call("run_start", argv=["echo", "run"], wait_s=30)["stdout"] == "run\n"
        tasks = [{"argv": ["true"]}] * 3
        assert client.call("batch_start", tasks=tasks, wait_s=30)["succeeded"] == 3
