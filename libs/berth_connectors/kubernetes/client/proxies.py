"""Chooses the proxy to an API server by kubectl's rules, which differ from Python's."""

import ipaddress
import os
from urllib.parse import urlsplit

from berth_core.errors import InputError

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def choose_proxy(server: str, proxy_url: str | None) -> str | None:
    """`proxy_url` is the kubeconfig's, which holds for any server, whatever the environment says."""
    if proxy_url:
        return _checked(proxy_url, "the kubeconfig's proxy-url", "")
    parts = urlsplit(server)
    host, port = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
    variable = f"{parts.scheme.upper()}_PROXY"
    proxy, address = _variable(variable), _address(host)
    is_loopback = address.is_loopback if address else host == "localhost"
    if not proxy or is_loopback or is_exempt(host, port, _variable("NO_PROXY")):
        return None
    return _checked(proxy if "://" in proxy else f"http://{proxy}", variable, f", or add {host} to NO_PROXY")


def is_exempt(host: str, port: int, no_proxy: str) -> bool:
    """No name is resolved: a network or an address covers only a server that is given by its address."""
    return any(_covers(entry.strip(), host, port) for entry in no_proxy.lower().split(","))


def _covers(entry: str, host: str, port: int) -> bool:
    address = _address(host)
    if entry == "*":
        return True
    if "/" in entry:
        try:
            return address is not None and address in ipaddress.ip_network(entry, strict=False)
        except ValueError:
            return False
    if ":" in entry and _address(entry) is None:
        entry, _, entry_port = entry.rpartition(":")
        if entry_port not in ("", str(port)):
            return False
    if address:
        return address == _address(entry.strip("[]"))
    if entry.startswith(("*.", ".")):  # Subdomains only.
        return host.endswith(entry.removeprefix("*"))
    return bool(entry) and (host == entry or host.endswith(f".{entry}"))


def _variable(name: str) -> str:
    return os.environ.get(name) or os.environ.get(name.lower(), "")


def _address(text: str) -> _Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None


def _checked(proxy: str, source: str, other_remedy: str) -> str:
    """Never quote the URL, which can hold a password."""
    scheme, separator, _ = proxy.lower().partition("://")
    if separator and scheme in ("http", "https"):
        return proxy
    kind = f"a {scheme}:// proxy" if separator and scheme.isalnum() else "not a URL"
    raise InputError(f"{source} is {kind}, which Berth cannot use. Name an http:// or https:// proxy{other_remedy}.")
