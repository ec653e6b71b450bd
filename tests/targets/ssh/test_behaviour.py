from targets.behaviour import BatchBehaviour, RunBehaviour
from targets.open_behaviour import OpenBehaviour, SharingBehaviour


class TestRuns(RunBehaviour):
    pass


class TestOpenBatches(OpenBehaviour, SharingBehaviour):
    pass


class TestBatches(BatchBehaviour):
    pass
