"""A static web server on loopback that answers range requests, notes each, and can be told to misbehave."""

import os
import re
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote


class Request(NamedTuple):
    path: str
    query: str
    headers: dict
    size: int
    """Of the body that was returned."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        path, _, self.query = self.path.partition("?")
        self.name = unquote(path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.before(self) if self.server.before else None
        if fault == "answered":
            return
        if type(fault) is int:
            return self.answer(fault)
        if fault == "hang":
            self.server.closing.wait()
        if fault in ("drop", "hang"):
            return self.hang_up()
        try:
            with open(self.server.folder / self.name.lstrip("/"), "rb") as file:
                status = os.fstat(file.fileno())
                content = file.read()
        except OSError:
            return self.answer(404)
        headers = {"ETag": f'"{status.st_ino}-{status.st_mtime_ns}"'} if self.server.has_etags else {}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if fault == "empty":
            return self.answer(200)
        if not wanted or fault == "no ranges":
            return self.answer(200, content[: len(content) // 2] if fault == "short" else content, headers, fault)
        start = int(wanted[1])
        if start >= len(content):
            return self.answer(416, b"", {"Content-Range": f"bytes */{len(content)}"})
        body = content[start : int(wanted[2] or len(content)) + 1]
        if fault == "short":
            body = body[: len(body) // 2]
        if fault == "other bytes":
            start += 1
            body = bytes(len(body))
        headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{len(content)}"
        self.answer(206, body, headers, fault)

    do_POST = do_PUT = do_DELETE = do_GET  # for a `before` that stands for a service

    def answer(self, status, body=b"", headers=None, fault=None):
        self.server.log.append(Request(self.name, self.query, dict(self.headers), len(body)))
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)
        if fault == "cut":
            self.hang_up()
        return "answered"

    def hang_up(self):
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.log = []
        self.before = None
        """Called with each request's handler. It may return a status, or the name of a fault."""
        self.has_etags = True
        self.closing = threading.Event()

    def handle_error(self, request, client_address):
        pass  # clients hang up, and some are killed

    def chunk_requests(self, array=""):
        return [request for request in self.log if f"{array}/c." in request.path]


@contextmanager
def serving_folder(folder):
    with Server(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
