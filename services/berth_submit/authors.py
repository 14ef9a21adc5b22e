"""The caller as the audit trail names them, and the entries that have no transaction of an act to go in."""

import contextlib
import time
from collections.abc import AsyncIterator, Callable

from berth_core.errors import InputError, RefusedError
from berth_ledger import audit
from berth_ledger.audit import Author, Values
from berth_ledger.db.database import Ledger
from berth_runtime.errors import CallError
from berth_runtime.rpc.identity import caller, require_admin
from berth_submit.views import plain_text

MAX_REASON_LENGTH = 1000
_REPEAT_SECONDS = 3600


def author(reason: str = "") -> Author:
    who = caller.get()
    real = who.administrator or who
    reason = plain_text(reason or who.reason, "the reason", MAX_REASON_LENGTH).strip()
    return Author(real.user, real.person, real.token, who.user if who.administrator else "", reason)


def administrator(doing: str, reason: str) -> Author:
    """Refuse the call unless it is an administrator's."""
    require_admin(doing)
    return author(reason)


async def note_acting(ledger: Ledger, action: str, job_id: int | None = None) -> None:
    """Before a call that is made for another user and is often repeated. Its kind costs one write an hour."""
    if not caller.get().administrator:
        return
    by = author()
    target = by.acting_for if job_id is None else f"{by.acting_for}/{job_id}"
    once = repr((tuple(by), target, time.time() // _REPEAT_SECONDS))
    if not await ledger.read_briefly(audit.has, action, once):
        await ledger.write(audit.note, by, action, target, once=once)


@contextlib.asynccontextmanager
async def at_agent(
    ledger: Ledger,
    by: Author,
    action: str,
    target: str,
    before: Values,
    after: Values,
    is_refusal: Callable[[Exception], bool] = lambda _: True,
) -> AsyncIterator[None]:
    """An agent shares no transaction with the ledger. So the entry comes first, and a refusal adds another."""
    if before == after:
        yield
        return
    await ledger.write(audit.note, by, action, target, before, after)
    try:
        yield
    except (CallError, InputError, RefusedError) as error:
        if is_refusal(error):  # Its words may quote a command, so its code is better.
            await note_refusal(ledger, by, action, target, getattr(error, "reason", "") or str(error)[:500])
        raise


async def note_refusal(ledger: Ledger, by: Author, action: str, target: str, error: str) -> None:
    await ledger.write(audit.note, by, f"{action}.failed", target, None, {"error": error})
