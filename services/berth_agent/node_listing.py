"""Describes a cluster's nodes and their free room, for listings."""

import bisect
import functools
import time
from collections.abc import Sequence

import numpy as np

from berth_agent.cluster import Cluster
from berth_agent.node_states import count_gpus, node_states
from berth_api.v1 import fleet_pb2
from berth_api.v1.cluster_agent_pb2 import DescribeClusterRequest, DescribeClusterResponse
from berth_connectors.interface import MOST_GPUS_LISTED, GpuUse
from berth_core.cache.free_room import COMPANIONS, FreeRoom, free_room
from berth_core.framework.node_table import Ints, Nodes
from berth_core.model import GPU, GPU_SHARE, SILENCES, WHOLE_GPU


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
        if request.HasField("map_filter"):
            states = self._states(nodes, room)
            rows = self._write_map(nodes, room, states, request.map_filter, response.map)
            self._write_nodes(nodes, room, states, rows, response, labels=False, gpus=True)
        elif rows := self._rows(nodes, request):
            whole = not request.brief
            self._write_nodes(nodes, room, self._states(nodes, room), rows, response, labels=whole, gpus=whole)

    def _states(self, nodes: Nodes, room: FreeRoom) -> Ints:
        cluster, cache = self._cluster, self._cluster.cache
        silent = np.full(len(nodes), bool(cluster.problem))
        closed = np.array([node.cordoned or cache.is_closed(node.name) for node in nodes.catalog.nodes], dtype=bool)
        troubled = list(cache.reported_troubles)
        for row, problem in zip(cache.rows(troubled).tolist(), map(cluster.problem_of, troubled), strict=True):
            if problem:
                (silent if problem in SILENCES else closed)[row] = True
        return node_states(nodes, room, silent, closed)

    def _write_map(
        self, nodes: Nodes, room: FreeRoom, states: Ints, wanted: fleet_pb2.NodeFilter, drawn: fleet_pb2.ClusterMap
    ) -> list[int]:
        """Return the rows that the filter chooses."""
        order = np.array(_by_name(nodes), dtype=np.int64)
        drawn.states.extend(states[order].tolist())
        drawn.gpu_counts.extend(count_gpus(nodes, room, states))
        rows: list[int] = (order[states[order] == wanted.state] if wanted.state else order).tolist()
        if search := wanted.search:
            every, pool_of, part = nodes.catalog.nodes, self._cluster.cache.pool_of, search.lower()
            rows = [row for row in rows if part in every[row].name.lower() or search == pool_of(every[row])]
        drawn.match_count = len(rows)
        return rows[wanted.skip : wanted.skip + wanted.limit]

    def _rows(self, nodes: Nodes, request: DescribeClusterRequest) -> list[int]:
        limit = 1 if request.node else request.node_limit
        if request.only_silent or request.node:
            wanted = self._cluster.runs_on_silent_nodes() if request.only_silent else [request.node]
            return [row for row in self._cluster.cache.rows(sorted(wanted)).tolist() if row >= 0][:limit]
        if not limit:
            return []
        order = _by_name(nodes)
        first = bisect.bisect_right(order, request.after_node, key=nodes.catalog.names.__getitem__)
        return order[first : first + limit]

    def _write_nodes(
        self,
        nodes: Nodes,
        room: FreeRoom,
        states: Ints,
        rows: list[int],
        response: DescribeClusterResponse,
        *,
        labels: bool,
        gpus: bool,
    ) -> None:
        cluster, cache = self._cluster, self._cluster.cache
        columns = (nodes.capacity[:, rows] - nodes.free[:, rows]).T, room.free[:, rows].T
        others = (each[rows] for each in (room.stranded, room.lacking, room.held, states))
        figures = (each.tolist() for each in (*columns, *others))
        for row, used, free, stranded, lacking, held, state in zip(rows, *figures, strict=True):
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
                state=state,
            )
            # Item by item is several times as fast as a mapping given to the message.
            capacities, uses, frees = message.capacity, message.used, message.free
            for name, taken, left in zip(room.resources, used, free, strict=False):
                if name in node.capacity:
                    capacities[name], uses[name], frees[name] = node.capacity[name], taken, left
                elif name == GPU_SHARE and left:
                    frees[name] = left
            if labels:
                message.labels.update(node.labels)
            if gpus and GPU in node.capacity:
                known = tuple(cluster.gpus_of(node.name))
                message.MergeFromString(_encode_gpus(known, node.capacity[GPU], uses[GPU]))


def _by_name(nodes: Nodes) -> list[int]:
    order: list[int] = nodes.catalog.derive("by name", lambda: np.argsort(nodes.catalog.names).tolist())
    return order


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
