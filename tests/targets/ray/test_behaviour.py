from targets.behaviour import BatchBehaviour


class TestBatches(BatchBehaviour):
    pass
