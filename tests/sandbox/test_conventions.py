"""Other ways to make a system call, which the broker's filter cannot judge and so refuses."""

import errno
import platform
import subprocess

import pytest

from sandbox.test_neighbours import LIBC
from sandbox.test_sockets import argv_for
from sandbox.test_waiting import said_by

#: Calls `getpid` as a 32-bit program does: `mov eax, 20; int 0x80; ret`.
AS_32_BIT = """
    import ctypes, mmap
    page = mmap.mmap(-1, 4096, prot=7)
    page.write(bytes.fromhex("b814000000 cd80 c3"))
    say(ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))())
"""


def test_calls_that_could_change_a_file_unjudged_are_absent(sup, project):
    calls = {
        "io_uring_setup": 425,
        "openat2": 437,
        "setxattrat": 463,
        "removexattrat": 466,
        "file_setattr": 469,
        "x32's getpid": 0x40000000 + 39,
    }
    code = '    say({name: result("syscall", it, -1, 0, 0, 0, 0, 0) for name, it in given.items()})'
    assert said_by(sup, project, LIBC + code, calls) == [dict.fromkeys(calls, "ENOSYS")]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it is machine code")
def test_a_32_bit_call_is_absent(sup, project):
    if subprocess.run(argv_for(AS_32_BIT), capture_output=True).returncode:
        pytest.skip("this kernel has no 32-bit calls")
    assert said_by(sup, project, AS_32_BIT) == [-errno.ENOSYS]
