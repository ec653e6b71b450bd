"""The HTTP server with OAuth, under long polls and over many calls."""

import contextlib
import json
import os
import select

import pytest

from harness import each_timed, interleave
from support import eventually, mcp_client, processes
from support.http_server import HttpServer, bearer, message
from support.issuer import Issuer

POLLS = 200
CALLS = 10_000


@pytest.fixture
def hosted(home):
    """A server, and a token for it."""
    with Issuer() as issuer, HttpServer(home, settings=issuer.settings()) as server:
        yield server, issuer.token(server.url)


def descriptors(server):
    return len(os.listdir(f"/proc/{server.process.pid}/fd"))


def resident_mib(server):
    return int(processes.stat(server.process.pid)[21]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def test_a_call_beside_long_polls(hosted, figure, rounds):
    server, token = hosted

    def send(connection, tool, **arguments):
        headers, body = message("tools/call", {"name": tool, "arguments": arguments})
        connection.request("POST", "/mcp", body, headers | bearer(token))

    # A bare connection: the SDK's client would add its own cost to both sides of the ratio.
    with server.connection() as own:

        def call(tool, **arguments):
            send(own, tool, **arguments)
            return json.load(own.getresponse())["result"]["structuredContent"]

        sleepers = [call("run_start", argv=["sleep", "600"], wait_s=0) for _ in range(POLLS)]
        finished = call("run_start", argv=["echo", "done"], wait_s=30)["run_id"]
        idle = each_timed(lambda: call("run_poll", run_id=finished), 200)
        at_rest = descriptors(server)

        def beside_polls():
            with contextlib.ExitStack() as opened:
                answers = select.poll()
                for sleeper in sleepers:
                    connection = opened.enter_context(server.connection())
                    send(connection, "run_poll", run_id=sleeper["run_id"], wait_s=49)
                    answers.register(connection.sock, select.POLLIN)
                # Each holds its socket, and at least one descriptor that it sleeps on.
                eventually(lambda: descriptors(server) >= at_rest + 2 * POLLS)
                samples = idle()
                assert not answers.poll(0), "a poll was answered, so it was no load"
            eventually(lambda: descriptors(server) <= at_rest)
            return samples

        try:
            samples = interleave({"idle": idle, "beside 200 long polls": beside_polls}, rounds(10))
        finally:
            for sleeper in sleepers:
                call("run_stop", run_id=sleeper["run_id"])
    title = "MCP over HTTP: a call beside 200 long polls, to the same when idle"
    figure.ratio(title, samples, "beside 200 long polls", "idle", at_most=2)


@pytest.mark.parametrize("era", mcp_client.ERAS)
def test_memory_and_descriptors_over_many_calls(hosted, figure, rounds, era):
    server, token = hosted

    def work(client, calls):
        for _ in range(calls // 5):
            run_id = client.call("run_start", argv=["cat"], stdin="pipe", wait_s=0)["run_id"]
            client.call("run_input", run_id=run_id, text="ping\n", until_output="ping")
            client.call("run_list", limit=3)
            client.refusal("run_poll", run_id="absent")
            client.call("run_stop", run_id=run_id)

    with server.client(token, era) as client:
        work(client, rounds(1000))
        memory, opened = resident_mib(server), descriptors(server)
        work(client, calls := rounds(CALLS))
        revision = client.sdk.protocol_version
        title = f"MCP over HTTP ({revision}): growth over {calls:,} calls"
        figure.value(f"{title}, memory", resident_mib(server) - memory, "MiB", at_most=2)
        figure.value(f"{title}, descriptors", descriptors(server) - opened, "open", at_most=2)
