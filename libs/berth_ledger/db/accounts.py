"""Adds ended runs to the table `accounts`, which outlasts them. The migration that fills it needs this too.

Each run is in one row without a label, and in one more for each of its labels, at each grain.
"""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import msgspec

from berth_core.model import CPU, GPU_SHARE, MEMORY, WHOLE_GPU, Labels, decode_shape
from berth_ledger.db.database import Row, Transaction

DAY = 86_400
BLOCK_DAYS = 16  # Part of the ledger's format.
MOST_KEYS, MOST_VALUES = 32, 100  # Of labels, for each user and day.
OTHER_VALUES = "(other)"  # No label can have this value.
DAYS_AT_ONCE = 1000  # Of runs, between two statements. PostgreSQL ends a transaction that is silent for seconds.
# In hours. After the requests come what was measured, and what the measured runs requested.
AMOUNTS = ("cpu", "gpu", "memory", "used_cpu", "used_cpu_of", "peak_memory", "peak_memory_of")
_KEY = ("label", "grain", "day", "owner", "person", "pool", "cluster", "value")
_OR_ADD = f"ON CONFLICT ({', '.join(_KEY)}) DO UPDATE SET " + ", ".join(
    f"{name} = accounts.{name} + excluded.{name}" for name in AMOUNTS
)
_DEVICE = re.compile(r".+/gpu|nvidia\.com/mig-.+")

Amounts = list[float]


class Grain(IntEnum):
    """The coarser ones repeat the first, so that a long report reads few rows."""

    DAY = 0
    BLOCK = 1  # BLOCK_DAYS days, under the first of them.
    ALL_USERS = 2  # A day, with no user, person or label.


class Rate(NamedTuple):
    cpus: float
    gpus: float
    gibibytes: float
    labels: Labels


def add(transaction: Transaction, runs: Iterable[Row]) -> None:
    """Call this once for each run that started, as it ends. `_days` names the fields of one."""
    days = _days(runs, transaction.now)
    while piece := list(itertools.islice(days, DAYS_AT_ONCE)):
        times: dict[Row, Amounts] = {}
        for key, amounts in piece:
            add_to(times, key, amounts)
        _add_times(transaction, times)


def _days(runs: Iterable[Row], now: float) -> Iterator[tuple[Row, Sequence[float]]]:
    """Yield each day of each run: its hours, CPU hours used and the hours that they cover, and the same for memory."""
    for owner, person, pool, cluster, template_id, recorded_at, started_at, ended_at, cpu_seconds, peak in runs:
        start, end = on_ledgers_clock(recorded_at, started_at, ended_at, now)
        has_cpu = cpu_seconds is not None and 0 <= cpu_seconds < 2**53  # One NaN would spoil a sum for good.
        for day, hours in by_day(start, end):
            used = (hours * cpu_seconds / max(end - start, 1e-9), hours) if has_cpu else (0.0, 0.0)
            held = (hours * peak / 2**30, hours) if peak is not None and peak >= 0 else (0.0, 0.0)
            yield (day, owner, person or "", pool, cluster, template_id), (hours, *used, *held)


def _add_times(transaction: Transaction, times: Mapping[Row, Amounts]) -> None:
    rate_of = rates(transaction, {key[-1] for key in times})
    kept = _KeptLabels(transaction, {key[:2] for key in times if rate_of[key[-1]].labels})
    daily: dict[Row, Amounts] = {}
    for (day, owner, person, pool, cluster, template_id), (hours, used, used_for, peak, peak_for) in times.items():
        cpus, gpus, gibibytes, labels = rate_of[template_id]
        amounts = [cpus * hours, gpus * hours, gibibytes * hours, used, cpus * used_for, peak, gibibytes * peak_for]
        for label, value in (("", ""), *kept.admit(day, owner, labels)):
            add_to(daily, (label, day, owner, person, pool, cluster, value), amounts)
    kept.store(transaction)
    rows: dict[Row, Amounts] = {}
    for (label, day, owner, person, pool, cluster, value), amounts in daily.items():
        rest = owner, person, pool, cluster, value
        rows[label, Grain.DAY.value, day, *rest] = amounts
        add_to(rows, (label, Grain.BLOCK.value, day - day % BLOCK_DAYS, *rest), amounts)
        if not label:
            add_to(rows, ("", Grain.ALL_USERS.value, day, "", "", pool, cluster, ""), amounts)
    transaction.insert("accounts", (*_KEY, *AMOUNTS), [(*key, *sums) for key, sums in rows.items()], _OR_ADD)


