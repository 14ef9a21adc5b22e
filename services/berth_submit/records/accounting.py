"""The Accounting service's call."""

import contextlib
from collections.abc import Sequence
from datetime import date, timedelta
from typing import Annotated, Any

import msgspec

from berth_api.v1 import accounting_pb2 as pb
from berth_core.error_text import describe
from berth_core.errors import InputError
from berth_core.syntax.labels import check_label_key
from berth_ledger.db.accounts import DAY, Amounts
from berth_ledger.db.database import Ledger, Row, Transaction
from berth_ledger.sharing import accounting
from berth_ledger.sharing.accounting import Question
from berth_runtime.rpc.identity import caller, require_admin
from berth_runtime.server.interceptor import Context
from berth_runtime.turns import paced
from berth_submit.reply_size import fitting

_PAGE_ROWS = 10_000
_EPOCH = date(1970, 1, 1)
_COLUMNS = {"day": "day", "user": "owner", "person": "person", "pool": "pool", "cluster": "cluster", "label": "value"}
_FIELDS = {column: field for field, column in _COLUMNS.items()}
_KEYS = "day, user, person, pool, cluster or label:KEY"


class AccountingServicer:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    async def GetAccounting(self, request: pb.GetAccountingRequest, context: Context) -> pb.GetAccountingResponse:
        who = caller.get()
        if request.user not in ("", who.user):
            require_admin("see another user's accounting")
        return await self._ledger.read(answer, request, request.user if who.admin else who.user)


def answer(
    transaction: Transaction, request: pb.GetAccountingRequest, owner: str, size: int = _PAGE_ROWS
) -> pb.GetAccountingResponse:
    first = _day(request.first_day)
    last = _day(request.last_day) if request.last_day else int(transaction.now // DAY)
    if request.last_day and last < first:
        raise InputError(f"the period ends on {_date(last)}, before it begins on {_date(first)}; swap the two")
    columns, label = _grouping(request.by)
    question = Question(range(first, last + 1), columns, label, owner, request.pool)
    page = accounting.report(transaction, question, _after(request.page_token, columns), size)
    rows = fitting(_row(columns, key, amounts) for key, amounts in paced(page.rows))
    after = page.last if len(rows) == len(page.rows) else page.rows[len(rows) - 1][0]
    return pb.GetAccountingResponse(
        rows=rows,
        next_page_token=msgspec.json.encode(after).decode() if after else "",
        total=_row((), (), page.total) if page.total else None,
        last_day=_date(last),
    )


def _grouping(by: Sequence[str]) -> tuple[list[str], str]:
    """Return the columns, the day first, and the label's key."""
    if not 0 < len(by) <= len(_COLUMNS):
        raise InputError(f"name 1 to {len(_COLUMNS)} keys to sum by: {_KEYS}")
    columns, label = list[str](), ""
    for key in by:
        name, colon, rest = key.partition(":")
        if name not in _COLUMNS or bool(colon) != (name == "label"):
            raise InputError(f"cannot sum by {describe(key)}; use {_KEYS}")
        if _COLUMNS[name] in columns:
            raise InputError(f"a report takes one {name} as a key, and not two; leave out {describe(key)}")
        columns.append(_COLUMNS[name])
        label = check_label_key(rest) if colon else label
    return sorted(columns, key=lambda column: column != "day"), label


def _day(text: str) -> int:
    with contextlib.suppress(ValueError):
        return (date.fromisoformat(text) - _EPOCH).days
    raise InputError(f"{describe(text)} is not a day; write a form such as 2026-03-01")


def _date(day: int) -> str:
    return (_EPOCH + timedelta(day)).isoformat()


def _after(token: str, columns: Sequence[str]) -> Row | None:
    if not token:
        return None
    day = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
    kind: Any = tuple.__class_getitem__(tuple(day if column == "day" else str for column in columns))
    with contextlib.suppress(msgspec.DecodeError):
        return tuple(msgspec.json.decode(token, type=kind))
    raise InputError("the page token is not from this report; ask for the first page again")


def _row(columns: Sequence[str], key: Row, amounts: Amounts) -> pb.AccountingRow:
    keys: dict[str, Any] = {
        _FIELDS[column]: _date(value) if column == "day" else value for column, value in zip(columns, key, strict=True)
    }
    cpu, gpu, memory, used_cpu, used_cpu_of, peak, peak_of = amounts
    row = pb.AccountingRow(cpu_hours=cpu, gpu_hours=gpu, memory_gib_hours=memory, **keys)
    if used_cpu or used_cpu_of:
        row.measured_cpu_hours, row.measured_cpu_request_hours = used_cpu, used_cpu_of
    if peak or peak_of:
        row.measured_memory_gib_hours, row.measured_memory_request_gib_hours = peak, peak_of
    return row
