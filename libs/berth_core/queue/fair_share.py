"""Orders a pool's waiting jobs by dominant resource usage, and tells which of them fit their quotas.

Amounts of several resources are packed side by side into one integer, a weight, so that one addition sums them all.
"""

import heapq
from bisect import bisect_left
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import Struct

from berth_core.model import GPU, GPU_SHARE, WHOLE_GPU
from berth_core.queue.limits import COUNT, RANKED_RESOURCES, Excess, Limit, Limits, amount_of, bounds_of
from berth_core.queue.past_usage import NO_PAST, Means, in_mean_jobs, past_dru
from berth_core.queue.prefix_sums import PrefixSums

_BITS = 96  # Holds the sum of any number of int64 amounts that a machine could store.
_FIELD = (1 << _BITS) - 1
_AFTER_ANY_ID = 2**63


class _Bound(Struct):
    resource: str
    shift: int  # Of its field in a weight.
    limit: int


_Bounds = list[_Bound]


class _Past(Struct):
    """What past usage adds to the rank of each of a user's jobs."""

    dru: float = 0.0
    jobs: float = 0.0


class Policy(NamedTuple):
    shares: Limits = Limits()
    quotas: Limits = Limits()
    dru_mode: str = "default"
    past_usage: Means = NO_PAST  # Orders the queue. Preemption does not read it.


class QueuePosition(NamedTuple):
    """Explained in the protos."""

    place: int
    waiting: int
    dru: float
    excess: Excess | None
    past_dru: float


class Account:
    """One user's jobs, each list by sort key and then by id."""

    __slots__ = ("past", "quota", "running", "share", "user", "waiting")

    def __init__(self, user: str) -> None:
        self.user = user
        self.waiting: PrefixSums[Any] = PrefixSums()
        self.running: PrefixSums[Any] = PrefixSums()
        self.share: _Bounds = []
        self.quota: _Bounds = []
        self.past = _Past()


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


# These two are made for every job. A Struct is as quick as a plain tuple, and a NamedTuple is not.
class Entry(Struct, Generic[C], order=True):
    """A job, in its user's order. Each time that a job is queued it gets a new entry, and the old one is dead."""

    sort_key: Any
    job_id: int
    claim: C


