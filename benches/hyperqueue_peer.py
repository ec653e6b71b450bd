"""Times batches on HyperQueue, one for each line of input. Its server listens on every address, so
`peers.hyperqueue` runs this in a network namespace that has only loopback."""

import json
import os
import socket
import subprocess
import sys
import time

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig


def seconds_for(argv, count, at_once):
    with LocalCluster(worker_config=WorkerConfig(cores=at_once)) as cluster:
        client = cluster.client()
        began = time.perf_counter()
        job = Job()
        tasks = [job.program(argv, stdout=None, stderr=None) for _ in range(count)]
        # Its own wait polls once a second, so a last task says when the others are done.
        job.program(["sh", "-c", "echo > done"], deps=tasks, stdout=None, stderr=None)
        submitted = client.submit(job)
        with open("done") as done:
            done.read()
        seconds = time.perf_counter() - began

        assert client.wait_for_jobs([submitted])
    return seconds


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    socket.sethostname("localhost")
    os.mkfifo("done")
    # HyperQueue prints tables of its own.
    with open(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        for line in sys.stdin:
            print(json.dumps(seconds_for(*json.loads(line))), file=answers, flush=True)
