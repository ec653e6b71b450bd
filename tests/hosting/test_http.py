import asyncio
import contextlib
import gc
import signal
import socket
import stat
import struct
import subprocess
import weakref

import pytest
import uvicorn
from starlette.responses import PlainTextResponse
from uvicorn.server import ServerState

from hosting import calls
from runward.mcp.http.serve import _Connection
from support import RUNWARD, mcp_client
from support.http_server import HttpServer, bearer, message


def test_with_no_settings_a_private_token_is_made_and_needed(home, marker):
    start = calls.starts(marker)["run_start"]
    with HttpServer(home) as server:
        token = server.stored_token
        assert len(token) >= 32
        assert str(home / "token") in server.said()
        assert stat.S_IMODE((home / "token").stat().st_mode) == 0o600
        assert stat.S_IMODE(home.stat().st_mode) == 0o700
        for wrong in (None, "wrong", token[:-1], token + "x"):
            assert server.post_call(wrong, "run_start", start).status == 401
        for verb in ("GET", "DELETE"):
            assert server.request(verb).status == 401
        headers, body = message("tools/call", {"name": "run_start", "arguments": start})
        assert server.request("POST", f"/mcp?access_token={token}", headers, body).status == 401
        assert server.request("GET", "/.well-known/oauth-protected-resource").status == 404
        assert not marker.exists()
        for era in mcp_client.ERAS:
            with server.client(token, era) as client:
                printed = client.call("run_start", argv=["env"], wait_s=30, max_bytes=1 << 20)
                assert "RUNWARD_HOME=" in printed["stdout"]
                assert token not in printed["stdout"]
    assert token not in server.said()
    assert token not in (home / "guard" / "audit.jsonl").read_text()


def test_a_given_token_reaches_no_run_or_task(home):
    token = "a-token-of-the-owners-choice"
    env = {"RUNWARD_TOKEN": token, "COPY": token, "HEADER": f"Bearer {token}", "KEPT": "yes"}
    with HttpServer(home, env=env) as server, server.client(token) as client:
        line = "env; tr '\\0' '\\n' </proc/$PPID/environ"
        run = client.call("run_start", command=line, wait_s=30)["run_id"]
        batch = client.call("batch_start", tasks=[{"command": line}], wait_s=30)["batch_id"]
        for work in (run, f"{batch}/0"):
            printed = client.call("run_poll", run_id=work, max_bytes=1 << 20)["stdout"]
            assert "KEPT=yes" in printed
            assert token not in printed
    assert not (home / "token").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_the_server_in_a_long_poll_and_spares_the_run(home, sup, number):
    run = sup.start(["sleep", "50"])
    with HttpServer(home) as server, server.connection() as connection:
        poll = {"name": "run_poll", "arguments": {"run_id": run.id, "wait_s": 49}}
        headers, body = message("tools/call", poll)
        connection.request("POST", "/mcp", body, headers | bearer(server.stored_token))
        assert server.post(server.stored_token, "tools/list").status == 200
        assert server.stop(number) in (-number, 128 + number)
    assert run.stop().was_running


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "rebound.example"}, 421),
        ({"Host": "localhost.rebound.example"}, 421),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:9999"}, 200),
    ],
    ids=str,
)
def test_host_and_origin_are_checked(oauth, token, marker, headers, status):
    start = calls.starts(marker)["run_start"] | {"wait_s": 30}
    assert oauth.post_call(token(), "run_start", start, headers=headers).status == status
    assert marker.exists() == (status == 200)


def test_the_owner_can_admit_other_hosts_and_pages(home):
    page = "https://page.example"
    settings = f'[http]\nallowed_hosts = ["box:*"]\nallowed_origins = ["{page}"]\n'
    with HttpServer(home, settings=settings) as server:
        headers = {"Host": "box:81", "Origin": page}
        answer = server.post(server.stored_token, "tools/list", headers=headers)
        assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (200, page)
        assert server.post(None, "tools/list", headers=headers).status == 401
        for origin, status in ((page, 200), ("https://other.example", 400)):
            asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            assert server.request("OPTIONS", headers=asking).status == status


