"""Which sockets and processes a sandbox reaches, under each version of Landlock."""

import contextlib
import errno
import json
import os
import select
import signal
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from support import hosts

PYTHON = "/usr/bin/python3"
PRELUDE = """
import errno, fcntl, json, os, signal, socket, subprocess, sys, threading, time
given = json.loads(sys.argv[1])
def outcome(action, *arguments):
    try:
        action(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "ok"
def dial(address):
    family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET
    with socket.socket(family) as client:
        return outcome(client.connect, address if isinstance(address, str) else tuple(address))
def serve(address, family=socket.AF_UNIX):
    server = socket.socket(family)
    server.bind(address)
    server.listen(4096)
    return server
def say(*values):
    print(json.dumps(values), flush=True)
"""


def argv_for(code, given=None):
    return [PYTHON, "-I", "-c", PRELUDE + textwrap.dedent(code), json.dumps(given)]


@pytest.fixture(params=["1", "2", "4", "6", "own"])
def level(request, monkeypatch):
    monkeypatch.setenv("RUNWARD_FORCE_LANDLOCK", request.param)


@pytest.fixture
def inside(sup, project):
    """Runs Python in a sandbox, and returns what it said and what it was denied."""

    def run(code, given=None, **fields):
        fields = {"cwd": project, "sandbox": True, "timeout_s": 50, **fields}
        done = sup.run(argv_for(code, given), **fields)
        assert done.success, (done.error, done.stderr)
        return json.loads(done.stdout), [(each["kind"], each["what"]) for each in done.denied or []]

    return run


@pytest.fixture
def stranger():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


@contextlib.contextmanager
def unix_server(address):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(address))
        server.listen()
        yield server


def was_reached(server):
    server.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        server.accept()[0].close()
        return True
    return False


def test_its_own_servers_are_reached_and_anothers_is_not(level, inside, stranger):
    port = stranger.getsockname()[1]
    code = """
        exact, everywhere = serve(("127.0.0.1", 0), 2), serve(("", 0), 2)
        closed = serve(("127.0.0.1", 0), 2).getsockname()
        say(dial(exact.getsockname()), dial(everywhere.getsockname()), dial(closed),
            dial(("127.0.0.1", given)), dial(("0.0.0.0", given)))
    """
    said, denied = inside(code, port)
    assert said == ["ok", "ok", "ECONNREFUSED", "EACCES", "EACCES"]
    assert denied == [("connect", f"127.0.0.1:{port}")]
    assert not was_reached(stranger)

    assert inside(code, port, allow_ports=[port]) == (["ok", "ok", "ECONNREFUSED", "ok", "ok"], [])


def test_listening_on_the_same_port_elsewhere_opens_nothing(inside, stranger):
    code = 'decoy = serve(("127.0.0.2", given), 2); say(dial(("127.0.0.1", given)))'
    assert inside(code, stranger.getsockname()[1])[0] == ["EACCES"]


def test_no_socket_can_send_without_connecting(level, inside, stranger):
    code = """
        kinds = [(2, 2, 1), (2, 2, 136), (1, 2), (1, 3), (2, 1, 262), (2, 1, 132), (40, 1)]
        say(*(outcome(socket.socket, *kind) for kind in kinds),
            outcome(socket.socketpair, 1, 2),
            outcome(socket.socket, socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_USERSOCK),
            outcome(socket.socket().setsockopt, 6, TCP_FASTOPEN_CONNECT := 30, 1),
            outcome(socket.socket().sendto, b"x", socket.MSG_FASTOPEN, tuple(given)),
            outcome(socket.socket().setsockopt, 0, socket.IP_OPTIONS, bytes([1, 1, 1, 1])))
    """
    assert inside(code, stranger.getsockname())[0] == ["EACCES"] * 12


