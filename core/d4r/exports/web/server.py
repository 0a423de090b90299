"""Serves a site from memory, to this machine alone."""

import sys
from collections.abc import Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from mimetypes import MimeTypes
from urllib.parse import urlsplit

from d4r.errors import InputError

_ADDRESS = "127.0.0.1"
_TYPES = MimeTypes().types_map[True]
"""These are Python's own. On Windows the system's may call JavaScript plain text, which browsers refuse."""


class SiteServer(ThreadingHTTPServer):
    allow_reuse_address = sys.platform != "win32"  # There it would share a port that is in use.

    def __init__(self, files: Mapping[str, bytes], port: int = 0) -> None:
        """Port 0 is any that is free."""
        self.files = files
        try:
            super().__init__((_ADDRESS, port), _Handler)
        except OSError as error:
            raise InputError(f"cannot listen on port {port}: {error.strerror}; choose another") from None
        self.url = f"http://{_ADDRESS}:{self.server_port}/"

    def handle_error(self, request: object, client_address: object) -> None:
        """A browser may leave in the middle of a file."""


class _Handler(BaseHTTPRequestHandler):
    server: SiteServer

    def do_GET(self) -> None:
        name = urlsplit(self.path).path.removeprefix("/") or "index.html"
        # Another site could point a name of its own at this address, and so read the weights.
        if self.headers.get("Host", "").partition(":")[0].lower() not in (_ADDRESS, "localhost"):
            self.send_error(HTTPStatus.FORBIDDEN, f"Open {self.server.url}")
        elif (content := self.server.files.get(name)) is None:
            self.send_error(HTTPStatus.NOT_FOUND)
        else:
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", _TYPES.get(name[name.rfind(".") :], "application/octet-stream"))
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, format: str, *args: object) -> None:
        """The page tells of a file that is missing."""
