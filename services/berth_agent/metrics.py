"""What an agent reports of its cluster at a scrape."""

import time
from collections.abc import Iterator, Mapping

from berth_agent.cluster import Cluster
from berth_agent.cluster_capacity import by_pool
from berth_agent.runs import Runs
from berth_core.model import GPU, GPU_SHARE, WHOLE_GPU
from berth_runtime.telemetry import metric_names as names
from berth_runtime.telemetry.metrics import Reading, by_resource


def read_cluster(cluster: Cluster, runs: Runs) -> list[Reading]:
    summary = cluster.summary().cluster
    labels = (summary.name,)
    return [
        Reading(names.READY, labels, summary.ready),
        Reading(names.CACHE_AGE, labels, time.monotonic() - cluster.stale_since if cluster.stale else 0),
        Reading(names.NODES, labels, summary.node_count),
        Reading(names.RUNS, labels, runs.run_count),
        Reading(names.SILENT_RUNS, labels, cluster.runs_on_silent_nodes().total()),
        *by_resource(names.CAPACITY, summary.name, summary.capacity),
        *by_resource(names.USED, summary.name, _with_shares(summary.used)),
        *_read_pools(cluster, summary.name),
    ]


def _read_pools(cluster: Cluster, name: str) -> Iterator[Reading]:
    for pool, capacity, used in by_pool(cluster.cache.actual(time.monotonic())):
        for metric, amounts in ((names.PART_CAPACITY, capacity), (names.PART_USED, _with_shares(used))):
            for reading in by_resource(metric, pool, amounts):
                yield reading._replace(labels=(name, *reading.labels))


def _with_shares(used: Mapping[str, int]) -> dict[str, float]:
    return {**used, GPU: used.get(GPU, 0) + used.get(GPU_SHARE, 0) / WHOLE_GPU}
