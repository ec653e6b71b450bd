import base64
import hashlib
import hmac
import json
import time

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from mcp.client.oauth import ClientCredentialsAuth

from hosting import calls
from support import eventually, mcp_client
from support.http_server import HttpServer, bearer, message
from support.issuer import READ, WRITE, Issuer, Key

METADATA = "/.well-known/oauth-protected-resource/mcp"


def touch(server, token, marker, **options):
    arguments = {"argv": ["touch", str(marker)], "wait_s": 30}
    return server.post_call(token, "run_start", arguments, **options)


def is_admitted(server, token):
    return {200: True, 401: False}[server.post(token, "tools/list").status]


@pytest.mark.parametrize("era", mcp_client.ERAS)
def test_a_client_gets_a_token_and_runs_a_command(oauth, issuer, era):
    auth = ClientCredentialsAuth(
        oauth.url, issuer=issuer.url, client_id="robot", client_secret="s", scopes=[READ, WRITE]
    )
    with mcp_client.connect(oauth.url, era, auth=auth) as client:
        assert client.call("run_start", argv=["echo", "hi"], wait_s=30)["stdout"] == "hi\n"


def test_a_request_with_no_token_is_pointed_to_the_issuer(oauth, issuer, marker):
    answer = touch(oauth, None, marker)
    challenge = answer.headers["WWW-Authenticate"]
    assert answer.status == 401
    assert f'resource_metadata="http://127.0.0.1:{oauth.port}{METADATA}"' in challenge
    assert "error=" not in challenge
    metadata = oauth.request("GET", METADATA).json()
    assert metadata["resource"] == oauth.url
    assert metadata["authorization_servers"] == [issuer.url]
    assert metadata["scopes_supported"] == [READ, WRITE]
    assert not marker.exists()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"exp": 1}, "has expired"),
        ({"exp": None}, "no exp claim"),
        ({"exp": "soon"}, "malformed"),
        ({"exp": float("inf")}, "malformed"),
        ({"exp": float("nan")}, "malformed"),
        ({"exp": [1]}, "malformed"),
        ({"nbf": 2**33}, "not valid yet"),
        ({"aud": "https://other.example/mcp"}, "another audience"),
        ({"aud": None}, "no aud claim"),
        ({"iss": "https://other.example"}, "another issuer"),
        ({"iss": "http://127.0.0.1"}, "another issuer"),
        ({"iss": None}, "no iss claim"),
        ({"sub": None}, "no sub claim"),
        ({"sub": ""}, "subject"),
        ({"sub": "a\nb"}, "subject"),
        ({"sub": 7}, "malformed"),
    ],
    ids=str,
)
def test_a_token_with_a_wrong_claim_runs_nothing(oauth, token, marker, changes, reason):
    answer = touch(oauth, token(**changes), marker)
    assert answer.status == 401
    assert 'error="invalid_token"' in answer.headers["WWW-Authenticate"]
    assert reason in answer.json()["error_description"]
    assert not marker.exists()


def test_a_token_is_refused_from_the_second_that_it_expires(oauth, token):
    assert not is_admitted(oauth, token(exp=int(time.time()) - 1))


def test_a_token_that_the_issuer_did_not_sign_runs_nothing(oauth, issuer, token, marker):
    def encoded(value):
        raw = value if isinstance(value, bytes) else json.dumps(value).encode()
        return base64.urlsafe_b64encode(raw).decode().rstrip("=")

    key, claims = issuer.keys[-1], issuer.claims(oauth.url)
    public = key.private.public_key().public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    with_hmac = f"{encoded({'alg': 'HS256', 'kid': key.id})}.{encoded(claims)}"
    header, _, signature = token().split(".")
    for forged in (
        jwt.encode(claims, None, "none"),
        f"{encoded({'alg': 'None'})}.{encoded(claims)}.",
        f"{encoded({'alg': ['ES256']})}.{encoded(claims)}.",
        f"{with_hmac}.{encoded(hmac.digest(public, with_hmac.encode(), hashlib.sha256))}",
        f"{header}.{encoded(claims)}.{signature}",
        token(key=Key("RS256", key.id)),
        "not-a-jwt",
        "\xe9.\xe9.\xe9",
    ):
        assert touch(oauth, forged, marker).status == 401, forged
    assert not marker.exists()
    assert touch(oauth, token(), marker).status == 200
    assert marker.exists()


