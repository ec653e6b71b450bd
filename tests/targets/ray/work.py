"""Tasks that leave a trace of every time that they ran."""

from collections import Counter

from support import eventually, processes


class Traces:
    def __init__(self, directory):
        self._file, self.gate = directory / "ran", directory / "gate"
        self._file.touch()

    def quick(self, count):
        return [{"command": f"echo {n} $$ >>'{self._file}'"} for n in range(count)]

    def held(self, count, prefix=""):
        """Each has a child in a session of its own, and waits until the gate is opened."""
        wait = f"for _ in $(seq 1500); do [ -e '{self.gate}' ] && break; sleep .1; done"
        # On Ray a task lasts until its leftovers have gone, so it ends its own child.
        wait += "; kill $!"
        return [
            {"command": f"setsid sleep 150 & echo {prefix}{n} $$ $! >>'{self._file}'; {wait}"}
            for n in range(count)
        ]

    def _lines(self):
        return [line.split() for line in self._file.read_text().splitlines()]

    def runs(self):
        """How often each task has begun."""
        return Counter(name for name, *_ in self._lines())

    def await_runs(self, count):
        eventually(lambda: self.runs().total() >= count, 90)

    def survivors(self, name=None):
        pids = [pid for each, *pids in self._lines() if name in (None, each) for pid in pids]
        ours = processes.descendants()
        return [pid for pid in map(int, pids) if pid in ours]


def await_running(batch, count):
    """Waits until the coordinator has recorded that so many tasks are running."""
    eventually(lambda: batch.status().running == count, 90)
