"""The caller, as the audit trail names them."""

from berth_ledger.audit import Author
from berth_runtime.rpc.identity import caller, require_admin
from berth_submit.views import plain_text

MAX_REASON_LENGTH = 1000


def author(reason: str = "") -> Author:
    who = caller.get()
    real = who.administrator or who
    reason = plain_text(reason, "the reason", MAX_REASON_LENGTH).strip()
    return Author(real.user, real.person, real.token, who.user if who.administrator else "", reason)


def administrator(doing: str, reason: str) -> Author:
    """Refuse the call unless it is an administrator's."""
    require_admin(doing)
    return author(reason)
