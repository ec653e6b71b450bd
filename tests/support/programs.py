"""Real programs that some tests need. `.ci/run` installs them, and there a missing one fails."""

import contextlib
import glob
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

_NOBODY = 65534


def require(name):
    """The program's path, or else the test is skipped."""
    places = [os.path.dirname(sys.executable), *glob.glob("/usr/lib/postgresql/*/bin")]
    path = shutil.which(name, path=os.pathsep.join([*places, os.environ["PATH"]]))
    if path is None:
        give_up = pytest.fail if os.environ.get("RUNWARD_REQUIRE_TARGETS") else pytest.skip
        give_up(f"{name} is not installed")
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def postgres(program):
    """The start of an argv for one of PostgreSQL's programs, which refuse to run as root."""
    become = ["setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups"]
    return [*(become if os.geteuid() == 0 else []), require(program)]


@contextlib.contextmanager
def postgres_data():
    """A new cluster, whose superuser is `test`. It listens on loopback, and on no socket file."""
    with tempfile.TemporaryDirectory() as directory:
        if os.geteuid() == 0:
            os.chown(directory, _NOBODY, _NOBODY)
        argv = [*postgres("initdb"), "--no-sync", "-A", "trust", "-U", "test", directory]
        subprocess.run(argv, cwd="/", check=True, capture_output=True)
        with Path(directory, "postgresql.conf").open("a") as settings:
            settings.write("listen_addresses='127.0.0.1'\nunix_socket_directories=''\nfsync=off\n")
        yield directory
