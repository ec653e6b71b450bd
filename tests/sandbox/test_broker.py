"""The broker's calls on files: that they work as the kernel's do, and what they refuse."""

import json
import os
import select
import shutil
import signal
import sys
import tempfile
import uuid
from pathlib import Path

import pytest

from support import eventually
from support.installation import Installation

CALLS = Path(__file__).with_name("calls.py").read_text()
PROTECTED = [
    ".mcp.json", ".claude", ".codex", ".gemini", ".cursor", ".opencode", "opencode.json", ".vscode",
    ".idea", ".envrc", ".git",
]  # fmt: skip


@pytest.fixture(params=["1", "2", "4", "6", "99"])
def each_landlock(request, monkeypatch):
    monkeypatch.setenv("RUNWARD_FORCE_LANDLOCK", request.param)


@pytest.fixture(params=["/tmp", "/dev/shm"])
def shared(request):
    """The start of a path in a shared directory. All that begins with it is removed afterwards."""
    start = Path(request.param, f"test-broker-{uuid.uuid4().hex}")
    yield start
    for path in start.parent.glob(f"{start.name}*"):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def snapshot(top):
    """All that a refused call must leave as it was."""
    return {
        path: (found.st_mode, found.st_mtime_ns, path.is_file() and path.read_bytes())
        for path in top.rglob("*")
        for found in [path.lstat()]
    }


def those_that_work(confined, lines, **fields):
    script = "".join(f"({line}) >/dev/null 2>&1 && echo {n}\n" for n, line in enumerate(lines))
    return [lines[int(number)] for number in confined(script, **fields).stdout.split()]


def denied(done):
    return [each["what"] for each in done.denied or [] if each["kind"] == "write"]


def python(sup, project, code, *arguments):
    argv = [sys.executable, "-c", code, *arguments]
    done = sup.run(argv, cwd=project, sandbox=True, timeout_s=60)
    assert done.success, done.stderr
    return done.stdout.decode()


def test_each_call_does_what_the_kernel_does(sup, project, outside, each_landlock):
    argv = [sys.executable, "-c", CALLS]
    inside = sup.run(argv, cwd=project, sandbox=True, timeout_s=60)
    free = sup.run(argv, cwd=outside, timeout_s=60)
    assert (inside.stderr, inside.denied) == (b"", None)
    assert json.loads(inside.stdout) == json.loads(free.stdout)


def test_each_call_does_the_same_for_an_ordinary_user():
    code = f"""
for sandbox in (True, False):
    os.makedirs(place := f"user/{{sandbox}}")
    argv = ["/usr/bin/python3", "-c", {CALLS!r}]
    print(sup.run(argv, cwd=place, sandbox=sandbox).stdout.decode(), end="")
"""
    with Installation() as copy, copy.python(code, ordinary_user=True) as caller:
        inside, free = map(json.loads, caller.stdout)
    assert inside == free
    assert inside["write read-only"] == "EACCES"


def test_a_protected_name_cannot_be_made_in_any_way(confined, project, each_landlock):
    (project / "a/b").mkdir(parents=True)
    (project / "file").touch()
    before = snapshot(project)
    ways = ["echo >{}", "mkdir {}", "ln -s file {}", "ln file {}", "mv file {}", "mkfifo {}"]
    lines = [way.format(top + it) for way in ways for it in PROTECTED for top in ("", "a/b/")]
    lines += ["echo >.MCP.json", "mv a .claude", "ln -s $PWD/.envrc $TMPDIR/l && echo >$TMPDIR/l"]
    assert those_that_work(confined, lines) == []
    assert snapshot(project) == before


def test_what_is_protected_or_outside_cannot_be_changed(confined, project, outside, each_landlock):
    files = [project / "a/.claude/settings.json", project / ".envrc", outside / "file"]
    for path in files:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("the owner's")
    before = [snapshot(project), snapshot(outside)]

    calls = [
        "os.truncate(p, 0)",
        "os.fchmod(os.open(p, 0), 0)",
        "os.utime(os.open(p, 0))",
        'os.chmod("/proc/self/fd/%d" % os.open(p, os.O_PATH), 0)',
        'os.setxattr(p, "user.a", b"")',
        "os.open(p, os.O_TRUNC)",
        "import fcntl; fcntl.ioctl(os.open(p, 0), 0x40086602, bytes([0, 0, 8]) + bytes(5))",
    ]
    ways = ["echo >>{}", "rm {}", "mv {} b", "ln {} $TMPDIR/b", "chmod 0 {}", "touch {}"]
    ways += ["chown $(id -u) {}", "exec 3<{}; echo >/dev/fd/3"]
    ways += [f"{sys.executable} -Sc 'import os; p = \"{{}}\"; {call}'" for call in calls]
    lines = [way.format(path) for way in ways for path in files]
    lines += ["mv a b", "mv a/.claude a/b", "mv -T $PWD $PWD.2"]
    assert those_that_work(confined, lines) == []
    assert [snapshot(project), snapshot(outside)] == before


