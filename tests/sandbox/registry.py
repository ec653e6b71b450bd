"""A web server with one package for each installer. It can play an upstream proxy too."""

import hashlib
import http.server
import io
import json
import ssl
import tarfile
import threading
import zipfile
from urllib.parse import urlsplit

WHEEL = "made_up-1.0-py3-none-any.whl"


def _zip(files):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as opened:
        for name, text in files.items():
            opened.writestr(name, text)
    return archive.getvalue()


def _tarball(files):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as opened:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            opened.addfile(entry, io.BytesIO(text.encode()))
    return archive.getvalue()


def _pages(url):
    info = "made_up-1.0.dist-info"
    wheel = {
        "made_up.py": "print('installed')",
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: made-up\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    manifest = {"name": "made-up", "version": "1.0.0"}
    # Real packages ship names that a sandbox protects in the project itself.
    package = {
        "package/package.json": json.dumps(manifest),
        "package/index.js": "console.log('installed')",
        "package/.vscode/settings.json": "{}",
    }
    versions = {"1.0.0": {**manifest, "dist": {"tarball": f"{url}/made-up.tgz"}}}
    crate = _tarball(
        {
            "made-up-1.0.0/Cargo.toml": '[package]\nname = "made-up"\nversion = "1.0.0"\n',
            "made-up-1.0.0/src/lib.rs": "",
        }
    )
    entry = {"name": "made-up", "vers": "1.0.0", "deps": [], "features": {}}
    module = "example.test/madeup"
    return {
        "/": "hello",
        "/simple/made-up/": f'<a href="/{WHEEL}">{WHEEL}</a>',
        f"/{WHEEL}": _zip(wheel),
        "/made-up": json.dumps(
            {**manifest, "dist-tags": {"latest": "1.0.0"}, "versions": versions}
        ),
        "/made-up.tgz": _tarball(package),
        "/config.json": json.dumps({"dl": url}),
        "/ma/de/made-up": json.dumps({**entry, "cksum": hashlib.sha256(crate).hexdigest()}),
        "/made-up/1.0.0/download": crate,
        f"/{module}/@v/v1.0.0.info": '{"Version": "v1.0.0"}',
        f"/{module}/@v/v1.0.0.mod": f"module {module}\n",
        f"/{module}/@v/v1.0.0.zip": _zip({f"{module}@v1.0.0/go.mod": f"module {module}\n"}),
    }


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def _answer(self, status, body):
        self.server.requests.append((self.command, self.path, self.headers))
        self.send_response(status)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def do_GET(self):
        page = self.server.pages.get(urlsplit(self.path).path, "")
        self._answer(200 if page else 404, page.encode() if isinstance(page, str) else page)

    def do_HEAD(self):
        self.do_GET()

    def do_POST(self):
        self._answer(200, self.rfile.read(int(self.headers["Content-Length"])))

    def do_CONNECT(self):
        """It answers what comes through the tunnel itself."""
        self._answer(200, b"")
        self.close_connection = False

    def log_message(self, *_):
        pass


class Registry(http.server.ThreadingHTTPServer):
    def __init__(self, address, name, identity=None):
        """With an `identity`, which is a certificate and its key, it speaks TLS."""
        super().__init__((address, 0), _Handler)
        self.port, self.requests = self.server_address[1], []
        self.url = f"{'https' if identity else 'http'}://{name}:{self.port}"
        if identity:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*identity)
            self.socket = context.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )
        self.pages = _pages(self.url)
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def server_bind(self):
        # The usual one looks its own name up.
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
