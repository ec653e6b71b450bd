"""Compares what runward reports with the evidence of the programs, callers and fault injector.

It lists the store's directories itself and has no knowledge of how runward reaches an answer.
"""

import contextlib
import json
from collections import Counter, defaultdict

import runward
from soak.client import digest

#: A client's keeper, four runners, and on the fallback the two ends of the owner's pipe.
CLIENT_DESCRIPTORS = 7
#: A batch's keeper with six runners, or a runner with a run, needs about 20.
SUPERVISOR_DESCRIPTORS = 40


def read_entries(path):
    entries = []
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError):
            entries.append(json.loads(line))
    return entries


class Checker:
    def __init__(self, directory):
        self.home = directory / "home"
        self.sup = runward.Supervisor(self.home)
        self.findings = defaultdict(list)
        self.outcomes = Counter()
        self.diary = read_entries(directory / "diary")
        self.faults = read_entries(directory / "faults")
        lines = (line.split() for line in (directory / "witness").read_text().splitlines())
        self.witnessed = Counter((event, token) for event, token in lines)
        kills = [fault for fault in self.faults if fault.get("signal") == "SIGKILL"]
        self.killed = {(fault["role"], fault["pid"]) for fault in kills}
        self.bereaved = {fault["batch"] for fault in kills}
        self.stops = set(self.told("stopping"))
        self.retries = Counter(self.told("retrying"))
        self.intents = {entry["starting"][2]: entry for entry in self.diary if "starting" in entry}

    def told(self, key):
        return [entry[key] for entry in self.diary if key in entry]

    def expect(self, holds, kind, detail):
        if not holds:
            self.findings[kind].append(detail)

    def stored(self):
        for record in (self.home / "runs").glob("*.jsonl"):
            # A runner that was killed as it made the file has left it empty.
            with contextlib.suppress(runward.NotFoundError):
                yield self.sup.get(record.stem).status()
        for journal in (self.home / "batches").glob("*/journal.jsonl"):
            batch = self.sup.get_batch(journal.parent.name)
            status, tasks = batch.status(), list(batch.results())
            self.expect(status.state == "finished", "stuck", batch.id)
            counts = [status.queued, status.running, status.succeeded]
            counts += [status.failed, status.stopped, status.skipped, status.lost]
            is_true = sum(counts) == status.total == len(tasks)
            is_true &= status.succeeded == sum(task.success for task in tasks)
            is_true &= status.lost == sum(task.outcome == "lost" for task in tasks)
            self.expect(is_true, "wrong status", f"the counts of {status}")
            yield from tasks

    def check(self):
        """Returns what is wrong, by kind."""
        statuses = {status.run_id: status for status in self.stored()}
        owners = Counter(status.argv[2] for status in statuses.values())
        for status in statuses.values():
            self.check_status(status)
            self.expect(owners[status.argv[2]] == 1, "run twice", f"{status.run_id} has a twin")
        for event, token in self.witnessed:
            self.expect(event != "signalled", "stranger signalled", f"bystander {token}")
            self.expect(event != "inherited", "leaked descriptor", f"into program {token}")
            self.expect(event != "started" or owners[token], "lost result", f"program {token}")
        known = statuses.keys() | {name.partition("/")[0] for name in statuses}
        for work_id in self.told("started"):
            self.expect(work_id in known, "lost result", work_id)
        for sighting in (entry for entry in self.diary if "saw" in entry):
            self.check_sighting(sighting, statuses.get(sighting["saw"]))
        self.check_hosts()
        return dict(self.findings)

    def check_status(self, status):
        _, _, token, kind, code = status.argv
        batch_id = status.run_id.rpartition("/")[0]
        starts = self.witnessed["started", token]
        self.outcomes[str(status.outcome)] += 1
        self.expect(status.state == "finished", "stuck", status.run_id)
        self.expect(starts <= status.attempt <= 1 + self.retries[batch_id], "run twice", status)
        outlived = self.witnessed["expired", token] and status.attempt == 1
        self.expect(not (outlived and status.tree_clean), "survivor", status)
        self.expect(status.outcome != "killed", "stranger signalled", status)
        intent = self.intents.get(token, {"fields": {}})
        is_owned = intent["fields"].get("lifetime") == "owner"
        match status.outcome:
            case "exited":
                is_true = starts and kind not in ("tree", "stubborn")
                is_true = is_true and status.exit_code == int(code)
                is_true = is_true and self.sup.get(status.run_id).output() == f"{token}\n".encode()
            case "stopped":
                is_true = (batch_id or status.run_id) in self.stops or is_owned
            case "timeout":
                is_true = status.ended_at >= status.deadline_at
            case "lost":
                is_true = ("runner", status.runner_pid) in self.killed or batch_id in self.bereaved
            case _:
                is_true = status.outcome is None
        self.expect(is_true, "wrong status", status)

    def check_sighting(self, sighting, status):
        # Only the death of both a runner and its keeper may leave a tree, and it must be said.
        may_remain = sighting["lost"] and not sighting["tree_clean"]
        may_remain |= sighting["attempt"] > 1 and sighting["saw"].partition("/")[0] in self.bereaved
        self.expect(may_remain or not sighting["alive"], "survivor", sighting)
        if status and (status.attempt == sighting["attempt"] or sighting["success"]):
            self.expect(digest(status) == sighting["digest"], "changed status", (sighting, status))

    def check_hosts(self):
        for detail in self.told("stuck"):
            self.expect(False, "stuck", detail)
        for detail in self.told("error"):
            self.expect(False, "refused call", detail)
        for count in self.told("leaked"):
            self.expect(count <= 0, "leaked descriptor", f"{count} in a closed client")
        most = max(self.told("holding"), default=0)
        self.expect(most <= CLIENT_DESCRIPTORS, "leaked descriptor", f"{most} in a client")
        for note in self.faults:
            held = note.get("descriptors", 0)
            self.expect(held <= SUPERVISOR_DESCRIPTORS, "leaked descriptor", note)
            self.expect("bystander" not in note, "stranger signalled", note)
            self.expect("client" not in note, "refused call", note)
            self.expect("remains" not in note, "stuck", note)
