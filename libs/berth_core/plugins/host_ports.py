"""Keeps two jobs that need the same host port off one node."""

from collections.abc import Iterable

import numpy as np

from berth_core.framework.interface import Filter, Rejection
from berth_core.framework.node_table import Nodes
from berth_core.model import HostPort, Shape

_EVERY_ADDRESS = "0.0.0.0"


class NodePorts(Filter):
    ignores_amounts = True

    def applies(self, shape: Shape, nodes: Nodes) -> bool:
        return bool(shape.rules.host_ports)

    def filter(self, shape: Shape, nodes: Nodes) -> Iterable[Rejection]:
        holders = [(rules.host_ports, counts) for rules, counts in nodes.residents.items() if rules.host_ports]
        for port in shape.rules.host_ports:
            indexes = [
                index
                for held, counts in holders
                if ports_clash((port,), held)
                for index, count in counts.items()
                if count > 0
            ]
            if indexes:
                taken = np.zeros(len(nodes), dtype=np.bool_)
                taken[indexes] = True
                yield Rejection(
                    taken,
                    f"have host port {port.port}/{port.protocol} in use",
                    f"Wait for a job that holds port {port.port} to end, or use another port.",
                )


def ports_clash(a: tuple[HostPort, ...], b: tuple[HostPort, ...]) -> bool:
    """Say whether pods with these two sets of ports cannot share a node."""
    return any(
        one.port == other.port != 0
        and one.protocol == other.protocol
        and (one.ip == other.ip or _EVERY_ADDRESS in (one.ip, other.ip))
        for one in a
        for other in b
    )
