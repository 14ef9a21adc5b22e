"""How long a shared GPU stays held once its reservation pod is being deleted."""

import asyncio
from datetime import UTC, datetime
from types import SimpleNamespace

from berth_connectors.kubernetes.gpus.keeper import Keeper


def test_the_sharers_grace_goes_by_the_clusters_clock_and_not_the_agents():
    metadata = SimpleNamespace(deletion_timestamp=datetime.fromtimestamp(1045, UTC), deletion_grace_period_seconds=45)
    pod = SimpleNamespace(metadata=metadata)
    reservation = SimpleNamespace(namespace="berth-gpus", name="held", pod=pod, released=asyncio.Event())
    around = SimpleNamespace(api=SimpleNamespace(cluster_time=lambda: 1000.0))
    assert Keeper(reservation, around)._seconds_left() == 30
