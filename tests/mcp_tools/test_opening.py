"""What a host gets before its first call: the quick answers, and the reason for a refusal."""

import json
import subprocess
import sys

import pytest

from support import RUNWARD
from support.http_server import configure
from support.mcp_client import serve

CLIENT = {"name": "raw", "version": "1"}
STATELESS = {
    "_meta": {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
        "io.modelcontextprotocol/clientInfo": CLIENT,
    }
}


def opening(revision):
    if revision == "2026-07-28":
        return [
            {"id": 1, "method": "server/discover", "params": STATELESS},
            {"id": 2, "method": "tools/list", "params": STATELESS},
        ]
    hello = {"protocolVersion": revision, "capabilities": {}, "clientInfo": CLIENT}
    return [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/list"},
    ]


def lines(messages):
    return "".join(json.dumps({"jsonrpc": "2.0", **each}) + "\n" for each in messages)


def answers(argv, messages, first=""):
    """The replies, by id. Each request is sent once the one before it has been answered."""
    replies = {}
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        server.stdin.write(first)
        for message in messages:
            server.stdin.write(lines([message]))
            server.stdin.flush()
            if "id" in message:
                reply = json.loads(server.stdout.readline())
                assert reply["id"] == message["id"]
                replies[reply["id"]] = reply["result"]
        server.stdin.close()
        assert server.stdout.read() == ""
    return replies


@pytest.mark.parametrize(
    ("revision", "flags"),
    [
        ("2024-11-05", ["--tools", "all"]),
        ("2025-06-18", ["--agent"]),
        ("2025-11-25", ["--read-only"]),
        ("2025-03-26", ["--tools", "jobs"]),
        ("2026-07-28", ["--agent"]),
        ("2026-07-28", ["--tools", "jobs"]),
    ],
)
def test_the_opening_needs_no_sdk_and_is_what_the_sdk_would_answer(home, revision, flags):
    without_sdk = (
        "import sys; sys.modules.update(mcp=None, mcp_types=None, pydantic=None)\n"
        "from runward.cli import main; main()"
    )
    argv = [sys.executable, "-c", without_sdk, "mcp", *flags]
    done = subprocess.run(argv, input=lines(opening(revision)), capture_output=True, text=True)
    quick = {reply["id"]: reply["result"] for reply in map(json.loads, done.stdout.splitlines())}

    # A line that is no request hands the whole conversation to the SDK.
    assert quick == answers([RUNWARD, "mcp", *flags], opening(revision), first="\n")


@pytest.mark.parametrize("revision", ["2025-06-18", "2099-01-01"])
def test_the_conversation_goes_on_and_nothing_is_answered_twice(home, revision):
    call = {"id": 3, "method": "tools/call", "params": {"name": "run_list"}}
    again = {"id": 4, "method": "tools/list"}
    replies = answers([RUNWARD, "mcp"], [*opening(revision), call, again])
    assert replies[1]["protocolVersion"] < "2099"
    assert replies[3]["structuredContent"]["runs"] == []
    assert replies[4] == replies[2]


def test_the_everyday_tools_ask_to_be_loaded_at_once(home):
    with serve("--agent") as agent:
        assert all(tool["_meta"]["anthropic/alwaysLoad"] for tool in agent.tools().values())
        assert "run_start as your shell" in agent.sdk.instructions.splitlines()[0]


@pytest.mark.parametrize(
    ("flags", "settings", "words", "era"),
    [
        ([], "[policy]\ndefault = deny\n", "config.toml", "legacy"),
        (["--tools", "job"], "", "no tool set named 'job'", "auto"),
        (["--sandbx"], "", "--sandbx", "legacy"),
    ],
)
def test_a_server_that_cannot_start_tells_the_model_why(home, flags, settings, words, era, capsys):
    configure(home, settings)
    with serve(*flags, era=era) as client:
        [tool] = client.tools().values()
        refusal = client.refusal("run_start", command="true")
        for said in (client.sdk.instructions.splitlines()[0], tool["description"], refusal):
            assert "runward could not start" in said
            assert words in said
    assert words in capsys.readouterr().out
    assert [path.name for path in home.iterdir()] == ["config.toml"]
