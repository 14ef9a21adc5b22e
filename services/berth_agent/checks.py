"""What an agent tells `berth doctor` about its cluster."""

from berth_agent.cluster import Cluster
from berth_connectors.interface import Connector
from berth_runtime.doctor.report import Check, bounded, fault, fine, warning

_NODES_NAMED = 20


async def check_cluster(cluster: Cluster, connector: Connector) -> list[Check]:
    checks = [fine("acceptance", "the scheduler has accepted it")]
    if cluster.refusal:
        checks = [
            fault("acceptance", f"{cluster.refusal}. Check that one agent serves it, and that Commit reaches it.")
        ]
    if cluster.stale:
        checks.append(fault("cluster", f"its cluster takes no jobs: {cluster.stale}"))
    checks += _silent_nodes(cluster)
    checks += await bounded("mps", connector.check_mps(), "Restart the MPS daemon.")
    return checks + await bounded("rights", connector.check_rights(), "Check the cluster's API server.")


def _silent_nodes(cluster: Cluster) -> list[Check]:
    counts = sorted(cluster.runs_on_silent_nodes().items())
    messages = [
        f'node "{node}" is {cluster.problem_of(node)}, and has {count:,} run(s). Bring it back, or run '
        f'"berth nodes give-up {cluster.settings.name}/{node}" once it is known to be dead.'
        for node, count in counts[:_NODES_NAMED]
    ]
    if rest := counts[_NODES_NAMED:]:
        messages.append(f'{len(rest):,} more node(s) with runs are silent. "berth nodes" shows them.')
    return [warning("nodes", message) for message in messages]
