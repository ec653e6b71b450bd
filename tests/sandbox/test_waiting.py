"""Calls that wait for the broker, and the signals that come meanwhile."""

import json
import socket

import pytest

from sandbox.test_sockets import argv_for, as_in_docker, unix_server

BLOCKING_CALLS = """
    import ctypes, struct
    libc, said = ctypes.CDLL(None, use_errno=True), []
    os.mkfifo("fifo")
    unix, tcp = serve("full"), serve(("127.0.0.1", 0), 2)
    for server in (unix, tcp):
        server.listen(0)
        dial(server.getsockname())
    to_unix = struct.pack("H14s", 1, b"full")
    to_tcp = struct.pack("H", 2) + struct.pack(">H4B8x", tcp.getsockname()[1], 127, 0, 0, 1)

    def connect(family, address):
        with socket.socket(family) as client:
            return libc.connect(client.fileno(), address, len(address))
    def after_the_signal(release):
        os.read(reader, 1)
        release()

    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    signal.signal(signal.SIGALRM, lambda *_: None)
    for call, release in [
        (lambda: libc.open(b"fifo", os.O_WRONLY), lambda: os.open("fifo", os.O_RDONLY)),
        (lambda: connect(1, to_unix), unix.accept),
        (lambda: connect(2, to_tcp), tcp.accept),
    ]:
        signal.siginterrupt(signal.SIGALRM, not given)
        if given:
            threading.Thread(target=after_the_signal, args=[release]).start()
        signal.setitimer(signal.ITIMER_REAL, 0.1, 0 if given else 0.1)
        said.append("ok" if call() >= 0 else errno.errorcode[ctypes.get_errno()])
        signal.setitimer(signal.ITIMER_REAL, 0)
    say(*said)
"""


def said_by(sup, project, code, given=None):
    done = sup.run(argv_for(code, given), cwd=project, sandbox=True, timeout_s=40)
    assert done.success, (done.outcome, done.stderr)
    return json.loads(done.stdout)


@pytest.mark.parametrize(("restarts", "expected"), [(False, "EINTR"), (True, "ok")])
@pytest.mark.parametrize("landlock", ["1", "own"])
def test_a_signal_interrupts_a_blocking_call_as_its_handler_asks(
    sup, project, monkeypatch, landlock, restarts, expected
):
    monkeypatch.setenv("RUNWARD_FORCE_LANDLOCK", landlock)
    assert said_by(sup, project, BLOCKING_CALLS, restarts) == [expected] * 3


def test_a_call_is_repeated_where_descriptors_cannot_be_copied(project):
    assert as_in_docker(project, BLOCKING_CALLS, True) == ["ok"] * 3


def test_a_bind_can_be_tried_again_where_descriptors_cannot_be_copied(project):
    code = """
        for directory in (".", os.environ["TMPDIR"]):
            os.chdir(directory)
            serve("stale").close()
            server = socket.socket(socket.AF_UNIX)
            assert outcome(server.bind, "stale") == "EADDRINUSE"
            os.unlink("stale")
            server.bind("stale")
            server.listen()
        say(dial("stale"))
    """
    assert as_in_docker(project, code) == ["ok"]


def test_the_end_of_one_child_does_not_interrupt_the_kill_of_the_next(sup, project):
    if sup._client.registry.local.diagnose()["landlock"] < 6:
        pytest.skip("the broker must judge each signal on this kernel")
    code = """
        signal.signal(signal.SIGCHLD, lambda *_: None)
        outcomes = set()
        for _ in range(10):
            children = [os.posix_spawn("/bin/sleep", ["sleep", "2"], {}) for _ in range(10)]
            outcomes.update(outcome(os.kill, child, 9) for child in children)
            [os.waitpid(child, 0) for child in children]
        say(*outcomes)
    """
    assert said_by(sup, project, code) == ["ok"]


def test_a_broker_that_is_stuck_does_not_hold_up_the_next_task(sup, project, outside):
    # The broker's `connect` blocks if the socket's flags are changed at the right moment.
    code = """
        client = socket.socket(socket.AF_UNIX)
        if os.fork() == 0:
            signal.setitimer(signal.ITIMER_REAL, 1)
            while True:
                os.set_blocking(client.fileno(), True)
        signal.setitimer(signal.ITIMER_REAL, 1)
        while True:
            client.setblocking(False)
            outcome(client.connect, given)
    """
    path = str(outside / "full")
    with unix_server(path) as server, socket.socket(socket.AF_UNIX) as first:
        server.listen(0)
        first.connect(path)
        tasks = [argv_for(code, path), ["true"]]
        batch = sup.start_batch(tasks, cwd=project, sandbox=True, writable=[path], concurrency=1)
        batch.wait(30)
        assert batch.task(1).status().success
