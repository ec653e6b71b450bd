"""A program that makes each call that changes files, and prints the results.

They must be the same inside a sandbox and outside it.
"""

import ctypes
import errno
import fcntl
import json
import os
import socket
import stat
import subprocess
import threading

libc = ctypes.CDLL(None, use_errno=True)
NEW = os.O_WRONLY | os.O_CREAT
NO_REPLACE, EXCHANGE, CWD = 1, 2, -100


def make(path, flags=NEW, mode=0o666, **more):
    descriptor = os.open(path, flags, mode, **more)
    try:
        return fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK)
    finally:
        os.close(descriptor)


def with_open(path, action, flags=os.O_RDONLY):
    descriptor = os.open(path, flags)
    try:
        return action(descriptor)
    finally:
        os.close(descriptor)


def rename(old, new, flags):
    if libc.renameat2(CWD, old.encode(), CWD, new.encode(), flags):
        raise OSError(ctypes.get_errno(), "")


def under_umask(mask, action):
    usual = os.umask(mask)
    action()
    os.umask(usual)


def name_unnamed(descriptor):
    os.write(descriptor, b"unnamed")
    os.fchmod(descriptor, 0o640)
    os.link(f"/proc/self/fd/{descriptor}", "named", src_dir_fd=descriptor, follow_symlinks=True)


def through_fifo():
    """The writer comes first, and other calls are answered while it waits."""
    writer = threading.Thread(target=make, args=["fifo"])
    writer.start()
    writer.join(0.1)
    was_waiting = writer.is_alive()
    make("meanwhile")
    with_open("fifo", lambda _: writer.join())
    return was_waiting


def write_and_execute():
    for _ in range(20):
        with_open("program", lambda it: os.write(it, b"#!/bin/sh\n"), NEW | os.O_TRUNC)
        subprocess.run(["./program"], check=True)


def inherits():
    descriptors = [libc.open(b"file", os.O_WRONLY | flag) for flag in (0, os.O_CLOEXEC)]
    return [os.get_inheritable(each) for each in descriptors]


def bind():
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket")


CALLS = {
    "create": lambda: make("file"),
    "create again": lambda: make("file", NEW | os.O_EXCL),
    "append": lambda: make("file", os.O_RDWR | os.O_APPEND),
    "close on exec": inherits,
    "lock file": lambda: make("lock", os.O_RDONLY | os.O_CREAT),
    "absent": lambda: make("absent", os.O_WRONLY),
    "absent directory": lambda: make("absent/file"),
    "empty path": lambda: make(""),
    "long name": lambda: make("n" * 300),
    "bad descriptor": lambda: make("file", dir_fd=999),
    "umask": lambda: under_umask(0o027, lambda: (make("masked"), os.mkdir("masked.d"))),
    "owner's umask": lambda: under_umask(0o277, lambda: (make("masked2"), os.mkfifo("masked3"))),
    "mkdir": lambda: os.makedirs("a/b/"),
    "mkdir again": lambda: os.mkdir("a"),
    "mkdir dot": lambda: os.mkdir("."),
    "write a directory": lambda: make("a"),
    "file as a directory": lambda: make("file/"),
    "up from a file": lambda: make("file/../other"),
    "relative to a descriptor": lambda: with_open("a", lambda it: make("b/../c", dir_fd=it)),
    "symlink": lambda: (os.symlink("a/b", "link"), os.symlink("a/made", "dangling")),
    "up from a link": lambda: make("link/../d"),
    "through a dangling link": lambda: make("dangling"),
    "no follow": lambda: make("dangling", NEW | os.O_NOFOLLOW),
    "unnamed in a link": lambda: make("link", os.O_TMPFILE | os.O_RDWR | os.O_NOFOLLOW),
    "loop": lambda: (os.symlink("loop", "loop"), make("loop")),
    "hard link": lambda: os.link("file", "a/twin"),
    "hard link to a link": lambda: os.link("link", "link2", follow_symlinks=False),
    "unnamed": lambda: with_open(".", name_unnamed, os.O_TMPFILE | os.O_WRONLY),
    "reopen": lambda: with_open("file", lambda it: make(f"/dev/fd/{it}")),
    "standard error": lambda: make("/dev/stderr"),
    "the parent's pipe": lambda: subprocess.call(["sh", "-c", ": >/proc/$PPID/fd/2"]),
    "rename": lambda: (os.rename("a/c", "c"), os.rename("a/b", "masked.d/b")),
    "rename absent": lambda: os.rename("absent", "c"),
    "rename onto a directory": lambda: os.rename("c", "a"),
    "no replace": lambda: rename("c", "file", NO_REPLACE),
    "exchange": lambda: rename("masked", "a/d", EXCHANGE),
    "out of packages": lambda: (os.mkdir("vendor"), make("vendor/x"), os.rename("vendor/x", "c")),
    "unlink a directory": lambda: os.unlink("a"),
    "rmdir a file": lambda: os.rmdir("file"),
    "rmdir full": lambda: os.rmdir("a"),
    "rmdir dot": lambda: os.rmdir("vendor/."),
    "remove": lambda: (os.unlink("link2"), os.rmdir("vendor/")),
    "truncate": lambda: os.truncate("file", 7),
    "truncate a directory": lambda: os.truncate("a", 0),
    "chmod": lambda: os.chmod("dangling", 0o604),
    "fchmod": lambda: with_open("lock", lambda it: os.fchmod(it, 0o400)),
    "write read-only": lambda: os.geteuid() and make("lock"),
    "chown": lambda: os.chown("link", os.getuid(), -1, follow_symlinks=False),
    "times": lambda: (os.utime("file", ns=(1, 2)), os.stat("file").st_mtime_ns),
    "times of a link": lambda: (
        os.utime("link", (3, 4), follow_symlinks=False),
        os.lstat("link").st_mtime,
    ),
    "futimens": lambda: (with_open("c", lambda it: os.utime(it, (5, 6))), os.stat("c").st_mtime),
    "attribute": lambda: (os.setxattr("c", "user.a", b"\0b"), os.getxattr("c", "user.a").hex()),
    "no attribute": lambda: (os.removexattr("c", "user.a"), os.listxattr("c")),
    "mkfifo": lambda: os.mkfifo("fifo"),
    "fifo with no reader": lambda: make("fifo", os.O_WRONLY | os.O_NONBLOCK),
    "fifo": through_fifo,
    "program": lambda: (make("program", mode=0o777), write_and_execute()),
    "socket": bind,
}

results = {}
for name, call in CALLS.items():
    try:
        results[name] = call()
    except OSError as error:
        results[name] = errno.errorcode[error.errno]
for top, directories, files in os.walk("."):
    for path in (os.path.join(top, name) for name in directories + files):
        found = os.lstat(path)
        results[path] = [stat.filemode(found.st_mode), found.st_nlink, found.st_size]
print(json.dumps(results))
