"""An OAuth authorization server on loopback: keys, metadata and the client credentials grant."""

import base64
import itertools
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

READ, WRITE = "runs:read", "runs:write"
_MAKERS = {
    "ES256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "RS256": lambda: rsa.generate_private_key(65537, 2048),
    "EdDSA": ed25519.Ed25519PrivateKey.generate,
}
_key_numbers = itertools.count(1)


class Key:
    def __init__(self, algorithm="ES256", key_id=None):
        self.algorithm, self.id = algorithm, key_id or f"key-{next(_key_numbers)}"
        self.private = _MAKERS[algorithm]()

    def public_jwk(self):
        algorithm = jwt.get_algorithm_by_name(self.algorithm)
        return algorithm.to_jwk(self.private.public_key(), as_dict=True) | {"kid": self.id}


class Issuer:
    def __init__(self):
        #: What it publishes. The last one signs.
        self.keys = [Key()]
        #: Published beside the keys, as they are.
        self.other_entries = []
        self.is_down = False
        self.key_fetches = 0
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.issuer = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.01,))
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()

    def settings(self, **more):
        """The `[http]` table of a server that trusts it."""
        values = {"issuer": self.url, "jwks_url": f"{self.url}/keys"} | more
        return "[http]\n" + "".join(f"{key} = {json.dumps(values[key])}\n" for key in values)

    def claims(self, audience, subject="alice", **changes):
        """A change to None leaves a claim out."""
        usual = {"iss": self.url, "aud": audience, "sub": subject, "scope": f"{READ} {WRITE}"}
        claims = usual | {"exp": int(time.time()) + 3600, "client_id": "tests"} | changes
        return {name: value for name, value in claims.items() if value is not None}

    def token(self, audience, subject="alice", *, key=None, **changes):
        key = key or self.keys[-1]
        claims = json.dumps(self.claims(audience, subject, **changes)).encode()
        return jwt.api_jws.encode(claims, key.private, key.algorithm, {"kid": key.id})


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        issuer = self.server.issuer
        if self.path == "/keys":
            issuer.key_fetches += 1
            keys = [*issuer.other_entries, *(key.public_jwk() for key in issuer.keys)]
            return self._answer(503, {}) if issuer.is_down else self._answer(200, {"keys": keys})
        if self.path != "/.well-known/oauth-authorization-server":
            return self._answer(404, {})
        metadata = {
            "issuer": issuer.url,
            "jwks_uri": f"{issuer.url}/keys",
            "token_endpoint": f"{issuer.url}/token",
            "grant_types_supported": ["client_credentials"],
            "response_types_supported": [],
        }
        return self._answer(200, metadata)

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["content-length"])).decode()))
        client = base64.b64decode(self.headers["authorization"].split()[1]).decode().split(":")[0]
        token = self.server.issuer.token(form["resource"], client, scope=form["scope"])
        self._answer(200, {"access_token": token, "token_type": "Bearer", "expires_in": 3600})

    def _answer(self, status, body):
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass
