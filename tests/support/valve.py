"""A TCP relay on loopback that holds a transfer part of the way through."""

import select
import socket
import socketserver
import threading
from contextlib import suppress


class Valve(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), None)
        self.port = self.server_address[1]
        self.is_holding = False
        self._target_port = target_port
        self._changed = threading.Condition()
        self._way, self._allowance, self._is_cut = None, 0, False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.cut()
        self.shutdown()
        self.server_close()

    def hold(self, way, after):
        """Let all that is held go on. Then pass so many bytes of "requests" or "replies", and hold the rest."""
        self._set(way, after, is_cut=False)

    def open(self):
        self._set(None, 0, is_cut=False)

    def cut(self):
        """Hang up on every caller, as if the target were down."""
        self._set(None, 0, is_cut=True)

    def finish_request(self, caller, _):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._target_port)) as target:
            for each in (caller, target):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for source in select.select([caller, target], [], [])[0]:
                    way, sink = ("requests", target) if source is caller else ("replies", caller)
                    if not ((data := source.recv(2**18)) and self._passes(way, len(data))):
                        return
                    sink.sendall(data)

    def _set(self, way, allowance, *, is_cut):
        with self._changed:
            self._way, self._allowance, self._is_cut, self.is_holding = way, allowance, is_cut, False
            self._changed.notify_all()

    def _passes(self, way, size):
        with self._changed:
            while way == self._way and self._allowance <= 0:
                self.is_holding = True
                self._changed.wait()
            if way == self._way:
                self._allowance -= size
            return not self._is_cut
