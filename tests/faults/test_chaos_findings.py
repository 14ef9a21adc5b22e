"""Bugs that chaos runs have found."""

import asyncio
import threading

from berth_core.errors import UnavailableError
from berth_ledger import clusters, leases
from berth_ledger.db.sqlite import SqliteLedger


def test_a_write_under_a_lost_lease_does_not_fail_the_writes_that_share_its_flush(tmp_path):
    entered, gate = threading.Event(), threading.Event()

    def keep_the_writer_busy(_):
        entered.set()
        gate.wait(30)

    async def write_together():
        ledger = SqliteLedger(tmp_path / "ledger.db")
        busy = asyncio.create_task(ledger.write(keep_the_writer_busy))
        await asyncio.to_thread(entered.wait, 30)
        stale = ledger.write(clusters.accept_agent, "east", 7, 10, "store", [])
        renewal = ledger.write(leases.acquire, ["cluster/west"], "seat", "holder")
        both = asyncio.gather(stale, renewal, return_exceptions=True)
        await asyncio.sleep(0)  # Both join the queue.
        gate.set()
        results, _ = await asyncio.gather(both, busy)
        await ledger.close()
        return results

    stale, renewal = asyncio.run(write_together())
    assert isinstance(stale, UnavailableError)
    assert renewal == {"cluster/west": 1}
