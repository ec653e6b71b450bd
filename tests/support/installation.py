"""A private copy of the package, which a test may upgrade, or use as an ordinary user."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import runward

#: Nobody has it, so a limit on its processes counts only those of the test.
ORDINARY_ID = 2_000_000 + os.getpid()
# Only after the imports, since the interpreter may live where only root can read.
_BECOME_ORDINARY = f"""
os.setgroups([])
os.setgid({ORDINARY_ID})
os.setuid({ORDINARY_ID})
# The change of user has hidden our own /proc entries from us, until this.
ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)
"""


class Installation:
    def __init__(self):
        self.root = Path(tempfile.mkdtemp(prefix="runward-copy-"))
        self.root.chmod(0o755)
        self.package = self.root / "runward"
        self.scratch = self.root / "scratch"
        self.scratch.mkdir()
        self.scratch.chmod(0o777)
        self.home = self.scratch / "home"
        self.install()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        shutil.rmtree(self.root)

    def install(self):
        """Removes every file and then writes new ones, as pip does."""
        shutil.rmtree(self.package, ignore_errors=True)
        shutil.copytree(Path(runward.__file__).parent, self.package)
        subprocess.run(["chmod", "-R", "a+rX", self.package], check=True)

    def python(self, code, *args, ordinary_user=False):
        """Like `support.python`, with its standard input piped too."""
        prelude = "import ctypes, json, os, resource, signal, sys, time, runward\n"
        prelude += _BECOME_ORDINARY if ordinary_user and os.geteuid() == 0 else ""
        prelude += "sup = runward.Supervisor()\n"
        environment = os.environ | {"PYTHONPATH": str(self.root), "RUNWARD_HOME": str(self.home)}
        argv = [sys.executable, "-u", "-c", prelude + code, *args]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(argv, env=environment, cwd=self.scratch, text=True, **pipes)
