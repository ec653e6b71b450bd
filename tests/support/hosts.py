"""Other kinds of host: containers made of namespaces, and seccomp filters.

As a script, `hosts.py ERRNO CALL,CALL PROGRAM...` executes a program for which those calls fail.
"""

import ctypes
import errno
import os
import platform
import struct
import subprocess
import sys
import uuid

#: The numbers on x86_64 and on aarch64.
_CALLS = {
    "accept": (43, 202),
    "accept4": (288, 242),
    "bind": (49, 200),
    "connect": (42, 203),
    "fdatasync": (75, 83),
    "fsync": (74, 82),
    "getpeername": (52, 205),
    "getsockname": (51, 204),
    "getsockopt": (55, 209),
    "listen": (50, 201),
    "process_vm_readv": (310, 270),
    "recvmmsg": (299, 243),
    "recvmsg": (47, 212),
    "sendmmsg": (307, 269),
    "sendmsg": (46, 211),
    "sendto": (44, 206),
    "setsockopt": (54, 208),
    "shutdown": (48, 210),
    "statfs": (137, 43),
    "pidfd_send_signal": (424, 424),
    "pidfd_open": (434, 434),
    "pidfd_getfd": (438, 438),
}


def failing(code, calls):
    """The start of a command line whose program gets `code` from these system calls."""
    return [sys.executable, "-IS", __file__, str(code), ",".join(calls)]


WITHOUT_PIDFDS = failing(errno.ENOSYS, ["pidfd_open", "pidfd_send_signal"])
#: The socket calls that Codex denies to a shell command with no network.
NETWORK_SANDBOX = failing(
    errno.EPERM,
    [
        *("accept", "accept4", "bind", "connect", "listen", "getpeername", "getsockname"),
        *("getsockopt", "setsockopt", "shutdown", "sendto", "sendmmsg", "recvmmsg"),
    ],
)
#: A filesystem of unknown type counts as a shared one.
SHARED_FILESYSTEM = failing(errno.ENOSYS, ["statfs"])

_UNSHARE = [
    "unshare",
    *([] if os.geteuid() == 0 else ["--map-root-user"]),
    *("--pid", "--uts", "--mount-proc", "--fork", "--kill-child"),
]


def container(new_boot_in=None):
    """The start of a command line whose program is pid 1, under a host name of its own.

    With a directory for a scratch file, it has a boot id of its own too.
    """
    import pytest

    if subprocess.run([*_UNSHARE, "true"], stderr=subprocess.DEVNULL).returncode:
        pytest.skip("namespaces cannot be made here")
    name = uuid.uuid4()
    steps = [f"hostname {name}"]
    if new_boot_in:
        (new_boot_in / name.hex).write_text(f"{name}\n")
        steps.append(f"mount --bind '{new_boot_in / name.hex}' /proc/sys/kernel/random/boot_id")
    return [*_UNSHARE, "sh", "-ec", "; ".join([*steps, 'exec "$@"']), "sh"]


def host(prefix, code, *args, **environment):
    """Starts Python behind `prefix`, with `sup` open and its input and output piped."""
    prelude = "import json, os, signal, sys, time, runward\nsup = runward.Supervisor()\n"
    argv = [*prefix, sys.executable, "-u", "-c", prelude + code, *args]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(argv, env=os.environ | environment, text=True, **pipes)


def printed(prefix, code, *args, **environment):
    with host(prefix, code, *args, **environment) as process:
        try:
            output = process.communicate(timeout=50)[0]
        finally:
            process.kill()
    assert process.returncode == 0
    return output


def command(prefix, *words, code=0, **environment):
    """Runs `runward` behind `prefix`, and returns all that it printed."""
    argv = [*prefix, sys.executable, "-m", "runward", *words]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL}
    done = subprocess.run(argv, env=os.environ | environment, text=True, timeout=50, **streams)
    assert done.returncode == code, done.stdout
    return done.stdout


def _install_filter(code, calls):
    load_number, jump_if_equal, give = 0x20, 0x15, 0x06
    allow, fail = 0x7FFF0000, 0x00050000
    column = ("x86_64", "aarch64").index(platform.machine())
    steps = [(load_number, 0, 0, 0)]
    for call in calls:
        steps += [(jump_if_equal, 0, 1, _CALLS[call][column]), (give, 0, 0, fail | code)]
    steps.append((give, 0, 0, allow))

    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    header = struct.pack("HP", len(steps), ctypes.addressof(program))
    no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    prctl = ctypes.CDLL(None).prctl
    assert prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert prctl(set_seccomp, filter_mode, header, 0, 0) == 0


if __name__ == "__main__":
    _install_filter(int(sys.argv[1]), sys.argv[2].split(","))
    os.execvp(sys.argv[3], sys.argv[3:])