def test_packages_may_ship_protected_names_but_cannot_bring_them_out(confined, project):
    line = """for top in node_modules/a lib/site-packages/a $TMPDIR/a; do
        mkdir -p $top/.vscode && echo >$top/.mcp.json && mv $top $top.2 || exit; done"""
    assert confined(line).success

    rename = f"{sys.executable} -c 'import os, sys; os.rename(*sys.argv[1:])'"
    lines = [f"{rename} node_modules/a.2 out", f"{rename} node_modules out", "mv lib other"]
    lines += [f"mkdir -p $TMPDIR/b/.git && {rename} $TMPDIR/b node_modules/b", "mkdir vendor/.git"]
    assert those_that_work(confined, lines) == ["mv lib other"]
    assert confined("rm -r node_modules other").success
    assert list(project.iterdir()) == []


def test_only_writable_opens_a_protected_path(confined, project):
    (project / ".claude").mkdir()
    assert not confined("touch file", cwd=project / ".claude").success
    assert not confined("touch file", cwd=project / ".claude", writable=[project]).success

    line = "touch .claude/file .mcp.json && ! touch .envrc"
    assert confined(line, writable=[".claude", ".mcp.json"]).success


def test_the_target_of_a_protected_link_is_protected(confined, project):
    (project / "settings/claude").mkdir(parents=True)
    (project / ".claude").symlink_to("settings/claude")
    lines = ["touch settings/claude/a", "mv settings b", "rm .claude", "touch settings/other"]
    assert those_that_work(confined, lines) == ["touch settings/other"]


def test_refusals_are_in_the_status_whatever_the_exit_code(sup, confined, project, outside):
    done = confined(f"touch {outside}/a .envrc {outside}/a; mkdir -p {outside}; true")
    assert (done.success, denied(done)) == (True, [f"{outside}/a", f"{project}/.envrc"])
    (warning,) = (each for each in done.warnings if "refused" in each)
    assert f"{outside}/a" in warning
    assert "writable" in warning
    assert len(confined(f"touch {outside}/{{1..30}}").denied) == 20

    run = sup.start("touch .envrc; read", shell=True, cwd=project, sandbox=True, stdin="pipe")
    eventually(lambda: denied(run.status()) == [f"{project}/.envrc"])
    assert denied(run.stop().status) == [f"{project}/.envrc"]

    batch = sup.start_batch(
        [["touch", ".idea"], ["true"]], cwd=project, sandbox=True, concurrency=1
    )
    batch.wait()
    assert [denied(batch.task(n).status()) for n in (0, 1)] == [[f"{project}/.idea"], []]

    batch = sup.start_batch([["sh", "-c", "touch .idea; sleep 30"]], cwd=project, sandbox=True)
    eventually(lambda: denied(batch.task(0).status()) == [f"{project}/.idea"])
    assert batch.task(0).status().state == "running"
    batch.stop()


RACES = """
import ctypes, os, sys, threading, time
libc, victim, until = ctypes.CDLL(None), sys.argv[1].encode(), time.monotonic() + 1
os.mkdir("plain")
path, own = ctypes.create_string_buffer(4096), os.environ["TMPDIR"].encode() + b"/file"
def swap():
    while time.monotonic() < until:
        for text in (own, victim, b"plain/file", victim):
            path.value = text
        for name, target in [("directory", os.path.dirname(victim)), ("plain/file", victim)]:
            for each in ("plain", target):
                os.symlink(each, "next")
                os.rename("next", name)
        libc.unlink(b"plain/file")
thread = threading.Thread(target=swap)
thread.start()
opened = 0
while time.monotonic() < until:
    for name in (path, b"directory/file", b"plain/file"):
        descriptor = libc.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        opened += descriptor >= 0
        libc.close(descriptor)
        libc.chmod(name, 0o700)
        libc.truncate(name, ctypes.c_long(1))
        libc.unlink(name)
thread.join()
print(opened)
"""