@pytest.mark.parametrize("chunked", [False, True])
def test_an_oversized_request_runs_nothing(oauth, token, marker, chunked):
    start = calls.starts(marker)["run_start"] | {"input": "x" * (4 << 20)}
    headers, body = message("tools/call", {"name": "run_start", "arguments": start})
    answer = oauth.request("POST", "/mcp", headers | bearer(token()), [body] if chunked else body)
    assert answer.status == 413
    assert answer.json()["error"]["message"].startswith("limit_exceeded")
    assert not marker.exists()


def test_a_request_just_under_the_limit_is_served(oauth, token):
    with oauth.client(token()) as client:
        done = client.call("run_start", argv=["wc", "-c"], input="x" * 4_190_000, wait_s=30)
    assert done["stdout"] == "4190000\n"


@pytest.mark.parametrize(
    "body", [b"", b"{", b"\xff", b"7", b'{"method": 7}', b"[" * 100_000], ids=len
)
def test_a_body_that_is_no_message_is_refused(oauth, token, body):
    headers, _ = message("tools/call")
    for each, statuses in ((token(), {400}), (token(scope="runs:read"), {400, 403})):
        assert oauth.request("POST", "/mcp", headers | bearer(each), body).status in statuses


def test_a_connection_that_is_reset_is_forgotten_at_once():
    async def app(scope, receive, send):
        await PlainTextResponse("hello")(scope, receive, send)

    async def serve_and_reset():
        config = uvicorn.Config(app, log_config=None, timeout_keep_alive=75)
        served = []

        def accept():
            connection = _Connection(config, ServerState(), {})
            served.append(weakref.ref(connection))
            return connection

        async with await asyncio.get_running_loop().create_server(accept, "127.0.0.1", 0) as server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            writer.write(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            await reader.readuntil(b"hello")
            no_linger = struct.pack("ii", 1, 0)
            writer.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, no_linger
            )
            writer.close()
            async with asyncio.timeout(15):
                while served[0]() is not None:
                    await asyncio.sleep(0.01)
                    gc.collect()

    asyncio.run(serve_and_reset())


def test_a_port_that_is_taken_is_said_to_be(oauth):
    argv = [RUNWARD, "mcp", "--http", f"127.0.0.1:{oauth.port}"]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=50)
    assert done.returncode == 1
    assert f"cannot listen on 127.0.0.1:{oauth.port}" in done.stderr


def test_a_request_that_stalls_is_cut_off_and_a_long_call_is_not(home):
    def is_closed_while_sending(connection, drip):
        connection.settimeout(0.2)
        for _ in range(150):
            try:
                connection.sendall(drip)
                if not connection.recv(4096):
                    return True
            except TimeoutError:
                continue
            except ConnectionError:
                return True
        return False

    with (
        HttpServer(home, settings="[http]\nreceive_timeout_s = 1\n") as server,
        contextlib.ExitStack() as opened,
    ):
        head = b"POST /mcp HTTP/1.1\r\nHost: localhost\r\n"
        signed = head + f"Authorization: Bearer {server.stored_token}\r\n".encode()
        body = b"Content-Type: application/json\r\nContent-Length: 9999\r\n\r\n"
        stalls = {
            "silence": (b"", b""),
            "headers": (head + b"X: ", b"x"),
            "a second request": (head + b"\r\n" + head + b"X: ", b"x"),
            "a refused body": (head + body, b" "),
            "an admitted body": (signed + body, b" "),
        }
        connections = {}
        for name, (beginning, _) in stalls.items():
            address = ("127.0.0.1", server.port)
            connections[name] = opened.enter_context(socket.create_connection(address))
            connections[name].sendall(beginning)

        with server.client(server.stored_token) as client:
            assert client.call("run_start", argv=["sleep", "1.5"], wait_s=30)["success"]
        for name, (_, drip) in stalls.items():
            assert is_closed_while_sending(connections[name], drip), name
