"""Sets a simulation up from a pool's configuration, for a timed replay and a forecast alike."""

from collections.abc import Sequence

from berth_core.model import Node
from berth_core.queue.fair_share import Policy
from berth_core.queue.past_usage import PastUsage
from berth_core.simulation.model import Cluster, Scheduler
from berth_runtime.config.schema import Config, Pool
from berth_runtime.plugin_loader import Plugins


def scheduler_of(config: Config, pool: Pool, policy: Policy, past: PastUsage | None) -> Scheduler:
    config = config.for_pool(pool.name)
    plugins = Plugins(config)
    return Scheduler(
        plugins.sort(),
        plugins.decision(),
        pool.keep_room_after_seconds,
        policy,
        config.nodes_to_sample_bp or 0,
        config.commit_candidate_nodes,
        config.ranks_every_job,
        past,
    )


def cluster_of(
    config: Config, pool: Pool, name: str, nodes: Sequence[Node], default_pool: str, *, offers: bool = False
) -> Cluster:
    plugins = Plugins(config.for_pool(pool.name))
    strategy = plugins.strategies()[config.sampling_strategy]
    return Cluster(name, nodes, default_pool, plugins.sampling(offers=offers), plugins.check_conflicts(), strategy)
