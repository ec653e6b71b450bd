"""A real Ray cluster that can reach nothing outside.

Ray contacts public and cloud-metadata addresses unless told not to. So the cluster, and every
process that connects to it, runs in a network namespace that has only loopback, with the settings
of `_environment`. Run as a script inside that namespace, this file is the cluster's parent.
"""

import fcntl
import functools
import importlib.util
import json
import os
import shlex
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

_ROOTLESS = os.geteuid() != 0
_UNSHARE = ["unshare", "--net", *(["--map-root-user"] if _ROOTLESS else [])]
_NSENTER = ["nsenter", "--net", *(["--user", "--preserve-credentials"] if _ROOTLESS else [])]
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


@functools.cache
def _what_is_missing():
    if importlib.util.find_spec("ray") is None:
        return "Ray is not installed"
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        return "unshare and nsenter are not installed"
    if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        return "network namespaces are not available"
    return None


def _environment(home):
    return {
        "HOME": str(home),
        "PATH": os.environ["PATH"],
        "RAY_TMPDIR": str(home),
        "RAY_AUTH_MODE": "token",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # At Ray's usual niceness, its workers would starve on a busy machine.
        "RAY_worker_niceness": "0",
    }


class RayCluster:
    """A head and further nodes, with the given numbers of CPUs."""

    def __init__(self, *cpus):
        import pytest

        if missing := _what_is_missing():
            (pytest.fail if os.environ.get("RUNWARD_REQUIRE_TARGETS") else pytest.skip)(missing)
        # Not under pytest's directory, whose path is too long for Ray's sockets.
        self.home = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        environment = _environment(self.home)
        self._parent = subprocess.Popen(
            [*_UNSHARE, sys.executable, "-P", __file__],
            env=environment,
            cwd=self.home,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        #: An interpreter that runs inside the namespace, or not at all.
        self.python = self.home / "python"
        try:
            #: Each has the node's `id`, the `pid` of its raylet and the cluster's `address`.
            self.nodes = [self.add_node(each) for each in cpus]
        except BaseException:
            self.close()
            raise
        self.address = self.nodes[0]["address"]
        #: Where runward keeps the head's batches and each node's chunks.
        self.state_directory = self.home / "ray/session_latest/runward"
        enter = [*_NSENTER, "--target", str(self._parent.pid), "env", "-i"]
        enter += [*(f"{name}={value}" for name, value in environment.items()), sys.executable]
        self.python.write_text(f'#!/bin/sh\nexec {shlex.join(enter)} "$@"\n')
        self.python.chmod(0o700)

    def _order(self, *order):
        print(json.dumps(order), file=self._parent.stdin, flush=True)
        answer = self._parent.stdout.readline()
        assert answer, "the cluster's parent has ended"
        return json.loads(answer)

    def add_node(self, cpus):
        return self._order("add", cpus)

    def actors(self, kind, node=None):
        """The pids of the actors of a class, which Ray shows in their command lines."""
        from support import processes

        workers = processes.descendants(node["pid"] if node else self._parent.pid)
        return [pid for pid in workers if processes.command_line(pid).startswith(f"ray::{kind}")]

    def shut_down(self):
        """Ends Ray. The namespace stays, for clients to find nothing in."""
        self._order("shut_down")

    def allow(self, home, name="cluster", **settings):
        """Puts the cluster on a state directory's allowlist, and returns the target's name."""
        settings = {"kind": "ray", "address": self.address, "python": str(self.python), **settings}
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in settings.items()]
        home.mkdir(exist_ok=True)
        with open(home / "config.toml", "a") as file:
            file.writelines([f"[targets.{name}]\n", *lines])
        return name

    def close(self):
        self.python.unlink(missing_ok=True)
        self._parent.communicate(timeout=120)
        shutil.rmtree(self.home, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


def _serve():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this is not our own namespace"
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    orders, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        for order, *arguments in map(json.loads, orders):
            answer = None
            if order == "add":
                node = cluster.add_node(
                    node_ip_address="127.0.0.1",
                    include_dashboard=False,
                    num_cpus=arguments[0],
                    num_gpus=0,
                    resources={"TPU": 0},
                    object_store_memory=80 << 20,
                )
                raylet = node.all_processes["raylet"][0].process
                answer = {"id": node.node_id, "pid": raylet.pid, "address": cluster.address}
            else:
                cluster.shutdown()
            print(json.dumps(answer), file=answers, flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    _serve()
