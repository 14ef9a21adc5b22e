"""Reads NODE and CLUSTER/NODE, and finds the cluster of a node that is named alone."""

from collections.abc import Sequence

from berth._errors import InvalidRequestError, NotFoundError
from berth._messages import wrong_type
from berth_api.v1.submit_pb2 import ListNodesRequest, ListNodesResponse


def split(name: str, cluster: str) -> tuple[str, str]:
    """Return the cluster, if it is named, and the node. A node's own name may hold a slash; `cluster` settles that."""
    if not isinstance(name, str):
        raise wrong_type("node", "text", name)
    prefix, slash, rest = name.partition("/")
    if slash and cluster in ("", prefix):
        cluster, name = prefix, rest
    if not name:  # The server would take it for the whole cluster.
        raise InvalidRequestError("the node's name is empty; write NODE or CLUSTER/NODE", "NO_NODE")
    return cluster, name


def every_node() -> ListNodesRequest:
    return ListNodesRequest(page_size=5000, brief=True)


def cluster_of(name: str, pages: Sequence[ListNodesResponse]) -> str:
    homes = [node.cluster for page in pages for node in page.nodes if node.name == name]
    if len(homes) > 1:
        message = f'there is a node "{name}" in each of {", ".join(homes)}. Choose one with --cluster.'
        raise InvalidRequestError(message, "AMBIGUOUS_NODE")
    if silent := ", ".join(sorted({each for page in pages for each in page.unreachable_clusters})):
        message = f'"{name}" may be in a cluster that is out of contact ({silent}). Name its cluster with --cluster.'
        raise InvalidRequestError(message, "AMBIGUOUS_NODE")
    if not homes:
        message = f'there is no node "{name}". "berth nodes" shows the names; for a node that has left, add --cluster.'
        raise NotFoundError(message, "NO_SUCH_NODE")
    return homes[0]
