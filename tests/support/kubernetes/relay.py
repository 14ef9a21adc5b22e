"""Passes the connections of a listening socket on to a port on loopback."""

import socket
import threading
from contextlib import suppress


def relay_forever(listener, port):
    while True:
        caller, _ = listener.accept()
        threading.Thread(target=_join, args=(caller, port), daemon=True).start()


def _join(caller, port):
    with caller, suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
        for end in (caller, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        replies = threading.Thread(target=_copy, args=(server, caller), daemon=True)
        replies.start()
        _copy(caller, server)
        replies.join()


def _copy(source, target):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
