"""The package's files are replaced under live runs, as `pip install --upgrade` does."""

import shutil

import runward
from support.trees import await_sleepers, gated, survivors

OLD_HOST = """
def attempt():
    try:
        return sup.run(["true"]).outcome
    except runward.Error as error:
        return error
server = sup.start("setsid sleep 30 & sleep 30", shell=True)
suite = sup.start(sys.argv[1] + "; echo done; exit 7", shell=True)
batch = sup.start_batch([{"command": sys.argv[1]}] + [{"argv": ["true"], "depends_on": [0]}] * 9)
print(server.id, suite.id, batch.id)
sys.stdin.readline()
print(attempt())
sup.close()
print(attempt())
"""


def test_work_begun_before_an_upgrade_is_finished_after_it(copy):
    with copy.python(OLD_HOST, gated(copy.scratch / "go")) as host:
        server, suite, batch = host.stdout.readline().split()
        shutil.rmtree(copy.package)
        (copy.scratch / "go").touch()
        with runward.Supervisor(copy.home) as sup:
            # Its keeper has to start another runner while there is no executable to be found.
            assert sup.get_batch(batch).wait().succeeded == 10
            copy.install()
            assert (sup.get(suite).wait().exit_code, sup.get(suite).output()) == (7, b"done\n")
            tree = await_sleepers(sup.get(server), 2)
            assert (sup.get(server).stop().acknowledged, survivors(tree)) == (True, [])
        assert host.communicate("\n")[0] == "exited\nexited\n"


def test_a_keeper_of_another_version_refuses_its_client_and_says_what_to_do(copy):
    runner = copy.package / "runward-runner"
    # What the new executable would see of an old host.
    runner.rename(copy.package / "newer")
    older = """site=$(printf %s "$2" | sed 's/"version":"/&0./')"""
    newer = f'exec -a "$0" {copy.package}/newer "$1" "$site"'
    runner.write_text(f"#!/bin/bash\n{older}\n{newer}\n")
    runner.chmod(0o755)
    script = "try: sup.start(['true'])\nexcept runward.UnsupportedError as error: print(error)"
    with copy.python(script) as host:
        assert "Restart this process" in host.stdout.read()
