"""The Audit service's call."""

from berth_api.v1 import audit_pb2 as pb
from berth_core.errors import InputError
from berth_ledger import audit
from berth_ledger.db.database import Ledger, Transaction
from berth_runtime.rpc.identity import require_admin
from berth_runtime.server.interceptor import Context
from berth_runtime.turns import paced
from berth_submit.reply_size import fitting
from berth_submit.views import page_size, plain_text, read_page_token, write_time


class AuditServicer:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    async def ListAuditEntries(
        self, request: pb.ListAuditEntriesRequest, context: Context
    ) -> pb.ListAuditEntriesResponse:
        require_admin("read the audit trail")
        since, until = (each.seconds + each.nanos / 1e9 for each in (request.since, request.until))
        if request.HasField("until") and until <= since:
            raise InputError('the period is empty. Give an "until" that is later than "since".')
        texts = {key: plain_text(getattr(request, key), f"the {key}", 1000) for key in ("user", "action", "target")}
        end = until if request.HasField("until") else None
        wanted = audit.Wanted(since, end, newest_first=request.newest_first, **texts)
        after, size = read_page_token(request.page_token), page_size(request.page_size)

        def respond(transaction: Transaction) -> pb.ListAuditEntriesResponse:
            found = audit.page(transaction, wanted, after, size + 1)
            entries = fitting(map(_write, paced(found[:size])))
            following = entries[-1].id if len(entries) < len(found) else ""
            return pb.ListAuditEntriesResponse(entries=entries, next_page_token=following)

        return await self._ledger.read(respond)


def _write(entry: audit.Entry) -> pb.AuditEntry:
    return pb.AuditEntry(
        id=str(entry.id),
        time=write_time(entry.time),
        action=entry.action,
        target=entry.target,
        before=entry.before,
        after=entry.after,
        **entry.author._asdict(),
    )
