"""Decides which running jobs a waiting one may evict. The agents then say which of those it would take."""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from berth_core.queue.fair_share import Policy
from berth_core.queue.limits import RANKED_RESOURCES, WHOLE_POOL, dominant_share, exceeded


class JobUnit(NamedTuple):
    """A job, or a whole gang, that has room or seeks it. A user's units sort in ranking order."""

    sort_key: Any
    since: float
    id: int
    user: str
    amounts: Mapping[str, int]
    evictable: bool = True


class Victim(NamedTuple):
    dru: float
    unit: JobUnit
    cumulative: Mapping[str, int]  # For its exact DRU.


class Round:
    """One pass over the head of the queue. Show it each waiting job in rank order."""

    def __init__(self, policy: Policy, threshold: float, difference: float, units: Iterable[JobUnit]) -> None:
        self._policy = policy
        self._threshold, self._difference = Fraction(str(threshold)), Fraction(str(difference))
        self._units: defaultdict[str, list[JobUnit]] = defaultdict(list)
        # What runs, and what waits ahead of the job in hand, by user or WHOLE_POOL.
        self._charged: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for unit in sorted(units):
            self._units[unit.user].append(unit)
            self._charge(unit, 1)
        self._ranked: dict[str, list[Victim]] = {}

    def victims_for(self, job: JobUnit, spared: Collection[int] = ()) -> list[Victim]:
        """Return what this job may evict, from the highest DRU down."""
        ahead = [each for each in self._rank(job.user) if each.unit.sort_key <= job.sort_key]
        dru = self._exact(job.user, job.amounts) + (self._exact(job.user, ahead[-1].cumulative) if ahead else 0)

        def qualifies(victim: Victim) -> bool:
            exact = self._exact(victim.unit.user, victim.cumulative)
            return exact >= self._threshold and exact - dru > self._difference

        found: list[Victim] = []
        for user in [job.user] if self._breaks(job.user, job, ()) else list(self._units):
            ranked = self._rank(user)
            found += ranked[bisect_left(ranked, True, key=qualifies) :]
        found.sort(key=lambda each: (each.dru, each.unit.since, each.unit.id), reverse=True)
        return [each for each in found if each.unit.evictable and each.unit.id not in spared]

    def within_quotas(self, job: JobUnit, chosen: Sequence[Victim], others: Iterable[Victim]) -> list[Victim] | None:
        """Add to the victims until the job also fits its quotas. Return None if that cannot be done."""
        victims, ids, spare = list(chosen), {each.unit.id for each in chosen}, list(others)
        for owner in (job.user, WHOLE_POOL):
            while resource := self._breaks(owner, job, victims):
                helpful = (
                    each
                    for each in spare
                    if each.unit.id not in ids
                    and owner in (each.unit.user, WHOLE_POOL)
                    and each.unit.amounts.get(resource)
                )
                if (victim := next(helpful, None)) is None:
                    return None
                victims.append(victim)
                ids.add(victim.unit.id)
        return victims

    def admit(self, job: JobUnit, victims: Iterable[Victim]) -> None:
        for _, unit, _ in victims:
            self._units[unit.user].remove(unit)
            self._ranked.pop(unit.user, None)
            self._charge(unit, -1)
        insort(self._units[job.user], job._replace(evictable=False))
        self._ranked.pop(job.user, None)
        self._charge(job, 1)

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

    def _charge(self, unit: JobUnit, sign: int) -> None:
        for owner in (unit.user, WHOLE_POOL):
            for name, amount in unit.amounts.items():
                self._charged[owner][name] += sign * amount

    def _exact(self, user: str, amounts: Mapping[str, int]) -> Fraction:
        return dominant_share(amounts, self._policy.shares.of(user), self._policy.dru_mode)

    def _rank(self, user: str) -> list[Victim]:
        if (ranked := self._ranked.get(user)) is None:
            share = self._policy.shares.of(user)
            total = {name: 0 for name in RANKED_RESOURCES[self._policy.dru_mode] if name in share}
            ranked = self._ranked[user] = []
            for unit in self._units[user]:
                total = {name: amount + unit.amounts.get(name, 0) for name, amount in total.items()}
                ranked.append(Victim(max((total[name] / share[name] for name in total), default=0.0), unit, total))
        return ranked
