"""A sample is mixed with other clusters', so it must be about its own cluster and the shapes that it was asked for."""

import math
from collections.abc import Sequence

from berth_api.v1.attempt_pb2 import ClusterSample
from berth_core.errors import UnavailableError

# Far beyond a true sample. They bound what one can make Decision allocate, and keep room for the others in its request.
_MOST_BYTES = 128 * 2**20
_MOST_RESOURCES = 4096
_MOST_DOMAINS = 2**24


def check_sample(sample: ClusterSample, cluster: str, demand_indexes: Sequence[int]) -> None:
    """Raises UnavailableError. It reads only names and lengths, and Decision drops a sample that it cannot use."""
    if sample.demand_indexes != demand_indexes:
        raise UnavailableError("its sample is for other jobs than those it was asked about")
    if sample.ByteSize() > _MOST_BYTES:
        raise UnavailableError("its sample is too large")
    for table in (sample, sample.growth) if sample.HasField("growth") else (sample,):
        if table.cluster != cluster:
            raise UnavailableError(f'its sample names the cluster "{table.cluster[:80]}"')
        if not _is_whole(table, len(demand_indexes)):
            raise UnavailableError("its sample is malformed")


def _is_whole(table: ClusterSample, shapes: int) -> bool:
    nodes, resources = len(table.nodes), len(table.resources)
    domains = [each.domains for each in table.topologies]
    return (
        resources <= _MOST_RESOURCES
        and len(table.capacity) == len(table.free) == 8 * resources * nodes
        and len(table.fixed_scores) == shapes
        and len(table.members) == shapes * -(-nodes // 8)
        and math.isfinite(table.fixed_weight)
        and sum(domains) <= _MOST_DOMAINS
        and max(domains, default=0) * len(table.compact_rules) <= 4 * _MOST_DOMAINS
    )
