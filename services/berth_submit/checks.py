"""What Submit tells `berth doctor` about work that the configuration has left behind."""

from berth_ledger import clusters
from berth_ledger.db.database import Ledger
from berth_ledger.sharing import pools
from berth_runtime.doctor.report import Check, bounded, warning
from berth_runtime.service import Service


async def check_unlisted_clusters(service: Service, ledger: Ledger) -> list[Check]:
    async def find() -> list[Check]:
        return [
            warning(
                "runs",
                f'cluster "{name}" is not in the configuration, and has {count:,} open run(s), whose jobs cannot end. '
                f'List it again, or run "berth clusters give-up {name}" once they are known to be dead.',
            )
            for name, count in sorted((await ledger.read(clusters.count_open_runs)).items())
            if name not in service.agents.clusters
        ]

    return await bounded("runs", find(), "Check the ledger.")


async def check_unlisted_pools(service: Service, ledger: Ledger) -> list[Check]:
    async def find() -> list[Check]:
        return [
            warning(
                "pools",
                f'pool "{name}" is not in the configuration, and has {count:,} unfinished job(s), of which none will '
                f'start. Put it back, or run "berth cancel --pool {name}".',
            )
            for name, count in (await ledger.read(pools.left_behind, service.config.pool_names)).items()
        ]

    return await bounded("pools", find(), "Check the ledger.")
