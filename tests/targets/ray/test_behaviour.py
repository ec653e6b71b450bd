from targets.behaviour import BatchBehaviour
from targets.open_behaviour import OpenBehaviour


class TestOpenBatches(OpenBehaviour):
    pass


class TestBatches(BatchBehaviour):
    pass
