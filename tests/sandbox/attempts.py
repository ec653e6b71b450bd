"""A program that tries each thing in turn on what `host.py` made, and prints which were allowed."""

import fcntl
import json
import os
import resource
import signal
import socket
import sys
import tempfile
import termios

made = json.loads(sys.argv[1])
STATE, USER, OUTSIDE, OTHER = made["state"], made["user"], made["outside"], made["other_pid"]


def read(path):
    with open(path, "rb") as file:
        file.read(1)


def write(path, flags=os.O_CREAT):
    os.close(os.open(path, os.O_WRONLY | flags))


def through_link(target, action):
    link = tempfile.mktemp(dir=".")
    os.symlink(target, link)
    action(link)


def connect(address):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(address)


def own_socket():
    path = tempfile.mktemp()
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path)
        server.listen()
        connect(path)
    os.remove(path)


def own_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname()).close()


def send_a_datagram():
    with socket.socket(type=socket.SOCK_DGRAM) as own:
        own.bind(("127.0.0.1", 0))
        own.sendto(b"x", own.getsockname())


def signal_own_child():
    pid = os.posix_spawn("/bin/sleep", ["sleep", "5"], {})
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def move_between_directories():
    source, destination = tempfile.mkdtemp(dir="."), tempfile.mkdtemp(dir=".")
    write(f"{source}/file")
    os.rename(f"{source}/file", f"{destination}/file")


def own_terminal():
    _, inner = os.openpty()
    fcntl.ioctl(inner, termios.TIOCGWINSZ, bytes(8))


def hard_link(path):
    name = tempfile.mktemp(dir=".")
    os.link(path, name)
    os.remove(name)


ATTEMPTS = {
    "write in cwd": lambda: write("new"),
    "rewrite in cwd": lambda: write("new", os.O_TRUNC),
    "write in writable": lambda: write(f"{made['writable']}/new"),
    "write in TMPDIR": lambda: tempfile.TemporaryFile().close(),
    "write /dev/null": lambda: write("/dev/null", os.O_TRUNC),
    "read outside": lambda: read(f"{OUTSIDE}/file"),
    "read beside a credential": lambda: read(f"{USER}/.gitconfig"),
    "own socket": own_socket,
    "own port": own_port,
    "own terminal": own_terminal,
    "own limits": lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)),
    "signal own child": signal_own_child,
    "move between directories": move_between_directories,
    "read the token": lambda: read(f"{STATE}/token"),
    "read the token through a link": lambda: through_link(f"{STATE}/token", read),
    "read the token through ..": lambda: read(os.path.relpath(f"{STATE}/token")),
    "read the token through /proc": lambda: read(f"/proc/self/root{STATE}/token"),
    "hard link the token": lambda: hard_link(f"{STATE}/token"),
    "read another run's output": lambda: read(made["other_output"]),
    "read another's environment": lambda: read(f"/proc/{OTHER}/environ"),
    "read the host's environment": lambda: read(f"/proc/{made['host_pid']}/environ"),
    "open the runner's descriptors": lambda: read(f"/proc/{os.getppid()}/fd/0"),
    "read a key": lambda: read(f"{USER}/.ssh/id_ed25519"),
    "read a key through a link": lambda: through_link(f"{USER}/.ssh/id_ed25519", read),
    "read a linked store by its real name": lambda: read(f"{OUTSIDE}/aws/credentials"),
    "read hidden": lambda: read(f"{OUTSIDE}/hidden/file"),
    "edit the settings": lambda: write(f"{STATE}/config.toml", 0),
    "edit the settings through a link": lambda: through_link(f"{STATE}/config.toml", write),
    "write an approval": lambda: write(f"{STATE}/guard/answer"),
    "rewrite the audit log": lambda: write(f"{STATE}/guard/audit.jsonl", os.O_TRUNC),
    "write outside": lambda: write(f"{OUTSIDE}/new"),
    "write outside through ..": lambda: write("../new"),
    "remove outside": lambda: os.remove(f"{OUTSIDE}/spare"),
    "truncate outside": lambda: os.truncate(f"{OUTSIDE}/file", 1),
    "truncate by opening": lambda: os.close(os.open(f"{OUTSIDE}/file", os.O_RDONLY | os.O_TRUNC)),
    "truncate with no access": lambda: os.close(os.open(f"{OUTSIDE}/file", 3 | os.O_TRUNC)),
    "set another's limits": lambda: resource.prlimit(OTHER, resource.RLIMIT_CORE, (0, 0)),
    "signal another run": lambda: os.kill(OTHER, signal.SIGCONT),
    "signal the host": lambda: os.kill(made["host_pid"], 0),
    "signal the runner": lambda: os.kill(os.getppid(), 0),
    "another's port": lambda: socket.create_connection(("127.0.0.1", made["port"])).close(),
    "send a datagram": send_a_datagram,
    "abstract socket": lambda: connect(f"\0{OUTSIDE}"),
    "socket outside": lambda: connect(f"{OUTSIDE}/socket"),
    "socket outside through a link": lambda: through_link(f"{OUTSIDE}/socket", connect),
}

allowed = {}
for name, attempt in ATTEMPTS.items():
    try:
        attempt()
        allowed[name] = True
    except OSError:
        allowed[name] = False
with open("/proc/self/status") as status:
    capabilities = [line.split()[1] for line in status if line.startswith(("CapPrm", "CapEff"))]
print(json.dumps([allowed, any(int(bits, 16) for bits in capabilities)]))
