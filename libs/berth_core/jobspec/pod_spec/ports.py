"""Checks a container's ports, and finds those that it takes on its node."""

import ipaddress
import re

from berth_core.error_text import describe
from berth_core.errors import InputError
from berth_core.jobspec.capabilities import Review
from berth_core.jobspec.fields import FieldError, choice, entries, integer, parsed
from berth_core.jobspec.known_fields import PORT
from berth_core.model import HostPort

_MAX_PORT = 65_535
_NAME = re.compile(r"(?=.*[a-z])[a-z0-9]+(?:-[a-z0-9]+)*")


def read_host_ports(value: object, path: str, on_host_network: bool, review: Review) -> list[tuple[str, HostPort]]:
    """Return each host port of a `ports` field, after its path."""
    found = []
    for at, port in entries(value, path):
        review.check_keys(port, PORT, at)
        parsed(port.get("name"), f"{at}.name", _check_name)
        inside = integer(port.get("containerPort"), f"{at}.containerPort", 1, _MAX_PORT)
        outside = 0 if port.get("hostPort") is None else integer(port["hostPort"], f"{at}.hostPort", 0, _MAX_PORT)
        protocol = choice(port.get("protocol"), f"{at}.protocol", ("TCP", "UDP", "SCTP"), "TCP")
        address = parsed(port.get("hostIP"), f"{at}.hostIP", _parse_address)
        if on_host_network:
            if outside not in (0, inside):
                raise FieldError(
                    f"{at}.hostPort",
                    f"this job uses its node's network, where no port is mapped; set it to {inside}, or remove it",
                )
            outside = inside
        elif outside != inside:  # Podman and docker nodes run containers on their own network.
            review.need_pod_features(at, "a containerPort without an equal hostPort")
        if outside:
            found.append((at, HostPort(outside, protocol, address)))
    return found


def _check_name(name: str) -> None:
    if name and (len(name) > 15 or not _NAME.fullmatch(name)):
        raise InputError(f'{describe(name)} is not a port name; use up to 15 lower-case letters, digits and "-"')


def _parse_address(address: str) -> str:
    try:
        return str(ipaddress.ip_address(address or "0.0.0.0"))
    except ValueError:
        raise InputError(f"{describe(address)} is not an IP address; write one such as 10.0.0.1") from None
