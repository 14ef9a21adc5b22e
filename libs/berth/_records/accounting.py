"""Turns the client's arguments about accounting into a message, and the answers into a report."""

from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime, timedelta

from berth._messages import as_list, build, refusal, wrong_type
from berth._types import AccountingReport, AccountingRow
from berth_api.v1 import accounting_pb2 as pb


def get_accounting(
    since: date | timedelta, until: date | timedelta | None, by: str | Iterable[str], user: str, pool: str
) -> pb.GetAccountingRequest:
    # A period that ends at midnight has nothing of the day that begins then.
    days = {"first_day": _day(since, "since"), "last_day": "" if until is None else _day(until, "until", less=1)}
    return build(pb.GetAccountingRequest, **days, by=as_list(by, "by"), user=user, pool=pool)


def _day(day: date | timedelta, place: str, less: int = 0) -> str:
    if not isinstance(day, date | timedelta):
        raise wrong_type(place, "a date, a datetime, or a timedelta for an age", day)
    try:
        if isinstance(day, timedelta):
            day = datetime.now(UTC) - day
        if isinstance(day, datetime):
            day = (day.astimezone(UTC) - timedelta(microseconds=less)).date()
    except (OverflowError, ValueError):
        raise refusal(place, "it lies outside the calendar; give a nearer time") from None
    return day.isoformat()


def accounting_report(first_day: str, pages: Sequence[pb.GetAccountingResponse]) -> AccountingReport:
    return AccountingReport(
        first_day=date.fromisoformat(first_day),
        last_day=date.fromisoformat(pages[-1].last_day),
        rows=tuple(_accounting_row(row) for page in pages for row in page.rows),
        total=_accounting_row(pages[0].total),
    )


def _accounting_row(row: pb.AccountingRow) -> AccountingRow:
    has_cpu, has_memory = row.HasField("measured_cpu_hours"), row.HasField("measured_memory_gib_hours")
    return AccountingRow(
        day=date.fromisoformat(row.day) if row.day else None,
        user=row.user or None,
        person=row.person or None,
        pool=row.pool or None,
        cluster=row.cluster or None,
        label=row.label or None,
        cpu_hours=row.cpu_hours,
        gpu_hours=row.gpu_hours,
        memory_gib_hours=row.memory_gib_hours,
        measured_cpu_hours=row.measured_cpu_hours if has_cpu else None,
        measured_cpu_request_hours=row.measured_cpu_request_hours if has_cpu else None,
        measured_memory_gib_hours=row.measured_memory_gib_hours if has_memory else None,
        measured_memory_request_gib_hours=row.measured_memory_request_gib_hours if has_memory else None,
    )