class Rank(Struct, Generic[C], order=True):
    """A job, in the pool's order."""

    dru: float  # A quotient of integers is correctly rounded, so DRUs that are equal as fractions are equal here.
    jobs_ahead: float  # Of the same user: running, waiting, or in their past usage.
    job_id: int
    entry: Entry[C]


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
        self._past_jobs: dict[str, float] = {}

    def set_policy(self, policy: Policy) -> None:
        self.policy = policy
        shared = {name for share in policy.shares.records.values() for name in share}
        ranked = [COUNT, *(name for name in RANKED_RESOURCES[policy.dru_mode] if name in shared)]
        capped = sorted({COUNT, *(name for quota in policy.quotas.records.values() for name in bounds_of(quota))})
        if (ranked, capped) != (list(self._ranked), list(self._capped)):
            self._ranked = {name: index * _BITS for index, name in enumerate(ranked)}
            self._capped = {name: index * _BITS for index, name in enumerate(capped, len(ranked))}
            self._ranked_mask = (1 << len(ranked) * _BITS) - 1
            for claim in {entry.claim for jobs in (self.waiting, self.running) for entry in jobs.values()}:
                claim.weight = self.weigh(claim.amounts)
            self.reweigh(self.accounts.values())
        self.pool_quota = _bounds(policy.quotas.of_pool, self._capped)
        self._past_jobs = in_mean_jobs(policy.past_usage, policy.dru_mode)
        for account in self.accounts.values():
            account.share, account.quota, account.past = self._terms(account.user)

    def weigh(self, amounts: Mapping[str, int]) -> int:
        return sum(amount_of(amounts, name) << at for part in (self._ranked, self._capped) for name, at in part.items())

    def reweigh(self, accounts: Iterable[Account]) -> None:
        for account in accounts:
            account.waiting.reweigh(lambda entry: self._waiting_weight(entry.claim))
            account.running.reweigh(lambda entry: entry.claim.weight)

    def account(self, user: str) -> Account:
        if (account := self.accounts.get(user)) is None:
            account = self.accounts[user] = Account(user)
            account.share, account.quota, account.past = self._terms(user)
        return account

    def add(self, entry: Entry[C]) -> None:
        claim = entry.claim
        self.waiting[entry.job_id] = entry
        claim.account.waiting.add(entry, claim.weight & self._ranked_mask if claim.infeasible else claim.weight)

    def start(self, job_id: int) -> None:
        entry = self.running[job_id] = self.waiting.pop(job_id)
        account = entry.claim.account
        account.waiting.remove(entry)
        account.running.add(entry, entry.claim.weight)

    def remove(self, job_id: int) -> Account:
        if (entry := self.waiting.pop(job_id, None)) is not None:
            entry.claim.account.waiting.remove(entry)
        else:
            entry = self.running.pop(job_id)
            entry.claim.account.running.remove(entry)
        account = entry.claim.account
        if not account.waiting.total and not account.running.total:
            del self.accounts[account.user]
        return account

    def rank(self, entry: Entry[C], ahead: int) -> Rank[C]:
        """`ahead` is the weight of its user's waiting jobs before it."""
        claim = entry.claim
        running = claim.account.running
        if (last := running.ceiling()) is not None and entry.sort_key < last.sort_key:
            before = ahead + running.before(Entry(entry.sort_key, _AFTER_ANY_ID, claim))
        else:
            before = ahead + running.total
        total, dru = before + claim.weight, 0.0
        for share in claim.account.share:
            if (part := (total >> share.shift & _FIELD) / share.limit) > dru:
                dru = part
        past = claim.account.past
        return Rank(dru + past.dru, (before & _FIELD) + past.jobs, entry.job_id, entry)

    def excess(self, entry: Entry[C], ahead: int) -> Excess | None:
        """Return what keeps a waiting job from fitting its user's quota."""
        claim = entry.claim
        if claim.infeasible or not claim.account.quota:
            return None
        return _excess(claim.account.quota, claim.weight, claim.account.running.total, ahead, pool_wide=False)

    def in_order(self, *, within_quota: bool) -> Iterator[Rank[C]]:
        """Yield the waiting jobs that are not infeasible. Nothing may change meanwhile."""
        return heapq.merge(*(self._walk(account, within_quota) for account in self.accounts.values()))

    def firsts(self, skipping: Container[int]) -> list[Rank[C]]:
        """Return each user's first job of those that `in_order` yields within quotas, in rank order."""
        walks = (self._walk(account, within_quota=True) for account in self.accounts.values())
        return sorted(filter(None, (next((r for r in walk if r.job_id not in skipping), None) for walk in walks)))

    def standing(self, entry: Entry[C]) -> tuple[float, float, float]:
        """Return the DRU and number of a user's running jobs, and how many are ahead of this one, with the past."""
        account = entry.claim.account
        total, past = account.running.total, account.past
        dru = max(((total >> share.shift & _FIELD) / share.limit for share in account.share), default=0.0)
        return dru + past.dru, (total & _FIELD) + past.jobs, (account.running.before(entry) & _FIELD) + past.jobs

    def pool_cutoff(self, jobs: int) -> tuple[Rank[C] | None, bool]:
        """Look at so many jobs for the first that the pool's quota keeps out.

        Return the rank before which all fit (None if every job does), and whether that is the job's.
        """
        total = sum(account.running.total for account in self.accounts.values())
        if not _over(self.pool_quota, sum((account.waiting.total for account in self.accounts.values()), total)):
            return None, True
        for index, rank in enumerate(self.in_order(within_quota=True)):
            total += rank.entry.claim.weight
            if _over(self.pool_quota, total):
                return rank, True
            if index == jobs:
                return rank, False
        return None, True

    def position(self, job_id: int) -> QueuePosition | None:
        if (entry := self.waiting.get(job_id)) is None:
            return None
        ahead = entry.claim.account.waiting.before(entry)
        rank, excess = self.rank(entry, ahead), self.excess(entry, ahead)
        place, pool_ahead = 1, 0
        for account in self.accounts.values():
            place += self._count_before(account, rank, within_quota=False)
            if self.pool_quota and (count := self._count_before(account, rank, within_quota=True)):
                last = account.waiting[count - 1]
                pool_ahead += account.waiting.before(last) + self._waiting_weight(last.claim)
        if excess is None and not entry.claim.infeasible:
            used = sum(account.running.total for account in self.accounts.values())
            excess = _excess(self.pool_quota, entry.claim.weight, used, pool_ahead, pool_wide=True)
        return QueuePosition(place, len(self.waiting), rank.dru, excess, entry.claim.account.past.dru)

    def validate_state(self) -> None:
        """Recount every account from the jobs and the policy."""
        assert not self.waiting.keys() & self.running.keys(), "a job both waits and runs"
        jobs = [*self.waiting.items(), *self.running.items()]
        assert all(job_id == entry.job_id for job_id, entry in jobs), "a job is filed under another's id"
        claims = {entry.claim for _, entry in jobs}
        assert {claim.account for claim in claims} == set(self.accounts.values()), "accounts"
        assert all(claim.weight == self.weigh(claim.amounts) for claim in claims), "weights"
        assert self.pool_quota == _bounds(self.policy.quotas.of_pool, self._capped), "the pool's quota"
        for user, account in self.accounts.items():
            assert (account.share, account.quota, account.past) == self._terms(user), f"the limits of {user}"
            waiting = [entry for entry in self.waiting.values() if entry.claim.account is account]
            running = [entry for entry in self.running.values() if entry.claim.account is account]
            account.waiting.validate_state(waiting, lambda entry: self._waiting_weight(entry.claim))
            account.running.validate_state(running, lambda entry: entry.claim.weight)

    def _count_before(self, account: Account, bound: Rank[C], *, within_quota: bool) -> int:
        def is_past(index: int) -> bool:
            entry = account.waiting[index]
            ahead = account.waiting.before(entry)
            if within_quota and _over(account.quota, account.running.total + ahead + self._waiting_weight(entry.claim)):
                return True
            return self.rank(entry, ahead) >= bound

        return bisect_left(range(len(account.waiting)), True, key=is_past)

    def _walk(self, account: Account, within_quota: bool) -> Iterator[Rank[C]]:
        for entry, ahead in account.waiting.walk(~self._ranked_mask):
            if within_quota and self.excess(entry, ahead):
                return
            yield self.rank(entry, ahead)

    def _waiting_weight(self, claim: Claim) -> int:
        return claim.weight & self._ranked_mask if claim.infeasible else claim.weight

    def _terms(self, user: str) -> tuple[_Bounds, _Bounds, _Past]:
        """Return a user's share, quota and past."""
        share, past = self.policy.shares.of(user), _Past()
        if mean := self.policy.past_usage.get(user):
            past = _Past(past_dru(mean, share, self.policy.dru_mode), self._past_jobs[user])
        ranked = {name: share[name] for name in share if name != COUNT}
        return _bounds(ranked, self._ranked), _bounds(self.policy.quotas.of(user), self._capped), past


def _bounds(limit: Limit, shifts: Mapping[str, int]) -> _Bounds:
    return [_Bound(name, shifts[name], most) for name, most in bounds_of(limit).items() if name in shifts]


def _over(bounds: _Bounds, weight: int) -> bool:
    return any(weight >> bound.shift & _FIELD > bound.limit for bound in bounds)


def _excess(bounds: _Bounds, asked: int, used: int, ahead: int, *, pool_wide: bool) -> Excess | None:
    total = asked + used + ahead
    for bound in bounds:
        shift = bound.shift
        if total >> shift & _FIELD > bound.limit:
            amounts = asked >> shift & _FIELD, used >> shift & _FIELD, ahead >> shift & _FIELD, bound.limit
            if bound.resource != GPU:
                return Excess(pool_wide, bound.resource, *amounts)
            if any(each % WHOLE_GPU for each in amounts):
                return Excess(pool_wide, GPU_SHARE, *amounts)
            return Excess(pool_wide, GPU, *(each // WHOLE_GPU for each in amounts))
    return None
