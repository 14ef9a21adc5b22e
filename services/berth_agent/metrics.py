"""What an agent reports of its cluster at a scrape."""

import time

from berth_agent.cluster import Cluster
from berth_agent.runs import Runs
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
        *by_resource(names.USED, summary.name, summary.used),
    ]
