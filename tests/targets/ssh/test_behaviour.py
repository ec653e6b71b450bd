from targets.behaviour import BatchBehaviour, RunBehaviour


class TestRuns(RunBehaviour):
    pass


class TestBatches(BatchBehaviour):
    pass