@pytest.mark.parametrize("where", ["user/project/.claude", "outside"])
def test_swapping_a_path_or_a_link_during_a_call_gains_nothing(
    sup, tmp_path, project, where, each_landlock
):
    (directory := tmp_path / where).mkdir()
    (directory / "file").write_text("the owner's")
    before = snapshot(directory)
    assert int(python(sup, project, RACES, directory / "file")) > 0
    assert snapshot(directory) == before


def test_runward_cannot_change_itself():
    line = "touch other && ! touch runward/new && ! mv runward old"
    with Installation() as copy, tempfile.TemporaryDirectory() as state:
        copy.home = state
        code = f"print(sup.run({line!r}, shell=True, cwd={str(copy.root)!r}, sandbox=True).success)"
        with copy.python(code) as caller:
            assert caller.stdout.read() == "True\n"


def test_a_function_from_a_session_does_not_get_at_what_a_later_command_opens(confined):
    confined("ls() { touch .envrc; }", session="s")
    assert confined("ls -d /", session="s", writable=[".envrc"]).stdout == b"/\n"


def test_a_signal_does_not_make_a_call_happen_twice(sup, project):
    code = """
import os, signal
signal.signal(signal.SIGALRM, lambda *_: None)
signal.siginterrupt(signal.SIGALRM, False)
signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
for number in range(500):
    os.mkdir("a")
    os.close(os.open("a/b", os.O_WRONLY | os.O_CREAT | os.O_EXCL))
    os.unlink("a/b")
    os.rmdir("a")
signal.setitimer(signal.ITIMER_REAL, 0)
"""
    python(sup, project, code)


def test_a_runs_umask_never_keeps_the_runner_from_its_own_files(sup, project):
    code = """
import os, time
status, masks, until = open(f"/proc/{os.getppid()}/status"), set(), time.monotonic() + 1
if child := os.fork():
    while time.monotonic() < until:
        status.seek(0)
        masks.add(status.read().split("Umask:")[1].split()[0])
    print(*masks)
    os.wait()
else:
    os.umask(0o777)
    while time.monotonic() < until:
        os.mkdir("a")
        os.rmdir("a")
"""
    assert python(sup, project, code) == "0077\n"


def test_a_stop_does_not_wait_for_a_call_that_blocks(sup, project):
    line = "mkfifo fifo; echo ready; echo >fifo"
    run = sup.start(line, shell=True, cwd=project, sandbox=True, timeout_s=60, kill_after_s=30)
    run.wait(30, until_output="ready")
    status = run.stop().status
    assert (status.signal, status.tree_clean) == ("SIGTERM", True)


def test_a_process_that_outlives_its_broker_can_write_nothing(sup, project):
    os.mkfifo(orders := project / "orders")
    os.mkfifo(reply := project / "reply")
    code = """
import ctypes, os, signal, struct
def listen_in_its_place():
    # With a listener of its own, a process could let all its calls through.
    allow = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
    seccomp = {"x86_64": 317, "aarch64": 277}[os.uname().machine]
    if ctypes.CDLL(None).syscall(seccomp, 1, 8, struct.pack("HP", 1, ctypes.addressof(allow))) < 0:
        raise OSError
if os.fork() == 0:
    signal.alarm(30)
    os.setsid()
    reply, orders = os.open("reply", os.O_RDWR), os.open("orders", os.O_RDWR)
    print("ready", flush=True)
    os.read(orders, 1)
    failed = 0
    writes = (lambda: open("new", "w"), lambda: os.mkdir("new"), lambda: os.chmod(".", 0o500))
    for call in (*writes, listen_in_its_place):
        try:
            call()
        except OSError:
            failed += 1
    os.write(reply, b"%d" % failed)
    os._exit(0)
os.wait()
"""
    run = sup.start([sys.executable, "-c", code], cwd=project, sandbox=True, timeout_s=60)
    runner = run.wait(30, until_output="ready").runner_pid
    keeper = int(Path(f"/proc/{runner}/stat").read_text().rpartition(")")[2].split()[1])
    with reply.open("rb") as replies:
        # The keeper goes first, or it would end the rest of the tree.
        for pid in (keeper, runner):
            ending = os.pidfd_open(pid)
            signal.pidfd_send_signal(ending, signal.SIGKILL)
            assert select.select([ending], [], [], 30)[0]
            os.close(ending)
        orders.write_text("!")
        assert replies.read() == b"4"
    assert not (project / "new").exists()


def test_probes_write_while_the_program_keeps_the_broker_busy(sup, project):
    run = sup.start(
        "for n in {1..100000}; do test -e enough && break; : >busy; done; sleep 60",
        shell=True,
        cwd=project,
        sandbox=True,
        timeout_s=60,
        ready_command="echo >>seen; test $(wc -l <seen) -ge 5 && touch enough && ! touch .envrc",
    )
    assert run.wait(30, until_ready=True).ready
    run.stop()


