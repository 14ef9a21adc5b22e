"""When the certificates of joined clusters expire."""

from berth_ledger import invitations
from berth_ledger.db.database import Ledger, Transaction
from berth_runtime.rpc.issuing import certificate_of
from berth_runtime.telemetry.metric_names import CERTIFICATE_EXPIRY
from berth_runtime.telemetry.metrics import Reading


async def read_expiries(ledger: Ledger) -> list[Reading]:
    return await ledger.read(_expiries)


def _expiries(transaction: Transaction) -> list[Reading]:
    # Of two, the older is in use until the agent has shown the newer.
    ends = {
        each.cluster: certificate_of(each.certificates[0]).not_valid_after_utc
        for each in invitations.served(transaction)
        if each.certificates
    }
    return [Reading(CERTIFICATE_EXPIRY, ("cluster", name), end.timestamp()) for name, end in ends.items()]
