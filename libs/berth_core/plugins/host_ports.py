"""Keeps two jobs that need the same host port off one node."""

from collections.abc import Iterator

from berth_core.framework.counting_filter import Condition, CountingFilter
from berth_core.framework.node_table import Nodes
from berth_core.framework.pod_queries import Clue, Namespaces, PodQuery
from berth_core.framework.residents import residents_of
from berth_core.framework.topology_domains import Kind, by_node, counted_rule
from berth_core.model import HostPort, Rules, Shape

_EVERY_ADDRESS = "0.0.0.0"


class UsingPorts(PodQuery, frozen=True):
    """The pods that cannot share a node with one that has these ports."""

    ports: tuple[HostPort, ...]

    def selects(self, pod: Rules, namespaces: Namespaces) -> bool:
        return ports_clash(self.ports, pod.host_ports)

    def clues(self) -> list[Clue]:
        return [[each.port for each in self.ports]]


class NodePorts(CountingFilter):
    ignores_amounts = True

    def applies(self, shape: Shape, nodes: Nodes) -> bool:
        return bool(shape.rules.host_ports)

    def conditions(self, rules: Rules, nodes: Nodes) -> Iterator[Condition]:
        for port in rules.host_ports:
            if residents_of(nodes).may_have(query := UsingPorts((port,)), nodes.namespaces):
                yield Condition(
                    counted_rule(Kind.APART, query, by_node(nodes), nodes).rule,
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
