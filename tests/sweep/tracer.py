"""Follows every process of one case, and so knows what truly happened to each."""

import contextlib
import os
import signal
import sys
import time
import traceback
from collections import Counter
from dataclasses import dataclass

from support import processes
from sweep import calls, ptrace
from sweep.caller import NOTES

HELPERS = ("keeper", "runner")

_ANY_EVENT = os.WEXITED | os.WNOHANG | os.WNOWAIT | ptrace.ALL


@dataclass(eq=False)
class Process:
    pid: int
    #: `caller`, `keeper`, `runner`, `prune`, `program`, or `spawning` until a child has executed.
    #: A `probe` is the copy of a runner that runs a service's check or stop `command`.
    role: str
    #: The role and a count, such as `runner2`.
    name: str
    parent: "Process | None" = None
    #: For a member of a program's tree, the process that was started as that program.
    leader: "Process | None" = None
    argv: tuple[str, ...] = ()
    #: As `os.waitstatus_to_exitcode` gives it, once it has ended.
    ending: int | None = None
    #: By the sweep.
    was_killed: bool = False

    @property
    def is_alive(self):
        return self.ending is None


class Tracer:
    """A parent learns of a death only after the tracer has, so what is known here is never late.

    `listener` has `before_call(process, tid, name, arguments)`, which must see that the thread is
    resumed, and `started(process)` for a program, and `ended(process)`.
    """

    def __init__(self, listener):
        self.listener = listener
        #: By pid, the dead included.
        self.processes = {}
        #: The live threads, by their own ids.
        self.threads = {}
        #: What to do when a thread's present call returns.
        self.on_return = {}
        self.last_event = time.monotonic()
        self._counts = Counter()
        #: New threads that stopped before their parent had reported them.
        self._early = {}

        processes.adopt_orphans()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])

    def start_caller(self, name, function):
        reader, writer = os.pipe()
        pid = os.fork()
        if pid == 0:
            _become_caller(reader, writer, function)

        ptrace.seize(pid)
        caller = self.threads[pid] = self.processes[pid] = Process(pid, "caller", name)
        os.write(writer, b"!")
        os.close(reader)
        os.close(writer)
        return caller

    def living(self):
        return [process for process in self.processes.values() if process.is_alive]

    def kill(self, process):
        """The pid is safe: it cannot be reused before the tracer has seen it end."""
        if process.is_alive:
            process.was_killed = True
            os.kill(process.pid, signal.SIGKILL)

    def is_quiet_for(self, seconds):
        """Nothing has happened for that long, and not for want of a CPU."""
        if time.monotonic() - self.last_event < seconds:
            return False
        is_busy = any((processes.stat(tid) or "Z")[0] in "RD" for tid in self.threads)
        # One that has just stopped for us is not at rest either.
        return not is_busy and not os.waitid(os.P_ALL, 0, _ANY_EVENT)

    def turn(self, timeout_s):
        """Deals with one event, and says whether there was one."""
        tid, status = os.waitpid(-1, os.WNOHANG | ptrace.ALL)
        if not tid:
            return signal.sigtimedwait([signal.SIGCHLD], timeout_s) is not None

        self._handle(tid, status)
        self.last_event = time.monotonic()
        return True

    def _handle(self, tid, status):
        process = self.threads.get(tid)
        if process is None:
            # Otherwise it is an orphan that has ended before, and has now fallen to us.
            if os.WIFSTOPPED(status) or tid not in self.processes:
                self._early[tid] = status
        elif os.WIFSTOPPED(status):
            # It can be killed at any moment, and that is then its next event.
            with contextlib.suppress(ProcessLookupError):
                self._stopped(process, tid, status >> 16, os.WSTOPSIG(status))
        else:
            del self.threads[tid]
            if tid == process.pid:
                process.ending = os.waitstatus_to_exitcode(status)
                self.listener.ended(process)

    def _stopped(self, process, tid, event, number):
        if event == ptrace.SECCOMP:
            call, arguments = ptrace.pending_call(tid)
            self.listener.before_call(process, tid, calls.NAMES[call], arguments)
        elif event == ptrace.STOP and number != signal.SIGTRAP:
            ptrace.leave_stopped(tid)
        elif event == 0 and number != ptrace.RETURNED:
            ptrace.resume(tid, number)
        else:
            if event in (ptrace.FORK, ptrace.VFORK, ptrace.CLONE):
                self._born(process, ptrace.new_child(tid), event)
            elif event == ptrace.EXEC:
                self._executed(process)
            elif event == 0:
                self.on_return.pop(tid)()
            ptrace.resume(tid)

    def _born(self, parent, tid, event):
        if event == ptrace.CLONE:
            self.threads[tid] = parent
        else:
            child = Process(tid, *self._child_of(parent, event), parent, parent.leader)
            self.threads[tid] = self.processes[tid] = child

        if tid in self._early:
            self._handle(tid, self._early.pop(tid))

    def _child_of(self, parent, event):
        """The role and the name of a new process."""
        match parent.role, event:
            # A keeper detaches by forking, and is the same keeper afterwards.
            case ("program" | "command", _) | ("keeper", ptrace.FORK):
                return parent.role, parent.name
            case "runner", ptrace.FORK:
                return "probe", self._next_name("probe")
            case "probe", _:
                return "command", "command"
        return "spawning", "spawning"

    def _next_name(self, role):
        self._counts[role] += 1
        return f"{role}{self._counts[role]}"

    def is_unreported(self, pid):
        """Whether this is a traced child of which its parent has not told, and may never tell."""
        with contextlib.suppress(OSError), open(f"/proc/{pid}/status") as file:
            return pid in self._early or f"TracerPid:\t{os.getpid()}\n" in file.read()
        return False

    def adopt_unreported(self):
        """Takes on the children of a parent that was killed in the very act of forking."""
        for tid in list(self._early):
            child = Process(tid, "spawning", "spawning")
            self.threads[tid] = self.processes[tid] = child
            self._handle(tid, self._early.pop(tid))

    def _executed(self, process):
        process.argv = tuple(processes.command_line(process.pid).split())
        if not process.argv:
            return

        if process.argv[0].endswith("runward-runner"):
            process.role = process.argv[1]
            process.name = self._next_name(process.role)
        elif process.role == "spawning" and process.leader is None:
            process.role, process.name, process.leader = "program", process.argv[1], process
            self.listener.started(process)


def _become_caller(reader, writer, function):
    code = 1
    try:
        os.close(writer)
        if os.read(reader, 1):
            os.close(reader)
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            os.dup2(os.open(os.devnull, os.O_WRONLY), NOTES, inheritable=False)
            ptrace.stop_at(list(calls.NAMES))
            function()
            code = 0
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(code)
