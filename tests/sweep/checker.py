"""Compares what runward says, through its public API, with what the tracer saw happen."""

import os
import signal
from collections import Counter, defaultdict

import runward
from sweep.faults import HARMLESS, IN_PYTHON

COUNTS = ("queued", "running", "succeeded", "failed", "stopped", "skipped", "lost")
#: What may change in a finished status.
UNSETTLED = ("woke_on", "output_pruned")


class Checker:
    def __init__(self, home, tracer):
        self.home, self.tracer = home, tracer
        self.findings = []
        #: The kinds of those that have been made so far.
        self.faults = set()
        #: Each start of a program, in order.
        self.programs = []

        #: The last call that was begun, and the programs that it asked for.
        self.call, self.call_names = "", []
        self.awaits_output = False
        #: The fields that each program was asked for with, and how many runs of it may exist.
        self.requests, self.runs_allowed = {}, Counter()
        #: Ids that callers were given, and those that they asked to have stopped or run again.
        self.given, self.stops, self.retries = set(), set(), Counter()
        #: Programs whose `run` was interrupted.
        self.abandoned = set()
        self.limit = None
        self.is_pruned = self.was_interrupted = False

        #: By id, the last status, and how many retries had been asked for when it was seen.
        self.seen, self.retries_when_seen = {}, {}
        #: The ids of each program.
        self.ids = defaultdict(set)
        self._sup = None

    def report(self, kind, detail):
        if all(kind != known for known, _ in self.findings):
            self.findings.append((kind, detail))

    def expect(self, holds, kind, why, status=None):
        if not holds:
            self.report(kind, f"{why}: {status}" if status else why)

    def killed(self, role):
        return any(p.was_killed and p.role == role for p in self.tracer.processes.values())

    def starts_of(self, name):
        return [program for program in self.programs if program.name == name]

    def tree_of(self, program):
        return [each.pid for each in self.tracer.living() if each.leader is program]

    def is_unsupervised(self, program):
        """With its runner and that runner's keeper both killed, a tree may remain."""
        runner = program.parent
        return runner is None or (runner.was_killed and runner.parent.was_killed)

    def running(self):
        supervised = (each for each in self.programs if not self.is_unsupervised(each))
        return [program for program in supervised if self.tree_of(program)]

    @property
    def disk_failed(self):
        return "full" in self.faults

    # What callers note.

    def calling(self, method, work_id, args, fields):
        self.call, self.call_names = method, []
        self.awaits_output = "until_output" in fields
        if method in ("start", "run"):
            self.request({"argv": args[0], **fields}, method)
        elif method in ("start_batch", "add"):
            for task in args[0]:
                self.request(fields | task, method)
        elif method == "stop":
            self.stops.add(work_id)
        elif method == "retry":
            self.retries[work_id] += 1
        elif method == "restart":
            self.retries[work_id] += 1
            # If it has finished, its request becomes a new run.
            for name, ids in self.ids.items():
                self.runs_allowed[name] += work_id in ids
        elif method == "set_max_running":
            self.limit = args[0]
        elif method == "prune":
            self.is_pruned = True

    def request(self, fields, method):
        name = fields["argv"][1]
        is_repeat = "idempotency_key" in fields and name in self.requests
        self.runs_allowed[name] += not is_repeat
        lifetime = "owner" if method == "run" else None
        self.requests[name] = {"method": method, "lifetime": lifetime} | fields
        self.call_names.append(name)

    def returned(self, work_id, statuses):
        if work_id:
            self.given.add(work_id)
        for status in statuses:
            self.saw(status)

        if self.call in ("run", "wait") and statuses:
            has_ended = statuses[0]["state"] == "finished" or "woke_on" in statuses[0]
            self.expect(has_ended, "wrong status", "a wait ended early", statuses[0])
        was_lost = self.faults.intersection(IN_PYTHON) and not self.was_interrupted
        self.expect(not was_lost, "broken call", f"{self.call} swallowed an interrupt")

    def stopped(self, acknowledged, status):
        is_done = acknowledged and status["state"] == "finished"
        self.expect(is_done, "stuck", "a stop was not acknowledged", status)
        self.look()

    def interrupted(self):
        self.was_interrupted = True
        if self.call != "run":
            self.look()
            return

        (name,) = self.call_names
        self.abandoned.add(name)
        was_kept = any("leftovers_run_id" in status for status in self.look())
        is_gone = not any(map(self.tree_of, self.starts_of(name)))
        self.expect(is_gone or was_kept, "survivor", "an interrupted run goes on")

    def dropped(self, exception):
        self.was_interrupted = True
        self.expect(exception == "KeyboardInterrupt()", "broken call", exception)

    def refused(self, code, message):
        is_fair = self.disk_failed and code == "storage"
        self.expect(is_fair, "broken call", f"{self.call} gave {code}: {message}")

    def surprised(self, line):
        self.expect(not self.faults <= HARMLESS, "wrong status", f"not so: {line}")

    def broke(self, trace):
        self.report("broken call", trace)

    # What the tracer sees.

    def started(self, program):
        name, request = program.name, self.requests.get(program.name, {})
        earlier = self.starts_of(name)
        self.programs.append(program)
        running = self.running()

        self.expect(name not in self.abandoned, "survivor", f"{name} began after its interrupt")
        twins = [each for each in running if each in earlier]
        self.expect(not twins, "run twice", f"{name} began while it was running")
        if request.get("method") in ("start_batch", "add"):
            known = [each for each in earlier if each.ending == 0 and not each.parent.was_killed]
            self.expect(not known, "run twice", f"{name} began again after it had succeeded")
        is_within = self.limit is None or len(running) <= self.limit
        self.expect(is_within, "over the limit", f"{[each.name for each in running]} run together")
        for needed in request.get("depends_on", ()):
            is_met = any(each.ending == 0 for each in self.starts_of(needed))
            self.expect(is_met, "wrong order", f"{name} began before {needed} had succeeded")

        if len(self.ids[name]) >= self.runs_allowed[name]:
            is_over = self.ids[name] and all(map(self.is_final, self.ids[name]))
            self.expect(not is_over, "changed status", f"{name} began after it had read finished")

    def signalling(self, sender, target, number):
        """Returns whether the signal may be sent."""
        what = f"{sender.name} sent {signal.Signals(number).name} to"
        victim = self.tracer.processes.get(abs(target))
        if victim is None:
            is_ours = self.tracer.is_unreported(abs(target))
            self.expect(
                is_ours, "stranger signalled", f"{what} {target}, which is not of this case"
            )
            return is_ours

        # A number stays taken while it is that of a process, dead or not, or of a live one's group.
        is_taken = os.path.exists(f"/proc/{victim.pid}")
        if not is_taken and target < 0:
            is_taken = any(_group_of(each.pid) == -target for each in self.tracer.living())
        if not is_taken:
            # Through a pidfd, a process that has been reaped is None, and never comes here.
            self.report("stranger signalled", f"{what} {victim.name}'s pid after it was reaped")
            return False

        runner = victim.leader and victim.leader.parent
        is_supervised = runner and runner.is_alive and not runner.was_killed
        is_anothers = is_supervised and sender not in (runner, victim)
        is_wrong = number != signal.SIGCONT and (is_anothers or victim.role == "caller")
        self.expect(not is_wrong, "stranger signalled", f"{what} {victim.name}")
        return True

    # What runward says.

    def look(self):
        """Reads every status, as any other process might at this moment."""
        if not self.home.exists():
            return []
        try:
            self._sup = self._sup or runward.Supervisor(self.home)
            statuses = self._sup.list()
            for batch in self._sup.list_batches():
                statuses += [batch, *self._sup.get_batch(batch.id).results()]
        except runward.Error as error:
            was_removed = self.is_pruned and error.code == "not_found"
            self.expect(was_removed, "broken call", f"a reader got {error.code}: {error}")
            return []

        found = [status.to_json() for status in statuses]
        for status in found:
            self.saw(status)

        listed = {status["argv"][1] for status in found if "argv" in status}
        for name in {program.name for program in self.running()} - listed:
            self.report("lost result", f"{name} is running, and is not listed")
        return found

    def retries_of(self, work_id):
        return sum(self.retries[each] for each in {work_id, work_id.partition("/")[0]})

    def is_final(self, work_id):
        status = self.seen[work_id]
        may_rerun = self.retries_of(work_id) > self.retries_when_seen[work_id]
        return status["state"] == "finished" and (status.get("success") or not may_rerun)

    def saw(self, status):
        status = {key: value for key, value in status.items() if key not in UNSETTLED}
        work_id = status.get("run_id") or status["batch_id"]
        self.check_unchanged(work_id, status)
        if "batch_id" in status:
            is_whole = sum(status[count] for count in COUNTS) == status["total"]
            self.expect(is_whole, "wrong status", "the counts do not add up", status)
            return

        name = status["argv"][1]
        if "leftovers_of" in status:
            self.check_leftovers(name, status)
            return

        self.ids[name].add(work_id)
        is_single = len(self.ids[name]) <= self.runs_allowed[name]
        self.expect(is_single, "run twice", f"one request became {sorted(self.ids[name])}")
        if status["state"] == "finished":
            self.check_ending(name, status)

    def check_unchanged(self, work_id, status):
        turn = "round" if "batch_id" in status else "attempt"
        before = self.seen.get(work_id)
        if before and before["state"] == "finished":
            if before[turn] >= status[turn] or self.is_final(work_id):
                changes = {
                    key: (before.get(key), status.get(key))
                    for key in before | status
                    if before.get(key) != status.get(key)
                }
                # A caller may note a status that it read before the present round began.
                is_stale = status[turn] < before[turn] and self.retries_of(work_id)
                self.expect(not changes or is_stale, "changed status", f"{work_id}: {changes}")
                return
        elif before and before[turn] > status[turn]:
            return

        self.seen[work_id] = status
        # A retry that is under way may have been asked for after this status was true.
        is_retrying = self.call in ("retry", "restart") or self.killed("caller")
        is_retrying = is_retrying or self.was_interrupted
        asked = self.retries_of(work_id)
        self.retries_when_seen[work_id] = asked - bool(asked and is_retrying)

    def check_ending(self, name, status):
        starts = self.starts_of(name)
        program = next((each for each in starts if each.pid == status.get("pid")), None)
        is_only = len(self.ids[name]) == self.runs_allowed[name] == 1
        is_only = is_only and not self.retries_of(status["run_id"])
        ended = starts if is_only else filter(None, [program])
        if successor := status.get("leftovers_run_id"):
            self.given.add(successor)
            ended = []
        for each in ended:
            may_remain = self.is_unsupervised(each) and not (
                each is program and status["tree_clean"]
            )
            left = self.tree_of(each)
            self.expect(may_remain or not left, "survivor", f"{left} outlive the end of", status)

        is_true = self.is_true(status, program, self.requests[name])
        self.expect(is_true, "wrong status", f"nothing explains {status['outcome']}", status)

    def check_leftovers(self, name, status):
        """For the run that carries on with what a program left."""
        if status["state"] != "finished":
            return

        program = self.starts_of(name)[-1]
        may_remain = self.is_unsupervised(program) and not status["tree_clean"]
        left = self.tree_of(program)
        self.expect(may_remain or not left, "survivor", f"{left} outlive the end of", status)
        is_true = self.is_true(status, program, self.requests[name])
        self.expect(is_true, "wrong status", f"nothing explains {status['outcome']}", status)

    def is_true(self, status, program, request):
        batch_id, is_task, _ = status["run_id"].partition("/")
        was_stopped = not self.stops.isdisjoint([batch_id, status["run_id"]])
        match status["outcome"]:
            case "exited":
                return program is not None and program.ending == status["exit_code"]
            case "stopped":
                is_orphan = request["lifetime"] == "owner" and any(
                    each.name == "caller" and (each.was_killed or not each.is_alive)
                    for each in self.tracer.processes.values()
                )
                is_interrupted = self.call == "run" and not self.faults.isdisjoint(IN_PYTHON)
                is_interrupted = is_interrupted or request["argv"][1] in self.abandoned
                # A batch that can store nothing gives up its queue, and says why.
                was_given_up = self.disk_failed and program is None and "error" in status
                was_cut_short = self.disk_failed and "warnings" in status and self.is_rerun(status)
                return was_stopped or is_orphan or is_interrupted or was_given_up or was_cut_short
            case "timeout":
                return "timeout_s" in request and status["ended_at"] >= status["deadline_at"]
            case "lost" if program:
                return program.parent is None or program.parent.was_killed
            case "lost":
                return self.killed("runner") or bool(is_task and self.killed("keeper"))
            case "skipped":
                needed = (self.seen.get(f"{batch_id}/{n}") for n in request.get("depends_on", ()))
                is_blocked = any(not (each and each["success"]) for each in needed)
                return program is None and (is_blocked or self.disk_failed or self.is_rerun(status))
            case "exec_failed":
                return program is None and self.disk_failed
        return False

    def is_rerun(self, status):
        """Whether a retry or a restart of it has been asked for."""
        return self.retries_of(status["run_id"]) > 0

    def conclude(self):
        """Once every process has ended."""
        final = {each.get("run_id") or each["batch_id"]: each for each in self.look()}
        for work_id in self.given | self.seen.keys():
            self.expect(work_id in final or self.is_pruned, "lost result", f"{work_id} is gone")

        for work_id, status in final.items():
            self.expect(status["state"] == "finished", "stuck", "unfinished at the end", status)
            if "batch_id" in status:
                self.check_counts(status, [t for i, t in final.items() if f"{work_id}/" in i])
            else:
                self.check_attempts(status)
                self.check_output(status)

        for name in {program.name for program in self.programs}:
            attempts = sum(self.seen[work_id]["attempt"] for work_id in self.ids[name])
            starts = len(self.starts_of(name))
            self.expect(attempts or self.is_pruned, "lost result", f"{name} ran, and has no status")
            self.expect(not 0 < attempts < starts, "run twice", f"{name} began {starts} times")

    def check_counts(self, batch, tasks):
        def tally(task):
            if task["success"]:
                return "succeeded"
            return task.get("outcome") if task.get("outcome") in COUNTS else "failed"

        counts = Counter({count: batch[count] for count in COUNTS})
        actual = Counter(map(tally, tasks))
        self.expect(counts == actual, "wrong status", f"its tasks are {dict(actual)}", batch)

    def check_attempts(self, status):
        request = self.requests[status["argv"][1]]
        if request.get("restart", "never") == "never":
            most = (1 + request.get("retries", 0)) * (1 + self.retries_of(status["run_id"]))
            self.expect(status["attempt"] <= most, "run twice", "too many attempts", status)

    def check_output(self, status):
        if status["outcome"] != "exited":
            return
        try:
            output = self._sup.get(status["run_id"]).output()
        except runward.LimitExceededError:
            self.expect(self.disk_failed or self.is_pruned, "lost result", "no output", status)
        else:
            is_whole = status["argv"][1].encode() in output.split(b"\n")[:-1]
            self.expect(is_whole, "wrong status", f"its output is {output!r}", status)


def _group_of(pid):
    try:
        return os.getpgid(pid)
    except ProcessLookupError:
        return None
