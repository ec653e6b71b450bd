"""Starting a server takes over a second, so most tests share one for each era."""

import itertools

import pytest

import runward
from support import processes
from support.mcp_client import ERAS, serve

_numbers = itertools.count()


@pytest.fixture(params=ERAS)
def era(request):
    return request.param


@pytest.fixture(scope="package")
def servers(tmp_path_factory):
    """By era: a client of a server with every tool set, and the server's state directory."""
    homes = {era: tmp_path_factory.mktemp(era) / "home" for era in ERAS}
    spared = processes.descendants()

    def server(era):
        env = {"RUNWARD_HOME": str(homes[era]), "RUNWARD_FORCE_FALLBACK": "0", "PAGER": "less"}
        return serve("--tools", "all", era=era, env=env, cwd=homes[era].parent)

    with server("legacy") as legacy, server("auto") as auto:
        for client in (legacy, auto):
            # Its keeper is then as old as the server, and no test is blamed for it.
            assert client.call("run_start", argv=["true"], wait_s=30)["success"]
        yield {"legacy": (legacy, homes["legacy"]), "auto": (auto, homes["auto"])}
    assert processes.end_leaks(spared) == []


@pytest.fixture
def workspace():
    """For tests that list, limit or name things."""
    return f"workspace{next(_numbers)}"


@pytest.fixture
def client(servers, era, workspace, home, monkeypatch):
    """The shared client. `sup` and child processes see its runs, and none may be left going."""
    client, shared_home = servers[era]
    monkeypatch.setenv("RUNWARD_HOME", str(shared_home))
    yield client
    left = []
    for name in ("default", workspace):
        with runward.Supervisor(workspace=name) as sup:
            left += [sup.get(status.id) for status in sup.list(state="unfinished")]
            left += [sup.get_batch(status.id) for status in sup.list_batches(state="unfinished")]
            for work in left:
                work.stop(kill_after_s=0)
    # The next test is not to hear of this one's endings.
    while "also_ended" in client.call("target_list"):
        pass
    assert left == []


@pytest.fixture
def sup(client, workspace):
    """Python's view of the test's workspace on the shared server."""
    with runward.Supervisor(workspace=workspace) as supervisor:
        yield supervisor
