"""Gives each simulated cluster a few more nodes, for the pools in which jobs are preempted and backfilled."""

import csv

from tests.faults.load import contest, lending


async def prepare(fleet, _):
    pools = contest, lending
    fleet.config["pools"] += [pool.SETTINGS for pool in pools]
    for cluster in fleet.clusters:
        rows = list(csv.DictReader(fleet.node_file(cluster).read_text().splitlines()))
        rows += [
            {"name": f"{pool.POOL}-{cluster}-{number}", **pool.NODE, "labels": f"berth/pool={pool.POOL}"}
            for pool in pools
            for number in range(pool.NODES_PER_CLUSTER)
        ]
        with fleet.node_file(cluster).open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0] | rows[-1]))
            writer.writeheader()
            writer.writerows(rows)
