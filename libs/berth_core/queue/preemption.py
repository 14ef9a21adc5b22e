"""Decides which running jobs a waiting one may evict. The agents then say which of those it would take."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from berth_core.queue.fair_share import Policy
from berth_core.queue.limits import RANKED_RESOURCES, WHOLE_POOL, dominant_share, exceeded

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

_ROUNDING = 1e-9  # A DRU that is relatively this close to a bound is compared as a fraction.


class JobUnit(NamedTuple):
    """A job, or a whole gang, that has room or seeks it. A user's units sort in ranking order."""

    sort_key: Any
    since: float
    id: int
    user: str
    amounts: Mapping[str, int]
    evictable: bool = True
    cluster: str = ""


class Victim(NamedTuple):
    dru: float
    unit: JobUnit
    number: int  # Names it for the whole round.


@dataclass(frozen=True, slots=True)
class VictimOrder:
    """What one job may evict, from the highest DRU down. It is kept as columns, since few victims are ever read."""

    numbers: Ints
    _drus: Floats
    _units: Sequence[JobUnit]  # By number.
    _clusters: Mapping[str, NDArray[np.bool_]]  # Likewise.

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> Victim:
        number = self.numbers.item(index)
        return Victim(self._drus.item(index), self._units[number], number)

    def __iter__(self) -> Iterator[Victim]:
        return map(self.__getitem__, range(len(self)))

    def first(self, count: int, cluster: str) -> "VictimOrder":
        """Return those of the first so many that run in one cluster."""
        here = np.flatnonzero(self._clusters[cluster][self.numbers[:count]] if cluster in self._clusters else [])
        return VictimOrder(self.numbers[here], self._drus[here], self._units, self._clusters)


