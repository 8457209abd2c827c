"""A loopback proxy that injects faults between an S3 client and the tests' S3 server."""

import threading
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from tests.support.http_server import serve_in_thread

ERROR_STATUSES = {
    "RequestTimeout": 400,
    "InvalidObjectState": 403,
    "AccessDenied": 403,
    "InternalError": 500,
}
TRUNCATED_BODY = "TruncatedBody"
DROPPED_CONNECTION = "DroppedConnection"


@dataclass
class Fault:
    kind: str  # a key of `ERROR_STATUSES`, `TRUNCATED_BODY` or `DROPPED_CONNECTION`
    method: str
    path_fragment: str
    remaining_count: float = 1


class FaultProxy(ThreadingHTTPServer):
    def __init__(self, upstream_url):
        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.upstream_port = urlsplit(upstream_url).port
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []  # (method, path)
        self._faults = []
        self._lock = threading.Lock()

    def inject_fault(self, kind, method, path_fragment, count=1):
        """Make the next `count` matching requests fail, and return the `Fault`."""
        self._faults.append(Fault(kind, method, path_fragment, count))
        return self._faults[-1]

    def consume_fault(self, method, path):
        """Record a request, and return the kind of fault that it gets, if any."""
        with self._lock:
            self.requests.append((method, path))
            for fault in self._faults:
                if fault.remaining_count and fault.method == method and fault.path_fragment in path:
                    fault.remaining_count -= 1
                    return fault.kind
        return None


class _ProxyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def forward_request(self):
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault_kind = self.server.consume_fault(self.command, self.path)
        self.close_connection = fault_kind in (TRUNCATED_BODY, DROPPED_CONNECTION)
        if fault_kind == DROPPED_CONNECTION:
            return
        if fault_kind in ERROR_STATUSES:
            status = ERROR_STATUSES[fault_kind]
            body = f"<Error><Code>{fault_kind}</Code><Message>Injected</Message></Error>".encode()
            headers = {}
        else:
            with closing(HTTPConnection("127.0.0.1", self.server.upstream_port)) as upstream:
                # The Host header is signed, so it is forwarded unchanged.
                upstream.request(self.command, self.path, request_body, dict(self.headers))
                response = upstream.getresponse()
                status = response.status
                body = response.read()
                headers = dict(response.getheaders())
        headers.pop("Transfer-Encoding", None)
        headers.setdefault("Content-Length", str(len(body)))
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if fault_kind == TRUNCATED_BODY else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request


def start_fault_proxy(upstream_url):
    """Return a context manager that runs a proxy of the loopback server `upstream_url`."""
    return serve_in_thread(FaultProxy(upstream_url))
