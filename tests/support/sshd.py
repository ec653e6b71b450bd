"""A real OpenSSH server on loopback, with throwaway keys and a home directory of its own."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile

import pytest

from support import RUNWARD, eventually, processes
from support.programs import free_port

SSHD = "/usr/sbin/sshd"


def require_sshd():
    if not (os.path.exists(SSHD) and shutil.which("ssh")):
        required = os.environ.get("RUNWARD_REQUIRE_TARGETS") == "1"
        (pytest.fail if required else pytest.skip)("OpenSSH's server and client are needed")


def make_key(path):
    """Writes a new key pair, and returns the public key."""
    path.unlink(missing_ok=True)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return path.with_suffix(".pub").read_text()


class Sshd:
    """Reached with `ssh -F client_config box`. Sessions find `runward` on their PATH."""

    HOST = "box"

    def __init__(self, directory):
        require_sshd()
        self.directory = directory
        #: HOME in its sessions, which keeps the real user's login scripts and state out of them.
        self.user_home = directory / "user"
        self.runward_home = self.user_home / "state"
        self.client_config = directory / "ssh_config"
        self.log = directory / "log"
        self.port = free_port()
        self.process = None
        self.user_home.mkdir(parents=True)
        make_key(directory / "user_key")
        (directory / "known_hosts").write_text(f"{self.HOST} {self.change_host_key()}")
        self.client_config.write_text(
            f"""Host {self.HOST}
            HostName 127.0.0.1
            Port {self.port}
            Host *
            HostKeyAlias {self.HOST}
            IdentityFile "{directory}/user_key"
            IdentitiesOnly yes
            IdentityAgent none
            BatchMode yes
            UserKnownHostsFile "{directory}/known_hosts"
            GlobalKnownHostsFile /dev/null
            KexAlgorithms curve25519-sha256
            """
        )
        (directory / "sshd_config").write_text(
            f"""ListenAddress 127.0.0.1:{self.port}
            HostKey "{directory}/host_key"
            AuthorizedKeysFile "{directory}/user_key.pub"
            AuthenticationMethods publickey
            PermitOpen 127.0.0.1:{self.port}
            PermitUserRC no
            LogLevel VERBOSE
            PidFile none
            UsePAM no
            StrictModes no
            SetEnv "HOME={self.user_home}" "RUNWARD_HOME={self.runward_home}" """
            f'"PATH={os.path.dirname(RUNWARD)}:/usr/bin:/bin"\n'
        )

    def configure_client(self, *lines):
        """Adds settings for `HOST` to the client's file."""
        with self.client_config.open("a") as file:
            print("", f"Host {self.HOST}", *lines, sep="\n", file=file)

    def change_host_key(self):
        return make_key(self.directory / "host_key")

    def start(self):
        if os.getuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        with self.log.open("w") as log:
            argv = [SSHD, "-D", "-e", "-f", self.directory / "sshd_config"]
            self.process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stderr=log)
        eventually(lambda: "listening" in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()
        return self

    def stop(self):
        """Stops listening. Sessions that are open go on."""
        self.process.terminate()
        self.process.wait()

    __enter__ = start

    def __exit__(self, *exception):
        self.stop()

    def connections(self):
        """How many there have been since it last started."""
        return self.log.read_text().count("Connection from")

    def logins(self):
        return self.log.read_text().count("Accepted publickey")

    def servers(self):
        """The pids of the `runward serve-target` processes in its sessions."""
        return [
            pid
            for pid in processes.descendants(self.process.pid)
            if processes.command_line(pid).endswith(f"{RUNWARD} serve-target")
        ]

    def clients(self):
        """The pids of the `ssh` processes that were started from here for this server."""
        opening = f"ssh -F {self.client_config} "
        return [
            pid
            for pid in processes.descendants()
            if processes.command_line(pid).startswith(opening)
        ]

    @contextlib.contextmanager
    def control_master(self):
        """A shared connection. Gives the start of an `ssh` command that goes through it."""
        # A socket's path is too short to lie under pytest's directories.
        with tempfile.TemporaryDirectory() as scratch:
            path = os.path.join(scratch, "master")
            shared = ["ssh", f"-oControlPath={path}", "-F", str(self.client_config)]
            with subprocess.Popen([*shared, "-MN", self.HOST], stdin=subprocess.DEVNULL) as master:
                try:
                    eventually(lambda: os.path.exists(path))
                    yield shared
                finally:
                    master.terminate()

    def settings(self, name, **changes):
        """The text of `config.toml` for a target on this server."""
        values = {
            "kind": "ssh",
            "host": self.HOST,
            "ssh_config": str(self.client_config),
            # A busy test machine must not be taken for a dead link.
            "connect_timeout_s": 60,
        } | changes
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in values.items()]
        return f"[targets.{name}]\n{''.join(lines)}"

    def allow(self, home, /, name="tb", **changes):
        """Makes this the only target in the settings under `home`, and returns its name."""
        home.mkdir(exist_ok=True)
        (home / "config.toml").write_text(self.settings(name, **changes))
        return name
