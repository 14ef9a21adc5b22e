"""Reports who used what: the table `accounts`, and the runs that are still open."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from berth_ledger.db import accounts
from berth_ledger.db.accounts import AMOUNTS, BLOCK_DAYS, DAY, Amounts, Grain, add_to
from berth_ledger.db.database import Row, Transaction
from berth_ledger.db.schema import RUNS_PER_JOB
from berth_runtime.turns import paced

_SUMS = ", ".join(f"sum({name})" for name in AMOUNTS)
_ROUNDING = 1e-11  # A difference that is this small a part of its terms is none.


class Question(NamedTuple):
    days: range  # Since 1970.
    columns: Sequence[str]  # What to group and sort by. "day" can only be the first, and "value" is that of `label`.
    label: str = ""
    owner: str = ""
    pool: str = ""


class Page(NamedTuple):
    rows: list[tuple[Row, Amounts]]
    last: Row | None  # The key after which to go on, if there may be more.
    total: Amounts | None  # Of all pages, on the first.


def report(transaction: Transaction, question: Question, after: Row | None, size: int) -> Page:
    running = _running(transaction, question)
    sql = f"SELECT min(day) FROM accounts WHERE label = '' AND grain = {Grain.ALL_USERS:d}"
    earliest, today = transaction.value(sql), int(transaction.now // DAY)
    days = range(max(question.days.start, today if earliest is None else earliest), min(question.days.stop, today + 1))
    total = None
    if after is None:
        totals: dict[Row, Amounts] = {(): [0.0] * len(AMOUNTS)}
        for _, amounts in (*_sums(transaction, question._replace(columns=()), days, "", None, 1), *running.items()):
            add_to(totals, (), amounts)
        total = totals[()]
    windows = [days]
    if "day" in question.columns:  # So that a page reads only its own days.
        days = range(max(days.start, after[0]), days.stop) if after else days
        windows = [days[at : at + BLOCK_DAYS] for at in range(0, len(days), BLOCK_DAYS)]
    sums: dict[Row, Amounts] = {}
    for window in windows:
        if len(sums) < size:
            sums |= _ended(transaction, question, window, after, size)
    for key, amounts in paced(running.items()):
        if after is None or key > after:
            add_to(sums, key, amounts)
    # Each source gave its first keys, so the first of them all have their whole sums.
    keys = sorted(sums)[:size]
    return Page([(key, sums[key]) for key in keys if any(sums[key])], keys[-1] if len(keys) == size else None, total)


def _ended(transaction: Transaction, asked: Question, days: range, after: Row | None, size: int) -> dict[Row, Amounts]:
    sums = dict(_sums(transaction, asked, days, "", after, size))
    if asked.label:  # What lacks the label is the rest.
        for key, labelled in _sums(transaction, asked, days, asked.label, after, size):
            if key in sums:
                pairs = zip(sums[key], labelled, strict=True)
                sums[key] = [whole - part if whole - part > whole * _ROUNDING else 0.0 for whole, part in pairs]
        sums.update(_sums(transaction, asked, days, asked.label, after, size, by_value=True))
    return sums


def _sums(
    transaction: Transaction,
    question: Question,
    days: range,
    label: str,
    after: Row | None,
    size: int,
    *,
    by_value: bool = False,
) -> Iterator[tuple[Row, Amounts]]:
    keys = [column if column != "value" or by_value else "''" for column in question.columns]
    grouped = ", ".join(key for key in keys if key != "''")
    conditions, values = "", list[object]()
    for column, value in (("owner", question.owner), ("pool", question.pool)):
        if value:
            conditions += f" AND {column} = ?"
            values.append(value)
    if after is not None:
        conditions += f" AND ({', '.join(keys)}) > ({', '.join('?' * len(keys))})"
        values += after
    pieces = _pieces(question, days, label)
    source = " UNION ALL ".join(
        f"SELECT * FROM accounts WHERE label = ? AND grain = {grain:d} AND day IN ?{conditions}" for grain, _ in pieces
    )
    rows = transaction.query(
        f"SELECT {', '.join([*keys, _SUMS])} FROM ({source}) a "
        + (f"GROUP BY {grouped} ORDER BY {grouped} LIMIT {size:d}" if grouped else ""),
        *(each for _, some in pieces for each in (label, some, *values)),
    )
    return ((row[: len(keys)], list(row[len(keys) :])) for row in paced(rows) if row[-1] is not None)


def _pieces(question: Question, days: range, label: str) -> list[tuple[Grain, list[int]]]:
    """Cover the days with as few rows as can answer the question."""
    if not (label or question.owner or {"owner", "person"}.intersection(question.columns)):
        return [(Grain.ALL_USERS, list(days))]
    if "day" in question.columns:
        return [(Grain.DAY, list(days))]
    blocks = {day for day in days if day % BLOCK_DAYS == 0 and day + BLOCK_DAYS <= days.stop}
    return [(Grain.BLOCK, sorted(blocks)), (Grain.DAY, [day for day in days if day - day % BLOCK_DAYS not in blocks])]


def _running(transaction: Transaction, question: Question) -> dict[Row, Amounts]:
    filters = {column: value for column, value in (("owner", question.owner), ("pool", question.pool)) if value}
    rows = transaction.query(
        f"""SELECT j.owner, j.submitted_by, j.pool, r.cluster, j.template_id, r.recorded_at, r.started_at
        FROM runs r JOIN jobs j ON j.id = r.id / {RUNS_PER_JOB} WHERE r.ended_at IS NULL AND r.started_at IS NOT NULL
        {"".join(f" AND j.{column} || '' = ?" for column in filters)}""",  # || keeps the plan on the open runs.
        *filters.values(),
    )
    now, daily = transaction.now, "day" in question.columns
    hours: dict[Row, float] = {}
    for *who, recorded_at, started_at in paced(rows):
        start, end = accounts.on_ledgers_clock(recorded_at, started_at, now, now)
        start, end = max(start, question.days.start * DAY), min(end, question.days.stop * DAY)
        if start < end:
            for day, some in accounts.by_day(start, end) if daily else [(0, (end - start) / 3600)]:
                hours[day, *who] = hours.get((day, *who), 0.0) + some
    rate_of = accounts.rates(transaction, {key[-1] for key in hours})
    sums: dict[Row, Amounts] = {}
    for (day, owner, person, pool, cluster, template_id), some in paced(hours.items()):
        cpus, gpus, gibibytes, labels = rate_of[template_id]
        known = {"day": day, "owner": owner, "person": person or "", "pool": pool, "cluster": cluster}
        known["value"] = dict(labels).get(question.label, "")
        amounts = [cpus * some, gpus * some, gibibytes * some, 0.0, 0.0, 0.0, 0.0]
        add_to(sums, tuple(known[column] for column in question.columns), amounts)
    return sums