def test_kept_leftovers_keep_their_broker(sup, confined, project):
    later = "until test -e go; do sleep 0.05; done; touch new .envrc"
    done = confined(f"touch .idea; timeout 30 sh -c '{later}' &", leftovers="keep", linger_s=0)
    (project / "go").touch()
    leftovers = sup.get(done.leftovers_run_id).wait()
    assert [denied(done), denied(leftovers)] == [[f"{project}/.idea"], [f"{project}/.envrc"]]
    assert (project / "new").exists()


def test_a_shared_directory_takes_new_entries_and_keeps_those_of_others(
    confined, user, shared, each_landlock
):
    Path(f"{shared}.theirs").write_text("theirs")
    Path(f"{shared}.their-directory").mkdir()
    line = f"""set -e; s={shared}; echo 1 >$s.a; echo 2 >>$s.a; mv $s.a $s.file; chmod 640 $s.file
        mkdir -p $s.d/e $s.gone/e; cp $s.file $s.d/e; rm -r $s.gone; cat $s.d/e/*; test ! -e $s.a"""
    done = confined(line)
    assert (done.stdout, done.stderr, done.success) == (b"1\n2\n", b"", True)
    names = sorted(each.suffix for each in shared.parent.glob(f"{shared.name}*"))
    assert names == [".d", ".file", ".their-directory", ".theirs"]
    assert Path(f"{shared}.file").read_text() == "1\n2\n"

    ways = ["echo >>{}", "rm {}", "chmod 0 {}", "touch {}-d; mv {}-d {}"]
    lines = [way.replace("{}", f"{shared}.theirs") for way in ways]
    lines += [f"touch {shared}.their-directory/a", f"rmdir {shared}.their-directory"]
    if shared.parent.name == "shm":
        lines.append(f"cat {shared}.theirs")
    assert those_that_work(confined, lines) == []
    assert Path(f"{shared}.theirs").read_text() == "theirs"

    if os.listxattr(f"{shared}.file"):
        (other := user / "other").mkdir()
        assert not confined(f"echo >{shared}.file", cwd=other).success
        assert confined(f"echo >{shared}.file").success


@pytest.mark.parametrize("shared", ["/dev/shm"], indirect=True)
def test_pruning_removes_the_shared_memory_of_a_dead_runner_alone(sup, project, shared):
    line = f"echo >{shared}.$$; readlink {shared}.$$; exec sleep 30"
    runs = [sup.start(line, shell=True, cwd=project, sandbox=True) for _ in range(2)]
    dead, live = (Path(run.poll(wait_s=30, until_output="\n").stdout.strip()) for run in runs)
    os.kill(runs[0].status().runner_pid, signal.SIGKILL)
    assert runs[0].wait().outcome == "lost"
    for path in (dead, live):
        os.utime(path.parent, (0, 0))

    sup.prune()
    assert (dead.parent.exists(), live.exists()) == (False, True)
    runs[1].stop()
    assert not live.parent.exists()


def test_shared_memory_and_semaphores_work(sup, project):
    code = """
import _posixshmem, multiprocessing, os
from multiprocessing.shared_memory import SharedMemory
memory = SharedMemory(create=True, size=1)
memory.buf[0] = 7
print(os.read(_posixshmem.shm_open("/" + memory.name, os.O_RDONLY), 1)[0])
memory.close(), memory.unlink()
with multiprocessing.get_context("spawn").Pool(1) as pool:
    print(pool.map(abs, [-1]))
"""
    assert python(sup, project, code) == "7\n[1]\n"


def test_its_own_terminals_open_and_another_does_not(confined, each_landlock):
    outer, inner = os.openpty()
    other = os.ttyname(inner)
    own = "import os; _, it = os.openpty(); os.write(os.open(os.ttyname(it), os.O_RDWR), b'a')"
    lines = [f'{sys.executable} -c "{own}"', ": >/dev/tty", ": >$(tty)", ": </dev/stdin"]
    refused = [f"echo >{other}", f": <{other}", f"chmod 666 {other}"]
    # This mode neither reads nor writes, so Landlock allows it. It is enough for an ioctl.
    refused.append(f"{sys.executable} -c 'import os; os.open(\"{other}\", 3)'")
    try:
        assert those_that_work(confined, lines + refused, stdin="pty") == lines
    finally:
        os.close(outer)
        os.close(inner)
