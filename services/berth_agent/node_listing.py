"""Describes a cluster's nodes and their free room, for listings."""

import bisect
import functools
import time
from collections.abc import Sequence

import numpy as np

from berth_agent.cluster import Cluster
from berth_api.v1 import fleet_pb2
from berth_api.v1.cluster_agent_pb2 import DescribeClusterRequest, DescribeClusterResponse
from berth_connectors.interface import MOST_GPUS_LISTED, GpuUse
from berth_core.cache.free_room import COMPANIONS, FreeRoom, free_room
from berth_core.framework.node_table import Nodes
from berth_core.model import GPU, GPU_SHARE, WHOLE_GPU


class NodeListing:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._latest: tuple[int, FreeRoom] | None = None  # With the cache's counter.

    def write(self, request: DescribeClusterRequest, response: DescribeClusterResponse) -> None:
        cache = self._cluster.cache
        nodes = cache.actual(time.monotonic())
        if self._latest is None or self._latest[0] != cache.counter:
            self._latest = cache.counter, free_room(nodes, cache.resident_shapes(), cache.kept())
        room, totals = self._latest[1], response.summary.cluster
        sums = room.free.sum(axis=1, dtype=float, where=room.is_open).tolist()
        totals.free.update({name: min(int(amount), 2**62) for name, amount in zip(room.resources, sums, strict=True)})
        totals.stranded_gpus = min(int(room.stranded.sum(dtype=float)), 2**62)
        totals.held_node_count = int(room.held.sum())
        self._write_nodes(nodes, room, self._rows(nodes, request), request.brief, response)

    def _rows(self, nodes: Nodes, request: DescribeClusterRequest) -> list[int]:
        limit = 1 if request.node else request.node_limit
        if request.only_silent or request.node:
            wanted = self._cluster.runs_on_silent_nodes() if request.only_silent else [request.node]
            return [row for row in self._cluster.cache.rows(sorted(wanted)).tolist() if row >= 0][:limit]
        if not limit:
            return []
        names = nodes.catalog.names
        order: list[int] = nodes.catalog.derive("by name", lambda: np.argsort(names).tolist())
        first = bisect.bisect_right(order, request.after_node, key=names.__getitem__)
        return order[first : first + limit]

    def _write_nodes(
        self, nodes: Nodes, room: FreeRoom, rows: list[int], brief: bool, response: DescribeClusterResponse
    ) -> None:
        cluster, cache = self._cluster, self._cluster.cache
        columns = (nodes.capacity[:, rows] - nodes.free[:, rows]).T, room.free[:, rows].T
        figures = (each.tolist() for each in (*columns, room.stranded[rows], room.lacking[rows], room.held[rows]))
        for row, used, free, stranded, lacking, held in zip(rows, *figures, strict=True):
            node = nodes.catalog.nodes[row]
            message = response.nodes.add(
                cluster=nodes.cluster,
                name=node.name,
                pool=cache.pool_of(node),
                taints=map(str, node.taints),
                cordoned=node.cordoned or cache.is_closed(node.name),
                problem=cluster.problem_of(node.name),
                stranded_gpus=stranded,
                stranded_by=COMPANIONS[lacking] if stranded else "",
                room_held=held,
            )
            # Item by item is several times as fast as a mapping given to the message.
            capacities, uses, frees = message.capacity, message.used, message.free
            for name, taken, left in zip(room.resources, used, free, strict=False):
                if name in node.capacity:
                    capacities[name], uses[name], frees[name] = node.capacity[name], taken, left
                elif name == GPU_SHARE and left:
                    frees[name] = left
            if not brief:
                message.labels.update(node.labels)
                if GPU in node.capacity:
                    known = tuple(cluster.gpus_of(node.name))
                    message.MergeFromString(_encode_gpus(known, node.capacity[GPU], uses[GPU]))


@functools.lru_cache(maxsize=1024)
def _encode_gpus(known: Sequence[GpuUse], count: int, used: int) -> bytes:
    """Fill in, with no ids, the devices of which the connector knows nothing."""
    unknown = range(min(count, MOST_GPUS_LISTED) - len(known))
    whole = used - sum(bool(gpu.used) for gpu in known)
    gpus = [*known[:MOST_GPUS_LISTED], *(GpuUse("", WHOLE_GPU if index < whole else 0) for index in unknown)]
    described = (
        fleet_pb2.Gpu(id=name, state="shared" if shared else "whole" if taken else "free", used_thousandths=taken)
        for name, taken, shared in gpus
    )
    return fleet_pb2.Node(gpus=described).SerializeToString()
