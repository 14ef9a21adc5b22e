"""What Submit tells `berth doctor` about work that the configuration has left behind."""

from berth_ledger import clusters
from berth_ledger.db.database import Ledger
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