UDP = """
    udp, to = socket.socket(type=socket.SOCK_DGRAM), tuple(given)
    udp.bind(("127.0.0.1", 0))
    group = socket.inet_aton("239.255.0.1") + socket.inet_aton("127.0.0.1")
    outcome(udp.setsockopt, 1, SO_DETACH_FILTER := 27, 0)
    say(outcome(udp.sendto, b"x", to), outcome(udp.sendmsg, [b"x"], [], 0, to),
        outcome(udp.sendmsg, [bytes(60000)], [], socket.MSG_MORE, to),
        outcome(udp.connect, to),
        outcome(udp.setsockopt, 0, socket.IP_ADD_MEMBERSHIP, group))
"""


@pytest.fixture
def udp_stranger():
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        yield server.getsockname()
        assert select.select([server], [], [], 0)[0] == []


def test_a_udp_socket_sends_nothing(level, inside, udp_stranger):
    said, denied = inside(UDP, udp_stranger)
    assert said == ["EACCES", "EPIPE", "EPIPE", "EACCES", "EACCES"]
    assert denied == [("connect", f"UDP to 127.0.0.1:{udp_stranger[1]}")]


def test_a_udp_socket_sends_nothing_where_descriptors_cannot_be_copied(project, udp_stranger):
    assert "ok" not in as_in_docker(project, UDP, udp_stranger)


def test_a_udp_socket_hears_nothing(sup, project):
    code = """
        udp = socket.socket(type=socket.SOCK_DGRAM)
        udp.bind(("127.0.0.1", 0))
        outcome(udp.setsockopt, 1, SO_DETACH_FILTER := 27, 0)
        say(udp.getsockname()[1])
        input()
        say(outcome(udp.recv, 1, socket.MSG_DONTWAIT))
    """
    run = sup.start(argv_for(code), cwd=project, sandbox=True, stdin="pipe", timeout_s=50)
    run.wait(30, until_output="\\]")
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.sendto(b"x", ("127.0.0.1", *json.loads(run.output())))
    run.send("\n")
    assert run.wait().success and run.output().endswith(b'["EAGAIN"]\n')


def test_a_connection_keeps_its_manners(level, inside):
    code = """
        import asyncio
        server = serve(("127.0.0.1", 0), 2)
        client = socket.socket()
        client.setsockopt(6, socket.TCP_NODELAY, 1)
        client.connect(server.getsockname())
        said = [os.get_blocking(client.fileno()), client.getsockopt(6, socket.TCP_NODELAY),
                outcome(client.connect, server.getsockname())]
        client.close()
        said.append(server.accept()[0].recv(1) == b"")

        async def without_blocking():
            _, writer = await asyncio.open_connection(*server.getsockname())
            writer.close()
        said.append(outcome(asyncio.run, without_blocking()))

        full = serve(os.environ["TMPDIR"] + "/full")
        full.listen(0)
        dial(full.getsockname())
        waiter = threading.Thread(target=lambda: said.append(dial(full.getsockname())))
        waiter.start()
        # The broker goes on answering while that one waits.
        assert dial(server.getsockname()) == "ok"
        full.accept()
        waiter.join()
        say(*said)
    """
    assert inside(code) == ([True, 1, "EISCONN", True, "ok", "ok"], [])


def test_unix_sockets_are_its_own_wherever_they_lie(level, inside, project, outside):
    code = """
        names = ["here", os.getcwd() + "/whole", os.environ["TMPDIR"] + "/s", "\\0own" + given]
        servers = [serve(name) for name in names]
        os.symlink(given + "/socket", "link")
        say([server.getsockname() for server in servers[:3]] == names[:3], [*map(dial, names)],
            [*map(dial, ["owners", given + "/socket", "link", "\\0" + given])],
            dial("absent"), outcome(serve, given + "/new"), outcome(serve, ".mcp.json"))
    """
    addresses = [project / "owners", outside / "socket", f"\0{outside}"]
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(unix_server(address)) for address in addresses]
        said, denied = inside(code, str(outside))
        assert said == [True, ["ok"] * 4, ["EACCES"] * 4, "ENOENT", "EACCES", "EACCES"]
        connections = [what for kind, what in denied if kind == "connect"]
        assert connections == [f"{project}/owners", f"{outside}/socket", f"@{outside}"]
        assert not any(map(was_reached, servers))

        named = str(outside / "socket")
        assert inside("say(dial(given))", named, writable=[named]) == (["ok"], [])


