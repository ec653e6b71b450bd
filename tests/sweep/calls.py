"""What a system call means to other processes. It knows Linux, and nothing of runward's files."""

import ctypes
import fcntl
import os
import re
import signal
import stat
from dataclasses import dataclass

from sweep import ptrace

NAMES = {
    1: "write",
    18: "pwrite",
    20: "writev",
    296: "pwritev",
    44: "sendto",
    46: "sendmsg",
    2: "open",
    257: "openat",
    3: "close",
    17: "pread",
    48: "shutdown",
    72: "fcntl",
    73: "flock",
    77: "ftruncate",
    285: "fallocate",
    280: "utimensat",
    82: "rename",
    264: "renameat",
    316: "renameat2",
    86: "link",
    265: "linkat",
    83: "mkdir",
    258: "mkdirat",
    133: "mknod",
    259: "mknodat",
    84: "rmdir",
    87: "unlink",
    263: "unlinkat",
    61: "wait4",
    247: "waitid",
    62: "kill",
    200: "tkill",
    234: "tgkill",
    424: "pidfd_send_signal",
    56: "clone",
    57: "fork",
    58: "vfork",
    435: "clone3",
    231: "exit_group",
}
SIGNALLING = {"kill", "tkill", "tgkill", "pidfd_send_signal"}

_CREATING = ("link", "mkdir", "mknod")
_WORKING_DIRECTORY = -100
_WNOWAIT = 0x01000000
_LOCKING = (fcntl.F_SETLK, fcntl.F_SETLKW, fcntl.F_OFD_SETLK, fcntl.F_OFD_SETLKW)
_TESTING = (fcntl.F_GETLK, fcntl.F_OFD_GETLK)
#: Ids, hashes and hours differ from one case to the next.
_VARYING = re.compile("[0-9a-f]{6,}")


@dataclass
class Call:
    #: The same for the same step of another case.
    label: str
    #: False for one that only reads, or that does no more than the process's death would.
    changes: bool = True
    #: For a write to a stored file, its size.
    length: int = 0
    #: How many bytes of it a full disk would take: 0 fails it. None if it needs no new space.
    room: int | None = None


def _integer(register):
    return ctypes.c_int(register).value


def _position(tid, descriptor, size):
    with open(f"/proc/{tid}/fdinfo/{descriptor}") as file:
        _, position, _, flags = file.read().split()[:4]
    return size if int(flags, 8) & os.O_APPEND else int(position)


def signal_of(tid, name, arguments):
    """The call's target, negative for a group or None for a spent pidfd, and its signal."""
    if name == "pidfd_send_signal":
        with open(f"/proc/{tid}/fdinfo/{_integer(arguments[0])}") as file:
            pid = int(re.search(r"^Pid:\s*(\S+)", file.read(), re.MULTILINE)[1])
        return pid if pid > 0 else None, _integer(arguments[1])
    return _integer(arguments[0]), _integer(arguments[2 if name == "tgkill" else 1])


class Reader:
    """Describes the calls that bear on the state directory `home` or on another process."""

    def __init__(self, home):
        self.home = str(home)

    def describe(self, tid, name, arguments):
        """None for a call that no other process can notice."""
        try:
            return self._describe(tid, name, arguments)
        except FileNotFoundError:
            # A descriptor that is not open.
            return None

    def _describe(self, tid, name, arguments):
        if name in SIGNALLING:
            number = signal_of(tid, name, arguments)[1]
            return Call(f"signal:{signal.Signals(number).name}") if number else None
        if name in ("clone", "clone3", "fork", "vfork"):
            return Call("spawn")
        if name == "exit_group":
            return Call("exit", changes=False)
        if name in ("wait4", "waitid"):
            only_looks = name == "waitid" and arguments[3] & _WNOWAIT
            return None if only_looks else Call("reap")
        if name.startswith(("open", "rename", "unlink", "rmdir", *_CREATING)):
            return self._on_path(tid, name, arguments)
        return self._on_descriptor(tid, name, arguments)

    def _stored(self, path):
        if not path.startswith(self.home):
            return None
        relative = path[len(self.home) + 1 :].removesuffix(" (deleted)")
        return _VARYING.sub("ID", relative) or "."

    def _on_path(self, tid, name, arguments):
        verb, is_relative, _ = name.partition("at")
        if verb in ("rename", "link"):
            arguments = arguments[2 if is_relative else 1 :]
        directory = _integer(arguments[0]) if is_relative else _WORKING_DIRECTORY
        address, flags = arguments[1:3] if is_relative else arguments[:2]

        path = os.fsdecode(ptrace.read_memory(tid, address, 512).partition(b"\0")[0])
        if directory != _WORKING_DIRECTORY:
            path = os.path.join(os.readlink(f"/proc/{tid}/fd/{directory}"), path)
        if not (stored := self._stored(path)):
            return None

        exists = os.path.lexists(path)
        if verb == "open" and (exists or not flags & os.O_CREAT):
            # Opening a FIFO is how its other side is woken.
            is_fifo = exists and stat.S_ISFIFO(os.lstat(path).st_mode)
            return Call(f"open:{stored}", changes=is_fifo or bool(flags & os.O_TRUNC))
        if verb == "open" or verb in _CREATING:
            succeeds = not exists and os.path.isdir(os.path.dirname(path))
            return Call(f"create:{stored}", room=0) if succeeds else None
        return Call(f"{verb}:{stored}") if exists or verb == "rename" else None

    def _on_descriptor(self, tid, name, arguments):
        descriptor = _integer(arguments[0])
        if name == "fcntl":
            if arguments[1] not in _LOCKING + _TESTING:
                return None
            name = "lock" if arguments[1] in _LOCKING else "testlock"

        link = f"/proc/{tid}/fd/{descriptor}"
        target = os.readlink(link)
        if target.startswith("socket:"):
            return Call("close:socket", changes=False) if name == "close" else Call("send:socket")
        if not (stored := self._stored(target)):
            return None

        file = os.stat(link)
        is_regular = stat.S_ISREG(file.st_mode)
        if name == "close" and not stat.S_ISFIFO(file.st_mode):
            return None
        call = Call(f"{name}:{stored}", changes=name not in ("close", "pread", "testlock"))

        # A full disk still takes what fits in the blocks that a file has, reserved ones included.
        allocated = file.st_blocks * 512
        if name == "fallocate" and arguments[2] + arguments[3] > allocated:
            call.room = 0
        if name in ("write", "pwrite") and is_regular:
            call.length = arguments[2]
            start = arguments[3] if name == "pwrite" else _position(tid, descriptor, file.st_size)
            if start + call.length > allocated:
                call.room = max(allocated - start, 0)
        return call
