"""An HTTPS proxy on loopback, in front of a test's API server, that holds, loses and refuses what a test names."""

import http.client
import json
import re
import socket
import ssl
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from tests.support.mesh import wait_until

STEPS = {
    "creation": re.compile(r".*/pods"),
    "binding": re.compile(r".*/bindings?"),
    "config map": re.compile(r".*/configmaps"),
}
EXPIRED = {
    "type": "ERROR",
    "object": {"kind": "Status", "status": "Failure", "reason": "Expired", "code": 410, "message": "too old"},
}
UNAUTHORIZED = {"kind": "Status", "status": "Failure", "reason": "Unauthorized", "code": 401, "message": "Unauthorized"}


class Trap:
    """Catches one call, and holds its "request" or its "reply" until it is told what to do."""

    def __init__(self, step, part):
        self.step = step
        self.part = part
        self.status = None  # The API server's answer, whether or not the caller got it.
        self._caught = threading.Event()
        self._decided = threading.Event()
        self._lose = False

    def wait(self):
        wait_until(self._caught.is_set)

    def release(self):
        self._decided.set()

    def lose(self):
        self._lose = True
        self._decided.set()

    def hold(self, part):
        if part == self.part:
            self._caught.set()
            self._decided.wait()
            if self._lose:
                raise ConnectionAbortedError


class FaultProxy:
    """A context manager. It shows the cluster's own certificate, and passes on each caller's credential."""

    def __init__(self, cluster):
        self.api = cluster.api
        self.calls = []  # Pairs of method and path.
        self.tokens = set()
        self.revoked_tokens = set()
        self.denials = []  # The messages with which the next creations of pods are forbidden, one each.
        self.throttles = False
        self.hangs_up = False
        self.expired_paths = set()
        self.lists_may_pass = threading.Event()
        self.lists_may_pass.set()
        self.watches = {}  # The path of each open one, by its socket to the API server.
        self._traps = []
        self._lock = threading.Lock()
        self._server = _Server(self, cluster)
        self.port = self._server.server_address[1]

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        self._end_watches()

    @contextmanager
    def trap(self, step, part):
        trap = Trap(step, part)
        self._traps.append(trap)
        try:
            yield trap
        finally:
            trap.release()
            with self._lock, suppress(ValueError):
                self._traps.remove(trap)

    @contextmanager
    def throttling(self):
        """End the watches, and answer every call with 429."""
        self.throttles = True
        self._end_watches()
        try:
            yield
        finally:
            self.throttles = False

    @contextmanager
    def unreachable(self):
        """End the watches, and hang up on every call."""
        self.hangs_up = True
        self._end_watches()
        try:
            yield
        finally:
            self.hangs_up = False

    @contextmanager
    def history_expired(self):
        """Answer each watch with 410 until its path is listed again. Lists wait for the end of the block."""
        self.lists_may_pass.clear()
        self.expired_paths.update(self.watches.copy().values())
        self._end_watches()
        try:
            yield
        finally:
            self.lists_may_pass.set()

    def take_trap(self, path):
        with self._lock:
            for trap in self._traps:
                if STEPS[trap.step].fullmatch(path):
                    self._traps.remove(trap)
                    return trap
        return None

    def _end_watches(self):
        for upstream in self.watches.copy():
            with suppress(OSError):
                # Not SSLSocket's own method, which would drop the TLS state under the thread that is reading.
                socket.socket.shutdown(upstream, socket.SHUT_RDWR)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, proxy, cluster):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.proxy = proxy
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(cluster.certificate, cluster.key)
        self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        # Whichever side fails, the caller sees its connection close.
        with suppress(OSError, http.client.HTTPException):
            super().handle()

    def log_message(self, *_):
        pass

    def _serve(self):
        proxy, url = self.server.proxy, urlsplit(self.path)
        query = parse_qs(url.query)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.calls.append((self.command, url.path))
        proxy.tokens.add(token := self.headers.get("Authorization", "").removeprefix("Bearer "))
        is_write = self.command == "POST" and "dryRun" not in query
        if proxy.hangs_up:
            self.close_connection = True
        elif token in proxy.revoked_tokens:
            self._answer(401, {"Content-Type": "application/json"}, json.dumps(UNAUTHORIZED).encode())
        elif proxy.throttles:
            self._answer(429, {"Content-Type": "text/plain", "Retry-After": "1"}, b"Too many requests.\n")
        elif proxy.denials and is_write and STEPS["creation"].fullmatch(url.path):
            denial = UNAUTHORIZED | {"reason": "Forbidden", "code": 403, "message": proxy.denials.pop(0)}
            self._answer(403, {"Content-Type": "application/json"}, json.dumps(denial).encode())
        elif "watch" in query:
            self._watch(proxy, url.path)
        else:
            if self.command == "GET" and url.path in proxy.expired_paths:
                proxy.lists_may_pass.wait()
                proxy.expired_paths.discard(url.path)
            self._forward(proxy, body, proxy.take_trap(url.path) if is_write else None)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve  # noqa: N815

    def _forward(self, proxy, body, trap):
        if trap:
            trap.hold("request")
        with closing(proxy.api.connect()) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            reply = upstream.getresponse()
            content = reply.read()
        if trap:
            trap.status = reply.status
            trap.hold("reply")
        self._answer(reply.status, reply.headers, content)

    def _watch(self, proxy, path):
        if path in proxy.expired_paths:
            self._answer(200, {"Content-Type": "application/json"}, _expired_line())
            return
        with closing(proxy.api.connect(timeout=None)) as upstream:
            upstream.request("GET", self.path, headers=dict(self.headers))
            proxy.watches[link := upstream.sock] = path
            try:
                reply = upstream.getresponse()
                self._begin(reply.status, reply.headers, ("Transfer-Encoding", "chunked"))
                with suppress(OSError, http.client.HTTPException):
                    for line in reply:
                        self._send_chunk(line)
            finally:
                del proxy.watches[link]
        if path in proxy.expired_paths:
            self._send_chunk(_expired_line())
        self._send_chunk(b"")

    def _answer(self, status, headers, content):
        self._begin(status, headers, ("Content-Length", str(len(content))))
        self.wfile.write(content)

    def _begin(self, status, headers, framing):
        self.send_response_only(status)
        for name, value in headers.items():
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header(*framing)
        self.end_headers()

    def _send_chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))


def _expired_line():
    return json.dumps(EXPIRED).encode() + b"\n"
