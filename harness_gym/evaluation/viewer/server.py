"""Serves a live report on loopback. No path of a request ever names a file."""

import errno
import json
import re
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from harness_gym.errors import UsageError
from harness_gym.evaluation.viewer.document import page
from harness_gym.evaluation.viewer.live import LiveReport

DEFAULT_PORT = 8760

_OWN_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:[0-9]+)?", re.IGNORECASE)
"""With any port, since a tunnel may change it. Any other name may be another site's, pointed at us."""
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def listening(report: LiveReport, port: int | None) -> ThreadingHTTPServer:
    """Without a `port` it takes the default one, or any other if that is in use."""
    try:
        address = "127.0.0.1", DEFAULT_PORT if port is None else port
        return ThreadingHTTPServer(address, partial(_Handler, report))
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return listening(report, 0)
        raise UsageError(
            f"Cannot listen on port {address[1]}: {error.strerror}. Pass another --port."
        ) from None


class _Handler(BaseHTTPRequestHandler):
    def __init__(self, report: LiveReport, *arguments: Any) -> None:
        self._report = report
        with suppress(ConnectionError):  # The reader has closed the page.
            super().__init__(*arguments)

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if not _OWN_HOST.fullmatch(self.headers.get("Host", "")):
            self._send(HTTPStatus.FORBIDDEN, b"Open this report at localhost or 127.0.0.1.")
        elif path == "/":
            self._send(HTTPStatus.OK, page(self._report.title, self._report.data()).encode(), "text/html")
        elif path == "/data":
            data = self._report.data()
            is_known = query == f"since={data['revision']}"
            self._send(HTTPStatus.OK, json.dumps(None if is_known else data).encode(), "application/json")
        elif path.startswith("/packs/") and (pack := self._report.pack(path.removeprefix("/packs/"))):
            self._send(HTTPStatus.OK, pack, "application/gzip")
        else:
            self._send(HTTPStatus.NOT_FOUND, b"This is no part of the report.")

    def log_message(self, format: str, *args: Any) -> None:
        """The page asks every second or so, which would fill the terminal."""

    def _send(self, status: HTTPStatus, body: bytes, kind: str = "text/plain") -> None:
        self.send_response(status)
        for name, value in (_HEADERS | {"Content-Type": kind, "Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
