"""Writes agents' reports to the ledger, and counts the runs that they end."""

import itertools
from collections.abc import Sequence

from berth_core.model import EndReason, RunReport
from berth_ledger.db.database import Ledger
from berth_ledger.jobs import runs
from berth_runtime.service import Service
from berth_runtime.telemetry.metric_names import ENDED
from berth_runtime.telemetry.metrics import Metrics


def count_from_zero(service: Service) -> None:
    """A counter's first increase is lost to rate() unless a zero came before it."""
    for pool, reason in itertools.product(service.config.pools, EndReason):
        service.metrics.count(ENDED, (pool.name, reason.name.lower()), 0)


async def record_reports(
    ledger: Ledger, metrics: Metrics, cluster: str, reports: Sequence[RunReport], ledger_id: str = "", *, is_reply: bool
) -> list[tuple[int, str]]:
    tally = runs.Tally() if metrics.enabled else None
    strays = await ledger.write(runs.apply_reports, cluster, reports, ledger_id, tally=tally, is_reply=is_reply)
    for (pool, reason), count in (tally or {}).items():
        metrics.count(ENDED, (pool, reason.name.lower()), count)
    return strays
