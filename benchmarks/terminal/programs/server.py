"""Serves the files of a folder over HTTP. Usage: python3 server.py SETTINGS.json"""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        record = Path(settings["data"], self.path.rpartition("/")[2])
        if self.path == "/health":
            self.answer(200, json.dumps({"pid": os.getpid(), "release": settings["release"], "mode": mode}))
        elif self.headers["X-Token"] != token:
            self.answer(401, "bad token")
        elif record.is_file():
            self.answer(200, record.read_text())
        else:
            self.answer(404, "no such record")

    def answer(self, status: int, body: str) -> None:
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *arguments: object) -> None:
        pass


if __name__ == "__main__":
    settings = json.loads(Path(sys.argv[1]).read_text())
    mode = os.environ.get(settings["mode_variable"], "development")
    token_file, pid_file = Path(settings["token_file"]), Path(settings["pid_file"])
    if not Path(settings["data"]).is_dir():
        sys.exit(f"fatal: the data folder {settings['data']} does not exist")
    if token_file.stat().st_mode & 0o077:
        sys.exit(f"fatal: {token_file} must be accessible to its owner only")
    if not pid_file.parent.is_dir():
        sys.exit(f"fatal: cannot write {pid_file}: no such folder")
    if pid_file.exists():
        sys.exit(f"fatal: {pid_file} exists; is another instance running?")
    token = token_file.read_text().strip()
    try:
        server = HTTPServer(("127.0.0.1", settings["port"]), Handler)
    except OSError:
        sys.exit(f"fatal: port {settings['port']} is in use")
    pid_file.write_text(f"{os.getpid()}\n")
    print(f"listening on port {settings['port']} in {mode} mode", flush=True)
    server.serve_forever()
