"""Decides which running jobs a waiting one may evict. The agents then say which of those it would take.

Jobs of one user with the same priority and size are of one *kind*. Evicting any of them leaves the user with the same,
so they are equally fair victims, and the work that each would lose decides.
"""

import itertools
import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from berth_core.model import GPU, GPU_SHARE
from berth_core.queue.fair_share import Policy
from berth_core.queue.limits import RANKED_RESOURCES, WHOLE_POOL, amount_of, dominant_share, exceeded
from berth_core.running_sums import sums_within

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
    node: str = ""  # Of a gang, one of its nodes.
    began: float = math.inf  # When its work did.
    checkpoints: bool = False


class Victim(NamedTuple):
    dru: float  # Of the place that it takes among its kind, where the least work comes first.
    unit: JobUnit
    number: int  # Names it for the whole round.
    work: float  # The seconds that it has run, times its dominant part of all that runs.


class Loss(NamedTuple):
    """The work that evictions cut short. Any amount that a checkpoint saves is less than any that none does."""

    unsaved: float
    saved: float

    @staticmethod
    def of(victims: Sequence[Victim]) -> "Loss":
        return Loss(*(math.fsum(v.work for v in victims if v.unit.checkpoints == saved) for saved in (False, True)))


@dataclass(frozen=True, slots=True)
class VictimOrder:
    """What one job may evict, from the highest DRU down. It is kept as columns, since few victims are ever read."""

    numbers: Ints
    _drus: Floats
    _units: Sequence[JobUnit]  # By number.
    _work: Floats  # Likewise.
    _clusters: Mapping[str, NDArray[np.bool_]]  # Likewise.

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> Victim:
        number = self.numbers.item(index)
        return Victim(self._drus.item(index), self._units[number], number, self._work.item(number))

    def __iter__(self) -> Iterator[Victim]:
        return map(self.__getitem__, range(len(self)))

    def first(self, count: int, cluster: str) -> "VictimOrder":
        """Return those of the first so many that run in one cluster."""
        here = np.flatnonzero(self._clusters[cluster][self.numbers[:count]] if cluster in self._clusters else [])
        return self.at(here)

    def at(self, indexes: NDArray[np.intp]) -> "VictimOrder":
        return VictimOrder(self.numbers[indexes], self._drus[indexes], self._units, self._work, self._clusters)


