"""Finds free ports of this machine."""

import itertools
import random
import socket
from collections.abc import Container, Sequence

LOOPBACK = "127.0.0.1"


def free_ports(among: Sequence[int], count: int, promised: Container[int]) -> list[int]:
    """Return up to `count` ports that are neither in use nor promised to a run that may have yet to listen."""
    if not among or not count:
        return []
    first = random.randrange(len(among))  # Other agents on this machine make promises too.
    in_turn = itertools.chain(among[first:], among[:first])
    return sorted(itertools.islice((port for port in in_turn if port not in promised and _can_bind(port)), count))


def _can_bind(port: int) -> bool:
    try:
        with socket.socket() as probe:
            probe.bind((LOOPBACK, port))
    except OSError:
        return False
    return True
