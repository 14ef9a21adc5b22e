"""Makes the connector that a cluster's configuration names."""

from pathlib import Path
from typing import assert_never

from berth_connectors.interface import Connector
from berth_runtime.config.schema import AnyCluster, HostsCluster, KubernetesCluster, LocalCluster, SimulatedCluster


def make_connector(cluster: AnyCluster, state_dir: Path) -> Connector:
    """`state_dir` is the cluster's own folder, and exists. An agent imports only the connector that it uses."""
    match cluster:
        case LocalCluster():
            from berth_connectors.local.connector import LocalConnector

            return LocalConnector(cluster, state_dir)
        case SimulatedCluster():
            from berth_connectors.simulated.connector import SimulatedConnector

            return SimulatedConnector(cluster.nodes, state_dir)
        case KubernetesCluster():
            from berth_connectors.kubernetes.connector import KubernetesConnector

            return KubernetesConnector(cluster, state_dir)
        case HostsCluster():
            from berth_connectors.hosts.connector import HostsConnector

            return HostsConnector(cluster, state_dir)
        case _:
            assert_never(cluster)
