"""The environment is deleted under a live host, as `uvx` and `pipx` do."""

import shutil

from support.hosts import command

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