@pytest.mark.parametrize(
    "changes",
    [{"scope": None, "scp": [READ, WRITE]}, {"scope": None, "scp": f"{READ} {WRITE}"}],
    ids=["list", "text"],
)
def test_scopes_may_be_in_scp(oauth, token, marker, changes):
    assert touch(oauth, token(**changes), marker).status == 200


def test_a_token_may_have_several_audiences(oauth, token):
    assert is_admitted(oauth, token(aud=["https://other.example", oauth.url]))


def test_the_read_scope_is_refused_on_each_writing_tool(oauth, token, marker):
    reader = token(scope=READ)
    with oauth.client(token()) as client:
        run = client.call("run_start", **calls.LISTENER)
        batch = client.call("batch_start", tasks=[calls.SLEEPER], wait_s=0)["batch_id"]
        writes = calls.starts(marker) | calls.changes(run["run_id"], batch, run["pid"])
        writes |= calls.STOP_ALL | calls.STACKS
        tools = client.tools()
        assert writes.keys() == {n for n in tools if not tools[n]["annotations"]["readOnlyHint"]}
        for tool, arguments in writes.items():
            answer = oauth.post_call(reader, tool, arguments)
            assert answer.status == 403, tool
            assert 'error="insufficient_scope"' in answer.headers["WWW-Authenticate"]
            assert f'scope="{READ} {WRITE}"' in answer.headers["WWW-Authenticate"]
        with oauth.client(reader, "legacy") as reading:
            polled = reading.call("run_poll", run_id=run["run_id"])
            assert (polled["state"], polled["stdout"]) == ("running", "")
            listed = reading.call("run_list")
            assert [each["state"] for each in listed["runs"] + listed["batches"]] == ["running"] * 2
        assert not marker.exists()
        client.call("target_stop", target="local")


def test_the_guard_holds_a_reader_back_even_without_the_gate(guarded, marker):
    client = guarded(account="alice", may_write=False)
    for tool, arguments in calls.starts(marker).items():
        assert client.refusal(tool, **arguments).startswith("denied: this token only reads")
    assert not marker.exists()


@pytest.mark.parametrize("scope", [WRITE, "profile", None])
def test_reading_needs_the_read_scope(oauth, token, scope):
    answer = oauth.post_call(token(scope=scope), "run_list", {})
    assert answer.status == 403
    wanted = f"{READ} {WRITE}" if scope == WRITE else READ
    assert f'scope="{wanted}"' in answer.headers["WWW-Authenticate"]
    assert answer.json()["error_description"] == f"the token lacks the scope {READ}"


@pytest.mark.parametrize(
    ("scope", "roles", "status"),
    [
        (None, [WRITE], 200),
        ("openid", [READ, WRITE], 200),
        (None, [READ], 403),
        (None, {WRITE: True}, 403),
        (READ, [WRITE], 403),
    ],
)
def test_roles_count_where_no_scope_was_granted(oauth, token, marker, scope, roles, status):
    assert touch(oauth, token(scope=scope, roles=roles), marker).status == status
    assert marker.exists() == (status == 200)


def test_clients_are_told_the_prefix_that_tokens_leave_out(home, issuer, marker):
    full = [f"api://APP/{READ}", f"api://APP/{WRITE}"]
    with HttpServer(home, settings=issuer.settings(scope_prefix="api://APP/")) as server:
        assert server.request("GET", METADATA).json()["scopes_supported"] == full
        reader = issuer.token(server.url, scope=None, scp=f"{READ} api://OTHER/{WRITE}")
        for token, status in ((None, 401), (reader, 403)):
            refused = touch(server, token, marker)
            assert refused.status == status
            assert f'scope="{" ".join(full)}"' in refused.headers["WWW-Authenticate"]
        assert not marker.exists()
        for granted in (WRITE, full[1]):
            writer = issuer.token(server.url, scope=None, scp=granted)
            assert touch(server, writer, marker).status == 200


