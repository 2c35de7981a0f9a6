"""A web server on the loopback address that answers byte ranges but no listings, and counts what it is asked for."""

import http.server
import re
import threading
import time
from contextlib import contextmanager
from functools import partial
from urllib.parse import unquote, urlsplit


class StaticFiles(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Range"]))
        time.sleep(self.server.latency)
        self.server.answer(self)

    def send_empty(self, status, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": "0", **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()

    def send_file(self, *, withheld_bytes=0):
        path = self.server.root / unquote(urlsplit(self.path).path).lstrip("/")
        if not path.is_file():
            return self.send_empty(404)
        size, byte_range = path.stat().st_size, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        start, stop = (int(byte_range[1]), min(size, int(byte_range[2]) + 1)) if byte_range else (0, size)
        if byte_range and start >= size:
            return self.send_empty(416)
        headers = {"Content-Range": f"bytes {start}-{stop - 1}/{size}"} if byte_range else {}
        self.server.sent.append(stop - start)
        self.send_empty(206 if byte_range else 200, headers | {"Content-Length": str(stop - start)})
        self.close_connection = withheld_bytes > 0
        with path.open("rb") as file:
            file.seek(start)
            self.wfile.write(file.read(stop - start - withheld_bytes))


@contextmanager
def serving(root, latency=0.0):
    """Yield a server of a folder. Its `answer` may be replaced by another function of the request's handler."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), StaticFiles) as server:
        server.root, server.latency, server.answer = root, latency, StaticFiles.send_file
        server.requests, server.sent, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        server.socket.listen(256)
        threading.Thread(target=partial(server.serve_forever, 0.01), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
