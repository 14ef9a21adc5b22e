"""Finds a port of this machine for a gang's rank 0."""

import random
import socket
from collections.abc import Container, Sequence

from berth_connectors.gangs import GANG_PORTS

LOOPBACK = "127.0.0.1"


def free_port(promised: Container[int], host: str = LOOPBACK, ports: Sequence[int] = GANG_PORTS) -> int | None:
    """Return a port that is neither in use nor promised to a gang that may have yet to listen."""
    first = random.randrange(len(ports))  # Other agents on this machine make promises too.
    for step in range(len(ports)):
        port = ports[(first + step) % len(ports)]
        if port not in promised and _can_bind(host, port):
            return port
    return None


def _can_bind(host: str, port: int) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, port))
    except OSError:
        return False
    return True