class Round:
    """One pass over the head of the queue. Show it each waiting job in rank order.

    Only making it takes a step for each running job. After that, a choice updates the columns of the users concerned.
    """

    def __init__(
        self,
        policy: Policy,
        threshold: float,
        difference: float,
        units: Iterable[JobUnit],
        now: float = 0.0,
        least_run: float = 0.0,
    ) -> None:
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
        self._ran = np.maximum(now - np.array([unit.began for unit in self.units], dtype=float), 0)
        self._evictable = np.array([unit.evictable for unit in self.units], dtype=bool) & (self._ran >= least_run)
        names, self._cluster_codes = _coded([unit.cluster for unit in self.units])
        self._clusters = {name: self._cluster_codes == code for code, name in enumerate(names)}
        self._node_codes = _coded([unit.node for unit in self.units])[1] * len(names) + self._cluster_codes
        self._amounts = self._columns(self.units)
        self._sums = np.zeros_like(self._amounts)  # Of each unit and those of its user before it.
        self._drus = np.zeros(len(self.units))
        capped = {name for quota in policy.quotas.records.values() for name in quota}
        if GPU in capped:
            capped.add(GPU_SHARE)
        for user, numbers in by_user.items():
            self._ranked[user] = np.array(sorted(numbers, key=self._sort_key), dtype=np.int64)
            self._add_up(user)
            self._charge(user, {name: sum(self.units[n].amounts.get(name, 0) for n in numbers) for name in capped}, 1)
        held = self._amounts / np.maximum(self._amounts.sum(axis=1, keepdims=True), 1)
        self._work = np.ceil(self._ran) * held.max(axis=0)  # A part of a second says nothing of progress.
        self._saved = np.array([unit.checkpoints for unit in self.units], dtype=bool)
        self._kinds = self._find_kinds()
        latest_first = np.arange(len(self.units))[::-1]
        self._by_loss = np.lexsort((latest_first, self._work, ~self._saved))
        self._kinds_by_loss = self._by_loss[np.argsort(self._kinds[self._by_loss], kind="stable")]
        self._kinds_by_dru = np.lexsort((latest_first, self._kinds))

    def victims_for(self, job: JobUnit, spared: Collection[int] = ()) -> VictimOrder:
        """Each qualifies by its own DRU. Then those of a kind trade places, so that the least loss has the highest."""
        allowed, drus = np.zeros(len(self.units), dtype=bool), np.zeros(len(self.units))
        allowed[self._qualified(job, spared)] = True
        by_loss, by_dru, numbers = (o[allowed[o]] for o in (self._kinds_by_loss, self._kinds_by_dru, self._by_loss))
        drus[by_loss] = self._drus[by_dru]
        numbers = numbers[np.argsort(-drus[numbers], kind="stable")]
        return VictimOrder(numbers, drus[numbers], self.units, self._work, self._clusters)

    def rivals(self, chosen: Sequence[Victim], allowed: VictimOrder, *, one_node: bool) -> VictimOrder:
        """Return those that might replace the chosen ones, as fairly and with less loss, on one node or cluster.

        They are in order of what their place would have lost once they had gone. So the fewest from the front that make
        room are those of the place that loses least.
        """
        numbers = [each.number for each in chosen]
        wanted = np.bincount(self._kinds[numbers], minlength=int(self._kinds.max()) + 1)
        codes, kinds = self._node_codes if one_node else self._cluster_codes, self._kinds[allowed.numbers]
        # Of each kind, a place gives no more than were chosen.
        indexes = np.flatnonzero(wanted[kinds])
        groups = codes[allowed.numbers[indexes]] * len(wanted) + kinds[indexes]
        order = np.argsort(groups, kind="stable")
        indexes = indexes[order]
        indexes = indexes[sums_within(groups[order], np.ones(len(order))) <= wanted[kinds[indexes]]]
        found = allowed.numbers[indexes]
        order = np.lexsort((indexes, self._work[found], ~self._saved[found], codes[found]))
        indexes, found = indexes[order], found[order]
        places, work, is_saved, limit = codes[found], self._work[found], self._saved[found], Loss.of(chosen)
        unsaved, saved = sums_within(places, work * ~is_saved), sums_within(places, work * is_saved)
        less = unsaved < limit.unsaved * (1 - _ROUNDING)
        less |= (unsaved <= limit.unsaved * (1 + _ROUNDING)) & (saved < limit.saved * (1 - _ROUNDING))
        if one_node:  # Those up to the last chosen one are known to make room nowhere else.
            last = np.flatnonzero(np.isin(allowed.numbers, numbers)).max()
            less &= np.isin(places, places[less & (indexes > last)])
        return allowed.at(indexes[less][np.lexsort((saved[less], unsaved[less]))])

    def is_as_fair(self, victims: Sequence[Victim], others: Sequence[Victim]) -> bool:
        """Say whether the victims hold no more of any kind than the others do."""
        own, theirs = (Counter(self._kinds.item(each.number) for each in some) for some in (victims, others))
        return own <= theirs

    def longest_running_first(self, victims: VictimOrder) -> VictimOrder:
        return victims.at(np.argsort(-self._ran[victims.numbers], kind="stable"))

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
                    and amount_of(each.unit.amounts, resource)
                )
                if (victim := next(helpful, None)) is None:
                    return None
                victims.append(victim)
                ids.add(victim.unit.id)
        return victims

    def admit(self, job: JobUnit, victims: Sequence[Victim]) -> None:
        for _, unit, number, _ in victims:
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

    def _find_kinds(self) -> Ints:
        kinds, fresh = [0] * len(self.units), itertools.count()
        for numbers in self._ranked.values():
            for _, equals in itertools.groupby(numbers.tolist(), self._sort_key):
                by_size: defaultdict[frozenset[tuple[str, int]], int] = defaultdict(fresh.__next__)
                for number in equals:
                    kinds[number] = by_size[frozenset(self.units[number].amounts.items())]
        return np.array(kinds, dtype=np.int64)

    def _qualified(self, job: JobUnit, spared: Collection[int]) -> NDArray[np.intp]:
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
        drus = self._drus[numbers]
        # Equal quotients are one fraction, so each value near the bound is judged once.
        close = np.flatnonzero(drus <= bound * (1 + _ROUNDING))
        near = close[np.unique(drus[close], return_index=True)[1]]
        exact = [self._exact_dru(number) for number in numbers[near].tolist()]
        short = [each < self._threshold or each - dru <= self._difference for each in exact]
        return numbers[drus > drus[near[short]].max()] if any(short) else numbers

    def _breaks(self, owner: str, job: JobUnit, victims: Iterable[Victim]) -> str | None:
        used = self._charged[owner].copy()
        for _, unit, *_ in victims:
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
        return np.array([[amount_of(unit.amounts, name) for unit in units] for name in self._resources], dtype=float)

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
                np.maximum(drus, totals / amount_of(share, name), out=drus)
        self._drus[numbers] = drus

    def _exact(self, user: str, amounts: Mapping[str, int]) -> Fraction:
        return dominant_share(amounts, self._policy.shares.of(user), self._policy.dru_mode)

    def _exact_dru(self, number: int) -> Fraction:
        sums = zip(self._resources, self._sums[:, number].tolist(), strict=True)
        amounts = {GPU_SHARE if name == GPU else name: int(total) for name, total in sums}  # The sums are thousandths.
        return self._exact(self.units[number].user, amounts)


def _coded(values: Sequence[str]) -> tuple[list[str], Ints]:
    codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
    return list(codes), np.array([codes[value] for value in values], dtype=np.int64)
