"""What an agent tells `berth doctor` about its cluster."""

from berth_agent.cluster import Cluster
from berth_connectors.interface import Connector
from berth_runtime.doctor.report import Check, bounded, fault, fine


async def check_cluster(cluster: Cluster, connector: Connector) -> list[Check]:
    checks = [fine("acceptance", "the scheduler has accepted it")]
    if cluster.refusal:
        checks = [
            fault("acceptance", f"{cluster.refusal}. Check that one agent serves it, and that Commit reaches it.")
        ]
    if cluster.stale:
        checks.append(fault("cluster", f"its cluster takes no jobs: {cluster.stale}"))
    return checks + await bounded("rights", connector.check_rights(), "Check the cluster's API server.")
