"""`ports`, `rss_bytes` and `last_line`, which a status has only when asked."""

import asyncio
import socket
import sys

import pytest

import runward.aio
from support import trees
from support.mcp_client import serve

#: Listens twice, in a session of its own, and holds 40 MiB.
SERVER = """\
import os, socket, time
if os.fork():
    os.wait()
    raise SystemExit
os.setsid()
held = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
client = socket.create_connection(held[0].getsockname())
memory = b"x" * (40 << 20)
print("ports", *sorted(each.getsockname()[1] for each in held), flush=True)
time.sleep(40)
"""


@pytest.fixture
def server(sup):
    run = sup.start([sys.executable, "-c", SERVER], name="server")
    line = run.poll(until_output=r"ports.*\n", wait_s=30).stdout.strip()
    yield run, line, [int(word) for word in line.split()[1:]]
    run.stop()


def test_each_run_has_its_own_trees_ports_and_memory_and_only_when_asked(sup, server):
    run, line, ports = server
    other = sup.start(["sleep", "40"])
    sup.run(["echo", "done"])
    with socket.create_server(("127.0.0.1", 0)):
        ended, quiet, serving = sup.list(details=True)
    other.stop()

    assert (serving.ports, serving.last_line) == (ports, line)
    assert serving.rss_bytes > 40 << 20 > quiet.rss_bytes > 0
    assert (quiet.ports, quiet.last_line) == ([], None)
    assert (ended.ports, ended.rss_bytes, ended.last_line) == (None, None, "done")
    assert run.status(details=True).ports == ports
    for plain in (run.status(), run.wait(0), sup.list()[2]):
        assert plain.to_json().keys().isdisjoint(("ports", "rss_bytes", "last_line", "cpu_s"))


def test_async_code_gets_them_too(server):
    run, _, ports = server

    async def look():
        async with runward.aio.Supervisor() as sup:
            return await (await sup.get(run.id)).status(details=True), await sup.list(details=True)

    status, (listed,) = asyncio.run(look())
    assert status.ports == listed.ports == ports


@pytest.mark.parametrize(
    ("script", "line"),
    [
        (r"printf 'a\nb\n\n  \n'", "b"),
        (r"printf 'a\nopen'", "open"),
        (r"printf '\033[31m1/3\r2/3\r3/3\033[0m'", "3/3"),
        ("echo out; sleep .3; echo err >&2", "err"),
        ("echo err >&2; sleep .3; echo out", "out"),
        ("seq 100000", "100000"),
        ("printf %0500d 0", "0" * 200 + "..."),
        ("true", None),
    ],
)
def test_the_last_line_is_the_last_that_a_person_would_see(sup, script, line):
    run = sup.get(sup.run(script, shell=True).id)
    assert run.status(details=True).last_line == line


def test_the_mark_of_a_restart_is_not_the_last_line(sup, tmp_path):
    script = "test -e seen && exec sleep 40; touch seen; echo why; exit 1"
    run = sup.start(script, shell=True, cwd=tmp_path, restart="on_failure", restart_delay_s=0)
    run.wait(30, until_output="attempt 2")
    assert run.status(details=True).last_line == "why"
    run.stop()


def test_the_fallback_counts_the_programs_group(each_sup):
    run = each_sup.start("sleep 40 & sleep 40", shell=True)
    trees.await_sleepers(run, 2)
    assert run.status(details=True).rss_bytes > max(each.rss_bytes for each in run.processes())
    run.stop()


def test_a_wait_for_the_wrong_port_says_where_it_listens(sup, server):
    run, _, ports = server
    hint = f"It listens on ports {ports[0]}, {ports[1]}, and not on 1."
    assert run.wait(0.05, until_port=1).warnings == [hint]
    assert run.poll(wait_s=0.05, until_port=1).status.warnings == [hint]

    deaf = sup.start(["sleep", "40"], port="auto")
    status = deaf.wait(0.05, until_ready=True)
    deaf.stop()
    assert status.warnings == [
        f"It does not listen on port {status.port}, or on any other TCP port."
    ]


def test_mcp_shows_them_in_a_list_and_a_poll(server):
    run, line, ports = server
    with serve() as client:
        (row,) = client.call("run_list")["runs"]
        polled = client.call("run_poll", run_id=run.id)
    for reply in (row, polled):
        assert (reply["ports"], reply["last_line"]) == (ports, line)
        assert reply["rss_bytes"] > 40 << 20