def add_to(sums: dict[Row, Amounts], key: Row, amounts: Sequence[float]) -> None:
    before = sums.get(key)
    sums[key] = [one + other for one, other in zip(before, amounts, strict=True)] if before else list(amounts)


def on_ledgers_clock(recorded_at: float, started_at: float, ended_at: float, now: float) -> tuple[float, float]:
    """A cluster's clock may be off. Keep the run's length, but within the time for which the ledger has known it."""
    seconds = min(ended_at - started_at, now - recorded_at)
    if not seconds > 0:
        return now, now
    start = min(max(started_at, recorded_at), now - seconds)
    return start, start + seconds


def by_day(start: float, end: float) -> Iterator[tuple[int, float]]:
    """Yield each day since 1970, in UTC, with its hours."""
    day = int(start // DAY)
    while start < end:
        midnight = min((day + 1) * DAY, end)
        yield day, (midnight - start) / 3600
        day, start = day + 1, midnight


def rates(transaction: Transaction, template_ids: Collection[int]) -> dict[int, Rate]:
    rows = transaction.query("SELECT id, shape FROM templates WHERE id IN ?", list(template_ids))
    return {template_id: _rate(shape) for template_id, shape in rows}


@functools.lru_cache(maxsize=1024)
def _rate(encoded: bytes) -> Rate:
    shape = decode_shape(encoded)
    requests = dict(shape.requests)
    gpus = requests.get(GPU_SHARE, 0) / WHOLE_GPU + sum(n for name, n in shape.requests if _DEVICE.fullmatch(name))
    labels = tuple(label for label in shape.rules.labels if label[1])[:MOST_KEYS]
    return Rate(requests.get(CPU, 0) / 1000, gpus, requests.get(MEMORY, 0) / 2**30, labels)


class _KeptLabels:
    """The keys and values that have rows of their own, for some days and users."""

    def __init__(self, transaction: Transaction, wanted: Collection[Row]) -> None:
        self._kept: defaultdict[Row, dict[str, set[str]]] = defaultdict(dict)
        self._changed: set[Row] = set()
        if wanted:
            days, owners = (list(set(column)) for column in zip(*wanted, strict=True))
            sql = "SELECT day, owner, labels FROM account_labels WHERE day IN ? AND owner IN ?"
            for day, owner, labels in transaction.query(sql, days, owners):
                self._kept[day, owner] = msgspec.json.decode(labels, type=dict[str, set[str]])

    def admit(self, day: int, owner: str, labels: Labels) -> Iterator[tuple[str, str]]:
        for key, value in labels:
            kept = self._kept[day, owner]
            if key in kept or len(kept) < MOST_KEYS:
                values = kept.setdefault(key, set())
                if value not in values and len(values) < MOST_VALUES:
                    values.add(value)
                    self._changed.add((day, owner))
                yield key, value if value in values else OTHER_VALUES

    def store(self, transaction: Transaction) -> None:
        if rows := [(*key, msgspec.json.encode(self._kept[key]).decode()) for key in self._changed]:
            replace = "ON CONFLICT (day, owner) DO UPDATE SET labels = excluded.labels"
            transaction.insert("account_labels", ("day", "owner", "labels"), rows, replace)
