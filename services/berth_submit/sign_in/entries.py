"""Puts each sign-in in the audit trail. It happens at the provider, and Submit sees only the ID tokens."""

import time

from berth_ledger import audit
from berth_ledger.db.database import Ledger, Transaction
from berth_runtime.rpc.identity import Authenticator, Caller

_ACTION = "sign-in"
_MAX_SEEN = 4096
_REFRESHED_SECONDS = 30 * 86_400  # For so long after a sign-in, a token that names no session passes for its refresh.


def noting_sign_ins(ledger: Ledger, authenticate: Authenticator) -> Authenticator:
    seen: dict[str, None] = {}  # Oldest first.

    async def noting(token: str) -> Caller | None:
        who = await authenticate(token)
        if who and who.sign_in and who.sign_in.token_id not in seen:
            if not await ledger.read_at_once(_is_known, who):
                await ledger.write(note_sign_in, who)
            seen[who.sign_in.token_id] = None
            if len(seen) > _MAX_SEEN:
                del seen[next(iter(seen))]
        return who

    return noting


def note_sign_in(transaction: Transaction, who: Caller) -> None:
    assert who.sign_in
    after = {"role": "admin" if who.admin else "user", "teams": ",".join(who.sign_in.teams)}
    by = audit.Author(who.user, who.person, who.token)
    audit.note(transaction, by, _ACTION, who.person, None, after, once=_once(who))


def _is_known(transaction: Transaction, who: Caller) -> bool:
    if who.sign_in and who.sign_in.session:
        return audit.has(transaction, _ACTION, _once(who))
    wanted = audit.Wanted(time.time() - _REFRESHED_SECONDS, action=_ACTION, target=who.person)
    return bool(audit.page(transaction, wanted, 0, 1))


def _once(who: Caller) -> str:
    assert who.sign_in
    return ascii((who.sign_in.limited_as, who.sign_in.session or who.sign_in.token_id))
