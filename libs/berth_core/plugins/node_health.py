from collections.abc import Iterator

from berth_core.framework.interface import Filter, Rejection
from berth_core.framework.node_table import Nodes
from berth_core.model import Shape


class NodeHealth(Filter):
    """Passes over nodes that are in trouble, whatever the job tolerates."""

    static = True
    ignores_amounts = True

    def filter(self, shape: Shape, nodes: Nodes) -> Iterator[Rejection]:
        troubles = nodes.attribute("trouble")
        for code, trouble in enumerate(troubles.values):
            if trouble:
                yield Rejection(troubles.codes == code, trouble, "Wait for those nodes, or ask an operator about them.")


class RecentlyUnbound(Filter):
    """Sends a job elsewhere when a cluster's own scheduler would not bind it. Other jobs still use the node."""

    ignores_amounts = True

    def applies(self, shape: Shape, nodes: Nodes) -> bool:
        return bool(nodes.unbound) and shape.rules in nodes.unbound

    def filter(self, shape: Shape, nodes: Nodes) -> Iterator[Rejection]:
        yield Rejection(
            nodes.attribute("name").map(nodes.unbound[shape.rules].__contains__),
            "were just tried, and the cluster's scheduler did not bind the pod there",
            '"berth get" shows what the scheduler said; check the job\'s claims and scheduling gates.',
        )
