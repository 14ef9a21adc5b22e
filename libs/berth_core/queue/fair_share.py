"""Orders a pool's waiting jobs by dominant resource usage, and tells which of them fit their quotas.

Amounts of several resources are packed side by side into one integer, a weight, so that one addition sums them all.
"""

import heapq
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from berth_core.queue.limits import COUNT, RANKED_RESOURCES, Excess, Limit, Limits
from berth_core.queue.prefix_sums import PrefixSums

_BITS = 96  # Holds the sum of any number of int64 amounts that a machine could store.
_FIELD = (1 << _BITS) - 1

# DRU, how many of its user's jobs it comes after, and its id. A quotient of integers is correctly rounded, so DRUs
# that are equal as fractions are equal here.
Rank = tuple[float, int, int]
_Bounds = list[tuple[str, int, int]]  # A resource, its field's shift, and its limit.


class Policy(NamedTuple):
    shares: Limits = Limits()
    quotas: Limits = Limits()
    dru_mode: str = "default"


class QueuePosition(NamedTuple):
    """Explained in the protos."""

    place: int
    waiting: int
    dru: float
    excess: Excess | None


class Account:
    """One user's jobs, each list by sort key and then by id."""

    __slots__ = ("quota", "running", "share", "user", "waiting")

    def __init__(self, user: str) -> None:
        self.user = user
        self.waiting: PrefixSums[Any] = PrefixSums()
        self.running: PrefixSums[Any] = PrefixSums()
        self.share: _Bounds = []
        self.quota: _Bounds = []


class Claim:
    """What each of some jobs of one user asks for."""

    __slots__ = ("account", "amounts", "infeasible", "weight")

    def __init__(self, account: Account, amounts: Mapping[str, int], weight: int) -> None:
        self.account = account
        self.amounts = amounts
        self.weight = weight
        self.infeasible = False  # No node could ever hold such a job, so it keeps no other from its quota.

    def __lt__(self, other: object) -> bool:
        return False  # Reached only when a job meets its own dead entry.


C = TypeVar("C", bound=Claim)
Entry = tuple[Any, int, C]  # Sort key, job id, claim.


