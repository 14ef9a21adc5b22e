"""Fenced leases: one process at a time ranks a pool, and one reads a cluster's reports."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any

from berth_core.errors import UnavailableError
from berth_ledger.db.database import Ledger, Transaction

log = logging.getLogger(__name__)

_LEASE_SECONDS = 5.0
_RENEW_SECONDS = 1.5


def name_of(kind: str, name: str) -> str:
    return f"{kind}/{name}"


def acquire(transaction: Transaction, names: Sequence[str], seat: str, holder: str) -> dict[str, int]:
    """Take or renew those leases that can be had, and return their fencing numbers."""
    rows = transaction.query(
        """INSERT INTO leases (name, seat, holder, fence, expires_at) VALUES {}
        ON CONFLICT (name) DO UPDATE SET
            fence = leases.fence + CASE WHEN leases.holder = excluded.holder THEN 0 ELSE 1 END,
            seat = excluded.seat, holder = excluded.holder, expires_at = excluded.expires_at
        WHERE leases.seat = excluded.seat OR leases.expires_at <= ?
        RETURNING name, fence""".format(", ".join(["(?, ?, ?, 1, ?)"] * len(names))),
        *(value for name in names for value in (name, seat, holder, transaction.now + _LEASE_SECONDS)),
        transaction.now,
    )
    return dict(rows)


def release(transaction: Transaction, holder: str) -> None:
    transaction.execute("UPDATE leases SET expires_at = 0 WHERE holder = ?", holder)


def is_current(transaction: Transaction, kind: str, name: str, fence: int) -> bool:
    return bool(transaction.value("SELECT fence FROM leases WHERE name = ?", name_of(kind, name)) == fence)


def has_lapsed(transaction: Transaction, kind: str, name: str) -> bool:
    return not transaction.value(
        "SELECT 1 FROM leases WHERE name = ? AND expires_at > ?", name_of(kind, name), transaction.now
    )


async def hold(
    ledger: Ledger,
    seat: str,
    kind: str,
    names: Callable[[], Iterable[str]],
    work: Callable[[str, int], Coroutine[Any, Any, None]],
) -> None:
    """Run `work(name, fence)` for each lease, for as long as this process holds it."""
    holder = secrets.token_hex(8)
    working: dict[tuple[str, int], asyncio.Task[None]] = {}
    try:
        while True:
            try:
                leases = [name_of(kind, name) for name in names()]
                held = await ledger.write(acquire, leases, seat, holder) if leases else {}
            except UnavailableError as error:
                # The work goes on: if another takes the lease meanwhile, the fence stops this one's writes.
                log.warning("cannot renew leases: %s", error)
            else:
                wanted = {(lease.partition("/")[2], fence) for lease, fence in held.items()}
                for key in working.keys() - wanted:
                    log.info("lost the lease on %s %s", kind, key[0])
                    working.pop(key).cancel()
                for key in wanted - working.keys():
                    log.info("holds the lease on %s %s", kind, key[0])
                    working[key] = asyncio.create_task(work(*key))
            await asyncio.sleep(_RENEW_SECONDS)
    finally:
        for task in working.values():
            task.cancel()
        await asyncio.gather(*working.values(), return_exceptions=True)
        with contextlib.suppress(UnavailableError, TimeoutError):
            await asyncio.wait_for(ledger.write(release, holder), 2)
