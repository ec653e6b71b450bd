"""Runs the clients, injects the faults, and calls the checker.

Where it can, it works in a pid namespace of its own and keeps winding the pid counter back, so
that a stale pid soon belongs to somebody else.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import runward
from soak.checker import Checker
from support import eventually, processes

CLIENTS, BYSTANDERS = 4, 24
#: Longer than any program lives by itself.
SETTLE_S = 30


def role_of(pid):
    words = processes.command_line(pid).split()
    return words[1] if words[1:] and words[0].endswith("runward-runner") else None


def batch_of(pid):
    """The batch whose journal this process has open."""
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if (target := link.readlink()).stem == "journal":
                    return target.parent.name
    return None


class Campaign:
    def __init__(self, directory, seed, plant):
        self.directory, self.seed, self.plant = directory, seed, plant
        self.random = random.Random(seed)
        self.clients, self.bystanders, self.frozen = set(), set(), {}
        self.spawned = 0
        self.faults = Counter()
        self.runs = 0
        for name in ("witness", "alive", "diary", "faults"):
            (directory / name).touch()
        self.witness = (directory / "witness").open("rb")
        self.program = str(directory / "program")
        source = Path(__file__).with_name("witness.c")
        subprocess.run(["cc", "-O1", "-o", self.program, source], check=True)
        self.environment = os.environ | {"RUNWARD_HOME": str(directory / "home")}
        with runward.Supervisor(directory / "home", "limited") as sup:
            sup.set_max_running(3)

    def note(self, **entry):
        with (self.directory / "faults").open("a") as file:
            print(json.dumps(entry), file=file)

    def spawn(self, *argv, **environment):
        return os.posix_spawn(argv[0], list(map(str, argv)), self.environment | environment)

    def replenish(self):
        while len(self.clients) < CLIENTS:
            self.spawned += 1
            argv = [sys.executable, "-m", "soak.client", self.directory, self.seed, self.spawned]
            # With groups alone, descendants in other sessions really do outlive a stop.
            fallback = {"RUNWARD_FORCE_FALLBACK": "1"} if self.plant and self.spawned < 3 else {}
            self.clients.add(self.spawn(*argv, "leak" if self.plant else "", **fallback))
        while len(self.bystanders) < BYSTANDERS:
            lifetime_ms = self.random.randint(20, 1500)
            self.bystanders.add(
                self.spawn(self.program, self.directory, 0, "bystander", lifetime_ms)
            )

    def reap(self):
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                if pid in self.bystanders and status:
                    self.note(bystander=pid, status=status)
                if pid in self.clients and status not in (0, signal.SIGKILL):
                    self.note(client=pid, status=status)
                self.clients.discard(pid)
                self.bystanders.discard(pid)

    def thaw(self, now):
        for pidfd in [pidfd for pidfd, until in self.frozen.items() if until <= now]:
            del self.frozen[pidfd]
            with contextlib.suppress(ProcessLookupError):
                processes.signal_pidfd(pidfd, signal.SIGCONT)
            os.close(pidfd)

    def classify(self, pid):
        if pid in self.clients:
            return "caller"
        # Until it has executed, a program looks like its runner.
        fields = processes.stat(pid)
        return role_of(pid) if fields and role_of(int(fields[1])) != "runner" else None

    def strike(self):
        role = self.random.choice(["caller", "keeper", "keeper", "runner", "runner", "runner"])
        number = self.random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP])
        candidates = sorted(pid for pid in processes.descendants() if self.classify(pid) == role)
        if not candidates:
            return
        pid = self.random.choice(candidates)
        victims = [(pid, role)]
        if role == "runner" and self.random.random() < 0.15 and (fields := processes.stat(pid)):
            victims.append((int(fields[1]), "keeper"))
        for victim in victims:
            self.send(*victim, number)

    def send(self, pid, role, number):
        try:
            pidfd = processes.open_pidfd(pid)
        except OSError:
            return
        # Long enough, now and then, for a client to give up on a runner and try another.
        frozen_s = 3.5 if self.random.random() < 0.02 else self.random.random() / 10
        self.frozen[pidfd] = 0
        if self.classify(pid) != role:
            return
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
            # Frozen first, so that what is noted of it is what it was doing when it was killed.
            processes.signal_pidfd(pidfd, signal.SIGSTOP)
            deadline = time.monotonic() + 0.05
            while (processes.stat(pid) or "T")[0] not in "TZ" and time.monotonic() < deadline:
                time.sleep(0.0002)
            held = len(os.listdir(f"/proc/{pid}/fd"))
            self.note(role=role, pid=pid, signal=number.name, batch=batch_of(pid), descriptors=held)
            processes.signal_pidfd(pidfd, number)
            self.faults[f"{number.name} of a {role}"] += 1
            self.frozen[pidfd] = time.monotonic() + frozen_s * (number == signal.SIGSTOP)

    def run(self, runs, faults, time_limit_s):
        deadline = time.monotonic() + time_limit_s
        while self.runs < runs or self.faults.total() < faults:
            if time.monotonic() > deadline:
                self.note(remains=f"only {self.runs} runs in {time_limit_s} s")
                break
            self.reap()
            self.replenish()
            self.runs += self.witness.read().count(b"started")
            if self.faults.total() < faults * self.runs / runs:
                self.strike()
            if os.getpid() == 1 and self.random.random() < 0.05:
                Path("/proc/sys/kernel/ns_last_pid").write_text("1")
            self.thaw(time.monotonic())
            time.sleep(0.005)
        self.thaw(float("inf"))
        (self.directory / "finish").touch()

    def settle(self, patience_s):
        deadline = time.monotonic() + patience_s
        while (left := processes.descendants()) and time.monotonic() < deadline:
            self.reap()
            time.sleep(0.02)
        self.reap()
        for pid in left:
            self.note(remains=processes.command_line(pid))

    def plant_faults(self):
        """Does for real the harms that a client does not, to show that the checker sees them."""
        stranger = self.spawn(self.program, self.directory, 0, "bystander", 5000)
        self.bystanders.add(stranger)
        os.kill(stranger, signal.SIGTERM)
        eventually(lambda: self.reap() or not self.clients, SETTLE_S)
        diary = (self.directory / "diary").read_text()
        records = sorted((self.directory / "home/runs").glob("*.jsonl"))
        seen = (path for path in records if f'"saw": "{path.stem}"' in diary)
        altered, repeated, deleted, *_ = (p for p in seen if '"exit_code":7' in p.read_text())
        altered.write_text(altered.read_text().replace('"exit_code":7', '"exit_code":0'))
        deleted.unlink()
        with runward.Supervisor(self.directory / "home") as sup:
            subprocess.run(sup.get(repeated.stem).status().argv, stdout=subprocess.DEVNULL)
            run = sup.start([self.program, str(self.directory), "1", "tree", "0"])
            os.kill(run.status().runner_pid, signal.SIGSTOP)


def enter_pid_namespace():
    unshare = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    unshare += ["--map-root-user"] if os.geteuid() else []
    probe = ["sh", "-c", "echo 1 > /proc/sys/kernel/ns_last_pid"]
    if shutil.which("unshare") and not subprocess.run(unshare + probe).returncode:
        os.execvp("unshare", unshare + sys.orig_argv)
    print("no pid namespace can be made here, so pids are seldom reused")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--runs", type=int, default=3000)
    parser.add_argument("--faults", type=int, default=60)
    parser.add_argument("--time-limit-s", type=float, default=150)
    parser.add_argument("--plant", action="store_true", help="do harm on purpose")
    options = parser.parse_args()
    if os.getpid() != 1:
        enter_pid_namespace()
        processes.adopt_orphans()
    directory, began = Path(tempfile.mkdtemp(prefix="runward-soak-")), time.monotonic()
    campaign = Campaign(directory, options.seed, options.plant)
    try:
        campaign.run(options.runs, options.faults, options.time_limit_s)
        if options.plant:
            campaign.plant_faults()
        campaign.settle(0.5 if options.plant else SETTLE_S)
        checker = Checker(directory)
        findings = checker.check()
    finally:
        processes.end_leaks(patience_s=0)
    print(
        f"seed {options.seed}: {campaign.runs:,} programs ran in {time.monotonic() - began:.0f} s"
    )
    for title, counts in (("faults", campaign.faults), ("outcomes", checker.outcomes)):
        print(f"{counts.total():,} {title}:", ", ".join(f"{n:,} {k}" for k, n in counts.items()))
    for kind, details in findings.items():
        print(f"FOUND {kind}: {len(details):,}", *(f"    {each}" for each in details[:3]), sep="\n")
    if findings and not options.plant:
        print(f"the evidence is in {directory}")
    else:
        shutil.rmtree(directory)
    if not findings:
        print("the checker found nothing wrong")
    return bool(findings)


if __name__ == "__main__":
    sys.exit(main())