def test_swapping_the_address_or_a_link_during_the_call_gains_nothing(inside, stranger, outside):
    code = """
        import ctypes, struct
        libc, seen = ctypes.CDLL(None, use_errno=True), set()
        tcp, unix = serve(("127.0.0.1", 0), 2), serve("own")
        address = ctypes.create_string_buffer(struct.pack("H", 2) + b"..\\x7f\\0\\0\\1", 16)
        link = os.environ["TMPDIR"] + "/link"

        def swap():
            while True:
                for port, target in ((tcp.getsockname()[1], os.getcwd() + "/own"), given):
                    address[2:4] = struct.pack(">H", port)
                    os.symlink(target, link + "~")
                    os.rename(link + "~", link)
        threading.Thread(target=swap, daemon=True).start()

        for _ in range(500):
            with socket.socket() as client:
                seen.add(f"tcp {libc.connect(client.fileno(), address, 16)}")
            seen.add(dial(link))
        say(*seen)
    """
    with unix_server(outside / "socket") as server:
        said, _ = inside(code, [stranger.getsockname()[1], f"{outside}/socket"])
        assert {"tcp 0", "tcp -1", "ok", "EACCES"} <= set(said)
        assert not was_reached(stranger) and not was_reached(server)


def test_a_race_puts_no_socket_in_a_protected_directory(level, sup, inside, project):
    for name in ("plain", ".claude"):
        (project / name).mkdir()
    (project / "other").symlink_to(".claude")
    swap = """
        import ctypes
        libc, until = ctypes.CDLL(None), time.monotonic() + 30
        say("ready")
        while time.monotonic() < until:
            libc.renameat2(-100, b"plain", -100, b"other", EXCHANGE := 2)
    """
    swapper = sup.start(argv_for(swap), cwd=project, sandbox=True)
    swapper.wait(30, until_output="ready")
    inside('say(*{outcome(serve, f"plain/{n}") for n in range(500)})')
    swapper.stop()
    assert list((project / ".claude").iterdir()) == []


def test_with_no_network_it_listens_on_no_port_of_the_kernels_choice(level, inside):
    code = 'say(outcome(socket.socket().listen), outcome(serve, ("127.0.0.1", 0), 2))'
    assert inside(code, no_network=True, allow_ports=[9])[0] == ["EACCES"] * 2


def test_the_projects_other_runs_and_services_are_reached(sup, inside, project, outside):
    code = """
        servers = serve(("127.0.0.1", int(os.environ["PORT"])), 2), serve(given)
        time.sleep(50)
    """

    def reach(name, **fields):
        path = f"{fields['cwd']}/{name}"
        run = sup.start(argv_for(code, path), port="auto", **fields)
        port = run.wait(30, until_ready=True).port
        wait = "while not os.path.exists(given[1]) or dial(given[1]) == 'ECONNREFUSED': pass\n"
        said, _ = inside(f"{wait}say(*map(dial, given))", [["127.0.0.1", port], path])
        run.stop()
        return said

    assert reach("a", cwd=project, sandbox=True) == ["ok", "ok"]
    assert reach("b", cwd=project) == ["ok", "EACCES"]
    assert reach("c", cwd=outside, sandbox=True) == ["EACCES", "EACCES"]
    assert reach("d", cwd=outside) == ["EACCES", "EACCES"]


def test_a_probe_and_kept_leftovers_are_held_to_the_same(sup, project, stranger):
    curl = "curl -sf -m 20 -o /dev/null"
    foreign = f"{curl} http://127.0.0.1:{stranger.getsockname()[1]}"
    run = sup.start(
        f"exec {PYTHON} -m http.server $PORT",
        shell=True,
        cwd=project,
        sandbox=True,
        timeout_s=50,
        port="auto",
        ready_command=f"{curl} http://localhost:$PORT && ! {foreign}",
    )
    port = run.wait(30, until_ready=True).port
    assert run.status().ready

    later = f"until test -e go; do sleep 0.05; done; {curl} 127.0.0.1:{port} && ! {foreign}"
    line = f"timeout 30 sh -c '{later} && echo held' &"
    done = sup.run(line, shell=True, cwd=project, sandbox=True, leftovers="keep", linger_s=0)
    (project / "go").touch()
    leftovers = sup.get(done.leftovers_run_id)
    assert [each["kind"] for each in leftovers.wait().denied] == ["connect"]
    assert leftovers.output() == b"held\n" and not was_reached(stranger)
    run.stop()