class Ranking(Generic[C]):
    def __init__(self) -> None:
        self.accounts: dict[str, Account] = {}
        self.waiting: dict[int, Entry[C]] = {}
        self.running: dict[int, Entry[C]] = {}
        self.policy = Policy()
        self.pool_quota: _Bounds = []
        # A weight's lower fields are for ranking. The upper ones are for quotas, and empty while a job is infeasible.
        self._ranked = {COUNT: 0}
        self._capped = {COUNT: _BITS}
        self._ranked_mask = _FIELD

    def set_policy(self, policy: Policy) -> None:
        self.policy = policy
        shared = {name for share in policy.shares.records.values() for name in share}
        ranked = [COUNT, *(name for name in RANKED_RESOURCES[policy.dru_mode] if name in shared)]
        capped = sorted({COUNT, *(name for quota in policy.quotas.records.values() for name in quota)})
        if (ranked, capped) != (list(self._ranked), list(self._capped)):
            self._ranked = {name: index * _BITS for index, name in enumerate(ranked)}
            self._capped = {name: index * _BITS for index, name in enumerate(capped, len(ranked))}
            self._ranked_mask = (1 << len(ranked) * _BITS) - 1
            for claim in {entry[2] for jobs in (self.waiting, self.running) for entry in jobs.values()}:
                claim.weight = self.weigh(claim.amounts)
            self.reweigh(self.accounts.values())
        self.pool_quota = _bounds(policy.quotas.of_pool, self._capped)
        for account in self.accounts.values():
            self._set_limits(account)

    def weigh(self, amounts: Mapping[str, int]) -> int:
        return sum(amounts.get(name, 0) << at for part in (self._ranked, self._capped) for name, at in part.items())

    def reweigh(self, accounts: Iterable[Account]) -> None:
        for account in accounts:
            account.waiting.reweigh(lambda entry: self._waiting_weight(entry[2]))
            account.running.reweigh(lambda entry: entry[2].weight)

    def account(self, user: str) -> Account:
        if (account := self.accounts.get(user)) is None:
            account = self.accounts[user] = Account(user)
            self._set_limits(account)
        return account

    def add(self, entry: Entry[C]) -> None:
        claim = entry[2]
        self.waiting[entry[1]] = entry
        claim.account.waiting.add(entry, claim.weight & self._ranked_mask if claim.infeasible else claim.weight)

    def start(self, job_id: int) -> None:
        entry = self.running[job_id] = self.waiting.pop(job_id)
        account = entry[2].account
        account.waiting.remove(entry)
        account.running.add(entry, entry[2].weight)

    def remove(self, job_id: int) -> Account:
        if (entry := self.waiting.pop(job_id, None)) is not None:
            entry[2].account.waiting.remove(entry)
        else:
            entry = self.running.pop(job_id)
            entry[2].account.running.remove(entry)
        account = entry[2].account
        if not account.waiting.total and not account.running.total:
            del self.accounts[account.user]
        return account

    def rank(self, entry: Entry[C], ahead: int) -> Rank:
        """`ahead` is the weight of its user's waiting jobs before it."""
        key, job_id, claim = entry
        before = claim.account.running.up_to(key) + ahead
        total, dru = before + claim.weight, 0.0
        for _, shift, share in claim.account.share:
            if (part := (total >> shift & _FIELD) / share) > dru:
                dru = part
        return dru, before & _FIELD, job_id

    def excess(self, entry: Entry[C], ahead: int) -> Excess | None:
        """Return what keeps a waiting job from fitting its user's quota."""
        claim = entry[2]
        if claim.infeasible or not claim.account.quota:
            return None
        return _excess(claim.account.quota, claim.weight, claim.account.running.total, ahead, pool_wide=False)

    def in_order(self, *, within_quota: bool) -> Iterator[tuple[Rank, Entry[C]]]:
        """Yield the waiting jobs that are not infeasible. Nothing may change meanwhile."""
        return heapq.merge(*(self._walk(account, within_quota) for account in self.accounts.values()))

    def pool_cutoff(self, jobs: int) -> tuple[Rank | None, bool]:
        """Look at so many jobs for the first that the pool's quota keeps out.

        Return the rank before which all fit (None if every job does), and whether that is the job's.
        """
        total = sum(account.running.total for account in self.accounts.values())
        if not _over(self.pool_quota, sum((account.waiting.total for account in self.accounts.values()), total)):
            return None, True
        for index, (rank, entry) in enumerate(self.in_order(within_quota=True)):
            total += entry[2].weight
            if _over(self.pool_quota, total):
                return rank, True
            if index == jobs:
                return rank, False
        return None, True

    def standing(self, job_id: int) -> QueuePosition | None:
        if (entry := self.waiting.get(job_id)) is None:
            return None
        ahead = entry[2].account.waiting.before(entry)
        rank, excess = self.rank(entry, ahead), self.excess(entry, ahead)
        place, pool_ahead = 1, 0
        for account in self.accounts.values():
            place += self._count_before(account, rank, within_quota=False)
            if self.pool_quota and (count := self._count_before(account, rank, within_quota=True)):
                last = account.waiting[count - 1]
                pool_ahead += account.waiting.before(last) + self._waiting_weight(last[2])
        if excess is None and not entry[2].infeasible:
            used = sum(account.running.total for account in self.accounts.values())
            excess = _excess(self.pool_quota, entry[2].weight, used, pool_ahead, pool_wide=True)
        return QueuePosition(place, len(self.waiting), rank[0], excess)

    def _count_before(self, account: Account, bound: Rank, *, within_quota: bool) -> int:
        def is_past(index: int) -> bool:
            entry = account.waiting[index]
            ahead = account.waiting.before(entry)
            if within_quota and _over(account.quota, account.running.total + ahead + self._waiting_weight(entry[2])):
                return True
            return self.rank(entry, ahead) >= bound

        return bisect_left(range(len(account.waiting)), True, key=is_past)

    def _walk(self, account: Account, within_quota: bool) -> Iterator[tuple[Rank, Entry[C]]]:
        for entry, ahead in account.waiting.walk(~self._ranked_mask):
            if within_quota and self.excess(entry, ahead):
                return
            yield self.rank(entry, ahead), entry

    def _waiting_weight(self, claim: Claim) -> int:
        return claim.weight & self._ranked_mask if claim.infeasible else claim.weight

    def _set_limits(self, account: Account) -> None:
        share = self.policy.shares.of(account.user)
        account.share = _bounds({name: share[name] for name in share if name != COUNT}, self._ranked)
        account.quota = _bounds(self.policy.quotas.of(account.user), self._capped)


def _bounds(limit: Limit, shifts: Mapping[str, int]) -> _Bounds:
    return [(name, shifts[name], most) for name, most in limit.items() if name in shifts]


def _over(bounds: _Bounds, weight: int) -> bool:
    return any(weight >> shift & _FIELD > most for _, shift, most in bounds)


def _excess(bounds: _Bounds, asked: int, used: int, ahead: int, *, pool_wide: bool) -> Excess | None:
    total = asked + used + ahead
    for name, shift, most in bounds:
        if total >> shift & _FIELD > most:
            return Excess(
                pool_wide, name, asked >> shift & _FIELD, used >> shift & _FIELD, ahead >> shift & _FIELD, most
            )
    return None