class Round:
    """One pass over the head of the queue. Show it each waiting job in rank order.

    Only making it takes a step for each running job. After that, a choice updates the columns of the users concerned.
    """

    def __init__(self, policy: Policy, threshold: float, difference: float, units: Iterable[JobUnit]) -> None:
        self._policy = policy
        self._threshold, self._difference = Fraction(str(threshold)), Fraction(str(difference))
        self._resources = RANKED_RESOURCES[policy.dru_mode]
        # Numbered by age, so that of two with equal DRUs the later goes first.
        self.units = sorted(units, key=lambda unit: (unit.since, unit.id))
        by_user: defaultdict[str, list[int]] = defaultdict(list)
        for number, unit in enumerate(self.units):
            by_user[unit.user].append(number)
        # Each user's units in ranking order.
        self._ranked: defaultdict[str, Ints] = defaultdict(lambda: np.zeros(0, dtype=np.int64))
        # What runs, and what waits ahead of the job in hand, by user or WHOLE_POOL.
        self._charged: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._ids = np.array([unit.id for unit in self.units], dtype=np.int64)
        self._evictable = np.array([unit.evictable for unit in self.units], dtype=bool)
        clusters = [unit.cluster for unit in self.units]
        codes = {name: code for code, name in enumerate(set(clusters))}
        coded = np.array([codes[name] for name in clusters], dtype=np.int64)
        self._clusters = {name: coded == code for name, code in codes.items()}
        self._amounts = self._columns(self.units)
        self._sums = np.zeros_like(self._amounts)  # Of each unit and those of its user before it.
        self._drus = np.zeros(len(self.units))
        capped = {name for quota in policy.quotas.records.values() for name in quota}
        for user, numbers in by_user.items():
            self._ranked[user] = np.array(sorted(numbers, key=self._sort_key), dtype=np.int64)
            self._add_up(user)
            self._charge(user, {name: sum(self.units[n].amounts.get(name, 0) for n in numbers) for name in capped}, 1)

    def victims_for(self, job: JobUnit, spared: Collection[int] = ()) -> VictimOrder:
        own, ahead = self._ranked[job.user], self._count_ahead(job)
        dru = self._exact(job.user, job.amounts) + (self._exact_dru(own.item(ahead - 1)) if ahead else 0)
        allowed = self._evictable.copy()
        if spared:
            allowed &= ~np.isin(self._ids, list(spared))
        numbers = np.flatnonzero(allowed)
        if self._breaks(job.user, job, ()):
            numbers = numbers[np.isin(numbers, own)]
        bound = float(max(self._threshold, dru + self._difference))
        numbers = numbers[self._drus[numbers] >= bound * (1 - _ROUNDING)]
        numbers = numbers[np.argsort(self._drus[numbers], kind="stable")]
        drus = self._drus[numbers]
        # Equal quotients are one fraction, so each value near the bound is judged once.
        _, near = np.unique(drus[drus <= bound * (1 + _ROUNDING)], return_index=True)
        exact = [self._exact_dru(number) for number in numbers[near].tolist()]
        short = [each < self._threshold or each - dru <= self._difference for each in exact]
        start = int(np.searchsorted(drus, drus[near[short]].max(), side="right")) if any(short) else 0
        return VictimOrder(numbers[start:][::-1], drus[start:][::-1], self.units, self._clusters)

    def within_quotas(self, job: JobUnit, chosen: Sequence[Victim], others: VictimOrder) -> list[Victim] | None:
        """Add to the victims until the job also fits its quotas. Return None if that cannot be done."""
        victims, ids = list(chosen), {each.unit.id for each in chosen}
        for owner in (job.user, WHOLE_POOL):
            while resource := self._breaks(owner, job, victims):
                helpful = (
                    each
                    for each in others
                    if each.unit.id not in ids
                    and owner in (each.unit.user, WHOLE_POOL)
                    and each.unit.amounts.get(resource)
                )
                if (victim := next(helpful, None)) is None:
                    return None
                victims.append(victim)
                ids.add(victim.unit.id)
        return victims

    def admit(self, job: JobUnit, victims: Sequence[Victim]) -> None:
        for _, unit, number in victims:
            self._ranked[unit.user] = self._ranked[unit.user][self._ranked[unit.user] != number]
            self._evictable[number] = False
            self._charge(unit.user, unit.amounts, -1)
        self._ranked[job.user] = np.insert(self._ranked[job.user], self._count_ahead(job), len(self.units))
        self.units.append(job)
        column = self._columns([job])
        self._amounts, self._sums = np.hstack([self._amounts, column]), np.hstack([self._sums, column])
        self._ids, self._drus = np.append(self._ids, job.id), np.append(self._drus, 0.0)
        self._evictable = np.append(self._evictable, False)
        self._charge(job.user, job.amounts, 1)
        for user in {job.user, *(victim.unit.user for victim in victims)}:
            self._add_up(user)

    def pass_over(self, job: JobUnit) -> None:
        if not self._breaks(job.user, job, ()):
            self._charged[WHOLE_POOL].update(job.amounts)
        self._charged[job.user].update(job.amounts)

    def _breaks(self, owner: str, job: JobUnit, victims: Iterable[Victim]) -> str | None:
        used = self._charged[owner].copy()
        for _, unit, _ in victims:
            if owner in (unit.user, WHOLE_POOL):
                used.subtract(unit.amounts)
        quotas = self._policy.quotas
        return exceeded(quotas.of_pool if owner == WHOLE_POOL else quotas.of(owner), used, job.amounts)

    def _charge(self, user: str, amounts: Mapping[str, int], sign: int) -> None:
        for owner in (user, WHOLE_POOL):
            for name, amount in amounts.items():
                self._charged[owner][name] += sign * amount

    def _columns(self, units: Sequence[JobUnit]) -> Floats:
        """Floats cannot overflow, and their sums are exact up to 8 PiB of memory."""
        return np.array([[unit.amounts.get(name, 0) for unit in units] for name in self._resources], dtype=float)

    def _sort_key(self, number: int) -> Any:
        return self.units[number].sort_key

    def _count_ahead(self, job: JobUnit) -> int:
        return bisect_right(self._ranked[job.user], job.sort_key, key=self._sort_key)

    def _add_up(self, user: str) -> None:
        numbers, share = self._ranked[user], self._policy.shares.of(user)
        drus = np.zeros(len(numbers))
        for name, amounts, sums in zip(self._resources, self._amounts, self._sums, strict=True):
            if name in share:
                sums[numbers] = totals = amounts[numbers].cumsum()
                np.maximum(drus, totals / share[name], out=drus)
        self._drus[numbers] = drus

    def _exact(self, user: str, amounts: Mapping[str, int]) -> Fraction:
        return dominant_share(amounts, self._policy.shares.of(user), self._policy.dru_mode)

    def _exact_dru(self, number: int) -> Fraction:
        sums = zip(self._resources, self._sums[:, number].tolist(), strict=True)
        return self._exact(self.units[number].user, {name: int(total) for name, total in sums})
