"""Every metric. Labels come from the configuration or from a fixed list: never from a job, a node or a user."""

from typing import Literal, NamedTuple


class Metric(NamedTuple):
    kind: Literal["counter", "gauge", "histogram"]
    name: str
    labels: tuple[str, ...]
    help: str
    bounds: tuple[float, ...] = ()  # Of a histogram's buckets.


_SHORT = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)
_LONG = (0.01, 0.05, 0.25, 1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 3600.0, 14_400.0, 86_400.0)
_POOL, _CLUSTER = ("pool",), ("cluster",)

INFO = Metric("gauge", "berth_service_info", ("service", "version"), "Always 1.")
PHASE = Metric("histogram", "berth_phase_seconds", ("phase",), "How long a batch took in each phase.", _SHORT)
CERTIFICATE_EXPIRY = Metric(
    "gauge", "berth_certificate_expiry_timestamp_seconds", ("certificate", "cluster"), "When one in use expires."
)

POOL_OWNED = Metric("gauge", "berth_pool_owned", _POOL, "1 if this Submit holds the pool's queue, or else 0.")
POOL_ACTIVE = Metric("gauge", "berth_pool_active", _POOL, "1 if the pool's state lets its jobs start.")
QUEUED = Metric("gauge", "berth_queue_jobs", _POOL, "Jobs that wait. A gang counts as one.")
IN_FLIGHT = Metric("gauge", "berth_queue_in_flight_jobs", _POOL, "Waiting jobs for which an attempt is under way.")
LONGEST_WAIT = Metric("gauge", "berth_queue_longest_wait_seconds", _POOL, "The wait so far of the longest waiter.")
RUNNING = Metric("gauge", "berth_pool_running_jobs", _POOL, "Jobs that have a node.")
POOL_USED = Metric("gauge", "berth_pool_used", ("pool", "resource"), "What the pool's running jobs request.")
ATTEMPTS = Metric("counter", "berth_attempts_total", ("pool", "outcome"), "Attempts to place a job, by outcome.")
PREEMPTED = Metric("counter", "berth_preemptions_total", _POOL, "Runs that were told to stop for another job.")
AUTOSCALE_ACTIONS = Metric(
    "counter", "berth_autoscale_actions_total", ("group", "action", "outcome"), "Autoscaling actions that have ended."
)
WANTED_HOSTS = Metric("gauge", "berth_autoscale_wanted_hosts", ("group",), "The size advised for a host group.")
STORE_BYTES = Metric("counter", "berth_store_bytes_total", ("direction", "by"), "Bytes of chunks sent and received.")

REACHABLE = Metric("gauge", "berth_cluster_up", _CLUSTER, "1 if this Sampler hears that the cluster takes runs.")
SILENCE = Metric("gauge", "berth_cluster_silence_seconds", _CLUSTER, "Since this Sampler heard the agent.")

WAIT = Metric("histogram", "berth_queue_wait_seconds", _POOL, "From being queued to having a node, by job.", _LONG)
PLACED = Metric("counter", "berth_runs_placed_total", ("pool", "cluster"), "Runs that were recorded in the ledger.")
CONFLICTS = Metric("counter", "berth_conflicts_total", ("pool", "cluster"), "Candidates whose room was gone.")
ENDED = Metric("counter", "berth_runs_ended_total", ("pool", "reason"), "Runs whose end an agent reported.")

MOVES_STARTED = Metric("counter", "berth_moves_started_total", (), "Moves that were begun.")
MOVES_ENDED = Metric("counter", "berth_moves_ended_total", ("outcome",), "Moves that have ended.")

READY = Metric("gauge", "berth_cluster_ready", _CLUSTER, "1 if this agent takes runs.")
CACHE_AGE = Metric("gauge", "berth_cluster_cache_age_seconds", _CLUSTER, "Since the node cache was known current.")
NODES = Metric("gauge", "berth_cluster_nodes", _CLUSTER, "Nodes in the agent's cache.")
RUNS = Metric("gauge", "berth_cluster_runs", _CLUSTER, "Berth's runs in the cluster.")
SILENT_RUNS = Metric("gauge", "berth_cluster_silent_runs", _CLUSTER, "Runs on nodes out of contact or not ready.")
CAPACITY = Metric("gauge", "berth_cluster_capacity", ("cluster", "resource"), "What the present nodes can allocate.")
USED = Metric("gauge", "berth_cluster_used", ("cluster", "resource"), "What is requested, by Berth or by others.")
_PART = ("cluster", "pool", "resource")
PART_CAPACITY = Metric("gauge", "berth_cluster_pool_capacity", _PART, "What a pool's present nodes can allocate.")
PART_USED = Metric("gauge", "berth_cluster_pool_used", _PART, "What is requested on them, by Berth or by others.")
