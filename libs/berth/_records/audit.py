"""The messages of the audit trail."""

from datetime import UTC

from berth._listing import Moment, timestamp
from berth._messages import build
from berth._requests import PAGE_SIZE
from berth._types import AuditEntry
from berth_api.v1 import audit_pb2 as pb


def request(since: Moment, until: Moment | None, user: str, action: str, target: str) -> pb.ListAuditEntriesRequest:
    times = {"since": timestamp(since, "since"), "until": timestamp(until, "until")}
    return build(pb.ListAuditEntriesRequest, **times, user=user, action=action, target=target, page_size=PAGE_SIZE)


def entry(message: pb.AuditEntry) -> AuditEntry:
    return AuditEntry(
        id=message.id,
        time=message.time.ToDatetime(UTC),
        user=message.user,
        person=message.person or None,
        token=message.token,
        acting_for=message.acting_for or None,
        action=message.action,
        target=message.target,
        reason=message.reason,
        before=dict(sorted(message.before.items())),
        after=dict(sorted(message.after.items())),
    )
