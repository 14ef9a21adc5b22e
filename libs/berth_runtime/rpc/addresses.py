"""What a HOST:PORT means for safety. The command line imports this, so it imports nothing heavy."""

import ipaddress

from berth_core.errors import InputError

_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


def is_loopback(address: str) -> bool:
    """Names other than localhost do not count, since they can come to mean anything."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def dialable(listen: str) -> str:
    """Return where this machine reaches a server that listens at this address."""
    host, _, port = listen.rpartition(":")
    return f"{_LOOPBACK_OF_WILDCARD.get(host, host)}:{port}"


def require_loopback(address: str, source: str) -> None:
    """For an address that is about to be used without TLS."""
    if not is_loopback(address):
        raise InputError(
            f"{source}: {address} is not a loopback address and the configuration has no TLS, so credentials would "
            'cross the network unencrypted. Add the "tls" section that "berth certs DIR" prints or, on a network '
            'that you trust, "allowUnencryptedOffLoopback: true".'
        )
