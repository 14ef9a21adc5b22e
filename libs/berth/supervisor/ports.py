"""Chooses the addresses of a mesh."""

import random
import socket
import sys

from berth_core.errors import InputError
from berth_runtime.port_ranges import SERVICE_PORTS

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 7443


def split_address(address: str, source: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    is_url = "://" in host and not host.startswith("dns:")  # gRPC takes that scheme.
    if not host or is_url or not (port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65536):
        raise InputError(f'{source}: "{address}" is not an address; write HOST:PORT, such as {LOOPBACK}:{DEFAULT_PORT}')
    return host, int(port)


class Ports:
    """Hands out free ports. Keep `claims` open for as long as the mesh uses them."""

    def __init__(self) -> None:
        self.claims: list[socket.socket] = []
        self._taken: set[int] = set()

    def exactly(self, address: str, source: str) -> str:
        host, port = split_address(address, source)
        if port == 0:
            return self.any(host)
        try:
            self._take(host, port)
        except OSError as error:
            raise InputError(
                f"{source}: cannot listen on {address}: {error.strerror}. Choose another port, or 0 for any."
            ) from None
        return address

    def any(self, host: str = LOOPBACK, *, prefer: int | None = None) -> str:
        problem = None
        for port in [*([prefer] if prefer else []), *random.sample(SERVICE_PORTS, 200)]:
            try:
                self._take(host, port)
            except OSError as error:
                problem = error.strerror
            else:
                return f"{host}:{port}"
        raise InputError(f"found no port to listen on at {host}: {problem}")

    def _take(self, host: str, port: int) -> None:
        if port in self._taken:
            raise OSError(0, "Another service of this mesh has it")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.socket(family) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind((host.strip("[]"), port))
        if sys.platform == "linux":
            # A service binds its port seconds from now. This name keeps other meshes off the port meanwhile.
            claim = socket.socket(socket.AF_UNIX)
            try:
                claim.bind(f"\0berth-port-{host}:{port}")
            except OSError:
                claim.close()
                raise
            self.claims.append(claim)
        self._taken.add(port)
