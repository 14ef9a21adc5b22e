"""Loopback ports for servers that bind them later, or again after a restart."""

import socket

_keepers = []


def free_port():
    """A bound socket that does not listen keeps the kernel from giving the port to others, but lets a server bind."""
    _keepers.append(keeper := socket.socket())
    keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    keeper.bind(("127.0.0.1", 0))
    return keeper.getsockname()[1]


def free_address():
    return f"127.0.0.1:{free_port()}"


def free_addresses(count):
    return [free_address() for _ in range(count)]
