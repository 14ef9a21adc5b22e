"""A network namespace that can dial one address and accepts no connection, and the balancer at that address."""

import itertools
import os
import secrets
import select
import socket
import socketserver
import subprocess
import threading
from contextlib import contextmanager, suppress

import pytest

from tests.support.programs import run, skip_without


class Site:
    def __init__(self):
        self.name = f"berth{secrets.token_hex(3)}"
        network = f"198.18.{secrets.randbelow(256)}"  # Set aside for tests by RFC 2544.
        self.outside, self.inside = f"{network}.1", f"{network}.2"
        self.enter = ["nsenter", f"--net=/run/netns/{self.name}"]

    def ip(self, words):
        run("ip", "-n", self.name, *words.split())

    def allow_only(self, port):
        """With no route for any other TCP packet, not even the answer to a caller's first gets out."""
        self.ip(f"rule add pref 10 ipproto tcp dport {port} lookup main")
        self.ip("rule add pref 20 ipproto tcp blackhole")

    @contextmanager
    def cut_off(self):
        """Neither side is told: their packets just vanish."""
        run("ip", "link", "set", self.name, "down")
        try:
            yield
        finally:
            run("ip", "link", "set", self.name, "up")


@contextmanager
def site():
    skip_without("ip", "nsenter")
    made = Site()
    if os.geteuid() or subprocess.run(["ip", "netns", "add", made.name], capture_output=True).returncode:
        pytest.skip("network namespaces cannot be made here")
    try:
        run("ip", "link", "add", made.name, "type", "veth", "peer", "name", "uplink", "netns", made.name)
        run("ip", "address", "add", f"{made.outside}/30", "dev", made.name)
        run("ip", "link", "set", made.name, "up")
        for words in (f"address add {made.inside}/30 dev uplink", "link set uplink up", "link set lo up"):
            made.ip(words)
        yield made
    finally:
        run("ip", "netns", "delete", made.name)


class Balancer(socketserver.ThreadingTCPServer):
    """Gives each connection to the next target that accepts it. `open` has the target of each that is open."""

    daemon_threads = True

    def __init__(self, host, targets):
        super().__init__((host, 0), None)
        self.port = self.server_address[1]
        self.address = f"{host}:{self.port}"
        self.open = {}
        self._targets = targets
        self._turns = itertools.cycle(targets)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, caller, _):
        for address in itertools.islice(self._turns, len(self._targets)):
            with suppress(ConnectionRefusedError), socket.create_connection(address.split(":")) as target:
                self.open[caller] = address
                _carry(caller, target)
                del self.open[caller]
                return


def _carry(caller, target):
    with suppress(OSError):
        for each in (caller, target):
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while True:
            for source in select.select([caller, target], [], [])[0]:
                if not (data := source.recv(2**18)):
                    return
                (target if source is caller else caller).sendall(data)
