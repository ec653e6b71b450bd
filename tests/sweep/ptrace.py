"""The little of ptrace and seccomp that the sweep needs, for Linux on x86-64."""

import ctypes
import os
import platform
import struct
import sys

SUPPORTED = sys.platform == "linux" and platform.machine() == "x86_64"

FORK, VFORK, CLONE, EXEC, SECCOMP, STOP = 1, 2, 3, 4, 7, 128
#: The signal of a stop at the return of a call.
RETURNED = 0x85
#: For `waitpid`: threads too.
ALL = 0x40000000

_POKEUSER, _CONT, _GETREGS, _SYSCALL = 6, 7, 12, 24
_GETEVENTMSG, _SEIZE, _LISTEN = 0x4201, 0x4206, 0x4208
_MARK_RETURNS, _KILL_WITH_TRACER = 1, 1 << 20
#: Positions in `user_regs_struct`.
_RESULT, _NUMBER, _ARGUMENTS = 10, 15, (14, 13, 12, 7, 9, 8)

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = [ctypes.c_long] * 4
_libc.prctl.argtypes = [ctypes.c_long] * 5
_registers = (ctypes.c_long * 27)()


def _check(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def seize(pid):
    """Traces `pid` and all that it starts. The kernel kills them all if this process ends."""
    events = sum(1 << event for event in (FORK, VFORK, CLONE, EXEC, SECCOMP))
    _check(_libc.ptrace(_SEIZE, pid, 0, events | _MARK_RETURNS | _KILL_WITH_TRACER))


def stop_at(numbers):
    """Makes this process and its descendants stop for their tracer before these calls only."""
    load, jump_if_equal, answer, allow, trace = 0x20, 0x15, 0x06, 0x7FFF0000, 0x7FF00000
    steps = [(load, 0, 0, 0)]
    steps += [(jump_if_equal, len(numbers) - at, 0, number) for at, number in enumerate(numbers)]
    steps += [(answer, 0, 0, allow), (answer, 0, 0, trace)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))

    no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    _check(_libc.prctl(no_new_privileges, 1, 0, 0, 0))
    _check(_libc.prctl(set_seccomp, filter_mode, ctypes.addressof(program), 0, 0))


def resume(tid, signal=0):
    _check(_libc.ptrace(_CONT, tid, 0, signal))


def resume_until_return(tid):
    _check(_libc.ptrace(_SYSCALL, tid, 0, 0))


def leave_stopped(tid):
    """Lets a SIGSTOP have its usual effect, until somebody sends SIGCONT."""
    _check(_libc.ptrace(_LISTEN, tid, 0, 0))


def new_child(tid):
    child = ctypes.c_ulong()
    _check(_libc.ptrace(_GETEVENTMSG, tid, 0, ctypes.addressof(child)))
    return child.value


def pending_call(tid):
    """The number and the arguments of the call before which `tid` is stopped."""
    _check(_libc.ptrace(_GETREGS, tid, 0, ctypes.addressof(_registers)))
    return _registers[_NUMBER], [_registers[at] for at in _ARGUMENTS]


def set_argument(tid, position, value):
    _check(_libc.ptrace(_POKEUSER, tid, 8 * _ARGUMENTS[position], value))


def refuse(tid, errno):
    """The pending call is not made, and fails with `errno`."""
    _check(_libc.ptrace(_POKEUSER, tid, 8 * _NUMBER, -1))
    _check(_libc.ptrace(_POKEUSER, tid, 8 * _RESULT, -errno))


def read_memory(tid, address, length):
    memory = os.open(f"/proc/{tid}/mem", os.O_RDONLY)
    try:
        return os.pread(memory, length, address)
    finally:
        os.close(memory)