def test_a_listener_stays_known_among_many_that_have_closed(inside):
    code = """
        first = serve(("127.0.0.1", 0), 2), serve("first")
        for _ in range(300):
            serve(("127.0.0.1", 0), 2).close()
        say(*(dial(server.getsockname()) for server in first))
    """
    assert inside(code) == (["ok", "ok"], [])


def test_signals_reach_its_own_tree_alone(level, sup, inside):
    other = sup.start(["sleep", "50"])
    pid = other.status().pid
    code = """
        import ctypes
        child = subprocess.Popen(["sleep", "30"], start_new_session=True)
        orphan = int(subprocess.check_output("setsid sleep 30 >/dev/null & echo $!", shell=True))
        reader, _ = os.pipe()
        signal.signal(signal.SIGUSR1, lambda *_: None)
        say([outcome(os.kill, orphan, 9), outcome(os.killpg, child.pid, 9), outcome(os.kill, 0, 0),
             outcome(signal.pthread_kill, threading.get_ident(), signal.SIGUSR1),
             outcome(fcntl.fcntl, reader, fcntl.F_SETOWN, os.getpid())],
            [outcome(os.kill, given, 15), outcome(os.killpg, given, 15),
             outcome(os.kill, os.getppid(), 0)],
            ctypes.CDLL(None).tgkill(given, given, 15), child.wait())

        # Where this is accepted, Landlock withholds the signal.
        reader, writer = os.pipe()
        outcome(fcntl.fcntl, reader, fcntl.F_SETOWN, given)
        fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)
        os.write(writer, b"x")
        outcome(signal.pidfd_send_signal, os.pidfd_open(given), 15)
    """
    said, denied = inside(code, pid)
    assert said == [["ok"] * 5, ["EPERM"] * 3, -1, -signal.SIGKILL]
    assert denied == [("signal", f"process {pid} (sleep)"), ("signal", f"process group {pid}")]
    assert other.stop(signal="SIGUSR2").status.signal == "SIGUSR2"


def as_in_docker(project, code, given=None):
    """Like `inside`, where `pidfd_getfd` fails as it does under Docker's default profile."""
    script = """
done = sup.run(sys.argv[2:], cwd=sys.argv[1], sandbox=True, timeout_s=40)
assert done.success, done.stderr
print(done.stdout.decode())
"""
    prefix = hosts.failing(errno.EPERM, ["pidfd_getfd"])
    return json.loads(hosts.printed(prefix, script, project, *argv_for(code, given)))


def test_it_holds_where_descriptors_cannot_be_copied(project, stranger):
    code = """
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        server, unix = serve(("", port), 2), serve("own")
        client = socket.create_connection(("localhost", port))
        again = outcome(client.connect, ("127.0.0.1", port))
        client.close()
        say(server.accept()[0].recv(1) == b"", again, dial("own"), dial(given),
            server.getsockopt(1, socket.SO_BINDTODEVICE, 16).decode())
    """
    said = as_in_docker(project, code, stranger.getsockname())
    assert said == [True, "EISCONN", "ok", "EACCES", "lo\0"]
    assert not was_reached(stranger)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("selection", ["not install and not question", "install", "question"])
def test_hosts_in_a_network_of_its_own(tmp_path, selection):
    """Names and addresses that are not loopback's are tried only where they lead nowhere else."""
    unshare = ["unshare", "--net", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*unshare, "sh", "-c", "ip link set lo up"], capture_output=True).returncode:
        pytest.skip("it needs `ip`, and a network namespace")

    cases = Path(__file__).with_name("host_cases.py")
    argv = [
        *unshare,
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "--tb=short",
        cases,
    ]
    done = subprocess.run(
        [*argv, "-k", selection, f"--basetemp={tmp_path}/t"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
