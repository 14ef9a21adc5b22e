"""Finds a port of this machine for a gang's rank 0."""

import random
import socket
from collections.abc import Container

from berth_connectors.gangs import GANG_PORTS

LOOPBACK = "127.0.0.1"


def free_port(promised: Container[int]) -> int | None:
    """Return a port that is neither in use nor promised to a gang that may have yet to listen."""
    first = random.randrange(len(GANG_PORTS))  # Other agents on this machine make promises too.
    for step in range(len(GANG_PORTS)):
        port = GANG_PORTS[(first + step) % len(GANG_PORTS)]
        if port not in promised and _can_bind(port):
            return port
    return None


def _can_bind(port: int) -> bool:
    try:
        with socket.socket() as probe:
            probe.bind((LOOPBACK, port))
    except OSError:
        return False
    return True
