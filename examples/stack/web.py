"""Counts its visitors in the database."""

import os
import subprocess
from http.server import BaseHTTPRequestHandler, HTTPServer


def query(sql: str) -> str:
    argv = ["psql", os.environ["DATABASE_URL"], "--quiet", "--tuples-only", "--command", sql]
    return subprocess.check_output(argv, text=True).strip()


class Visits(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        if self.path != "/health":
            query("INSERT INTO visits DEFAULT VALUES")
        count = query("SELECT count(*) FROM visits")

        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{os.environ['GREETING']}. Visits: {count}\n".encode())


HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Visits).serve_forever()
