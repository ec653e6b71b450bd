import pytest

from support import processes
from support.ray_cluster import RayCluster
from targets.ray.work import Traces


def pytest_collection_modifyitems(items):
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(240))


@pytest.fixture(scope="package")
def cluster():
    """A head and one more node, each with a CPU. Tests leave them as they find them."""
    spared = processes.descendants()
    with RayCluster(1, 1) as started:
        yield started
    assert processes.end_leaks(spared, patience_s=30) == []


@pytest.fixture
def target(cluster, home):
    return cluster.allow(home)


@pytest.fixture
def traces(tmp_path):
    made = Traces(tmp_path)
    yield made
    made.gate.touch()
