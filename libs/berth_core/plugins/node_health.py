from collections.abc import Iterator

from berth_core.model import Shape
from berth_core.nodes import Nodes
from berth_core.plugin_api import Filter, Rejection


class NodeHealth(Filter):
    """Passes over nodes that are in trouble, whatever the job tolerates."""

    static = True

    def filter(self, shape: Shape, nodes: Nodes) -> Iterator[Rejection]:
        troubles = nodes.attribute("trouble")
        for code, trouble in enumerate(troubles.values):
            if trouble:
                yield Rejection(troubles.codes == code, trouble, "Wait for those nodes to recover, or mend them.")
