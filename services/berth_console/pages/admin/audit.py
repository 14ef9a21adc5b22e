"""The audit trail, from its newest entry."""

from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from typing import Any

from berth_api.v1 import audit_pb2 as pb
from berth_console.api import RefusalError
from berth_console.pages.admin.forms import query_of
from berth_console.routing import page
from berth_console.visit import Visit

_PAGE_SIZE = 50


@page("/admin/audit", "admin/audit.html")
async def audit(visit: Visit) -> Mapping[str, Any]:
    query = query_of(visit)
    request = pb.ListAuditEntriesRequest(
        user=query["user"],
        action=query["action"],
        target=query["target"],
        page_size=_PAGE_SIZE,
        page_token=query["page"],
        newest_first=True,
    )
    found, error, faulty = pb.ListAuditEntriesResponse(), "", ""
    try:
        for name, days_later in (("since", 0), ("until", 1)):  # The last day counts whole.
            if query[name]:
                day = date.fromisoformat(query[name]) + timedelta(days_later)
                getattr(request, name).FromDatetime(datetime.combine(day, time()))
        if query["since"] and query["until"] and request.until.seconds <= request.since.seconds:
            error, faulty = "the last day is before the first", "until"
        else:
            found = await visit.api.call(request)
    except (ValueError, OverflowError):
        error, faulty = "that is not a date; write a form such as 2026-03-01", name
    except RefusalError as refusal:
        if refusal.status != 400:
            raise
        error = str(refusal)
    entries = [(entry, _changes(entry)) for entry in found.entries]
    return {"entries": entries, "following": found.next_page_token, "query": query, "error": error, "faulty": faulty}


def _changes(entry: pb.AuditEntry) -> list[tuple[str, str, str]]:
    values = (
        (key, entry.before.get(key, ""), entry.after.get(key, "")) for key in sorted({*entry.before, *entry.after})
    )
    return [(key, old, new) for key, old, new in values if old != new]