def test_a_list_of_messages_does_not_hide_a_write(oauth, token, marker):
    params = {"name": "run_start", "arguments": calls.starts(marker)["run_start"]}
    headers, body = message("tools/call", params)
    answer = oauth.request("POST", "/mcp", headers | bearer(token(scope=READ)), b"[%s]" % body)
    assert answer.status == 403
    assert not marker.exists()


def test_a_session_serves_only_its_subject_and_only_the_present_token(oauth, token, marker):
    def send(token, method, params, **more):
        headers = {"Content-Type": "application/json", **more, **bearer(token)}
        headers["Accept"] = "application/json, text/event-stream"
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return oauth.request("POST", "/mcp", headers, json.dumps(body))

    hello = {"protocolVersion": "2025-11-25", "capabilities": {}}
    opened = send(token(), "initialize", hello | {"clientInfo": {"name": "t", "version": "1"}})
    session = {"Mcp-Session-Id": opened.headers["Mcp-Session-Id"]}
    start = {"name": "run_start", "arguments": calls.starts(marker)["run_start"]}
    assert send(token("bob"), "tools/call", start, **session).status == 404
    assert send(token(scope=READ), "tools/call", start, **session).status == 403
    assert send(None, "tools/call", start, **session).status == 401
    assert not marker.exists()
    assert send(token(), "ping", {}, **session).status == 200


def test_scopes_and_the_audience_are_settings(home, marker):
    audience = "https://box.example/tools/mcp"
    with Issuer() as issuer:
        names = {"read_scope": "computer:read", "write_scope": "computer:write"}
        settings = issuer.settings(audience=audience, **names)
        with HttpServer(home, settings=settings, env={"RUNWARD_TOKEN": "unused"}) as server:
            assert touch(server, "unused", marker).status == 401
            assert touch(server, issuer.token(server.url), marker).status == 401
            refused = touch(server, issuer.token(audience, scope=f"computer:read {WRITE}"), marker)
            challenge = refused.headers["WWW-Authenticate"]
            assert refused.status == 403
            assert 'scope="computer:read computer:write"' in challenge
            path = "/.well-known/oauth-protected-resource/tools/mcp"
            assert f'resource_metadata="https://box.example{path}"' in challenge
            assert server.request("GET", path).json()["resource"] == audience
            assert not marker.exists()
            writer = issuer.token(audience, scope="computer:write")
            assert touch(server, writer, marker, headers={"Host": "box.example"}).status == 200
            assert marker.exists()


def test_keys_follow_the_issuer_through_outages_and_rotations(home):
    with Issuer() as issuer:
        issuer.is_down = True
        issuer.other_entries = [{"kty": "new-kind"}, {"kty": "oct", "k": "c2VjcmV0"}]
        # A proxy in the environment must not be trusted with a loopback issuer's keys.
        env = {"http_proxy": issuer.url, "no_proxy": "", "NO_PROXY": ""}
        with HttpServer(home, settings=issuer.settings(jwks_cache_s=1), env=env) as server:
            old = issuer.token(server.url)
            assert server.post(old, "tools/list").status == 503
            issuer.is_down = False
            assert is_admitted(server, old)

            issuer.keys += [Key("RS256"), Key("EdDSA")]
            new = [issuer.token(server.url, key=key) for key in issuer.keys[1:]]
            assert all(is_admitted(server, each) for each in (*new, old))

            del issuer.keys[0]
            eventually(lambda: not is_admitted(server, old))

            issuer.is_down, fetches = True, issuer.key_fetches
            while issuer.key_fetches == fetches:
                assert is_admitted(server, new[0])
            assert is_admitted(server, new[0])
