"""What each user has held in a pool, as a mean over time in which a moment's weight halves with every half-life."""

import math
from collections.abc import Mapping

from msgspec import Struct

from berth_core.model import GPU_SHARE
from berth_core.queue.limits import COUNT, RANKED_RESOURCES, amount_of

# Those of every mode, so that druMode may change.
_KEPT = (COUNT, GPU_SHARE, *(name for names in RANKED_RESOURCES.values() for name in names))
_NEGLIGIBLE_JOBS = 1e-9

Means = Mapping[str, Mapping[str, float]]  # By user and by resource.
NO_PAST: Means = {}


class Record(Struct, frozen=True):
    """One user's mean at some time, and what they have held since. Stored as JSON."""

    time: float
    mean: Mapping[str, float] = {}
    held: Mapping[str, int] = {}


class PastUsage:
    """A record changes only with what its user holds, so it does not matter how often the means are read.

    To rank by it, put `means(now)` in the queue's `Policy`.
    """

    def __init__(self, half_life: float, records: Mapping[str, Record] | None = None) -> None:
        self.half_life = half_life
        self.records = dict(records or {})

    def add(self, user: str, amounts: Mapping[str, int], now: float, sign: int = 1) -> None:
        """Note that runs with this charge have started, or with a sign of -1 that they have ended."""
        held = record.held if (record := self.records.get(user)) else {}
        self.set_held(user, {name: held.get(name, 0) + sign * amounts.get(name, 0) for name in _KEPT}, now)

    def set_held(self, user: str, amounts: Mapping[str, int], now: float) -> None:
        record = self.records.get(user) or Record(now)
        held = {name: amounts[name] for name in _KEPT if amounts.get(name, 0) > 0}
        self.records[user] = Record(max(now, record.time), self._mean(record, now), held)

    def means(self, now: float) -> Means:
        """Users whose past has faded to nothing are left out."""
        means = ((user, self._mean(record, now)) for user, record in self.records.items())
        return {user: mean for user, mean in means if mean.get(COUNT, 0) > _NEGLIGIBLE_JOBS}

    def faded(self, now: float) -> set[str]:
        """Return the users who hold nothing, and whose past counts for nothing."""
        return {user for user, record in self.records.items() if not record.held} - self.means(now).keys()

    def _mean(self, record: Record, now: float) -> dict[str, float]:
        exponent = -math.log(2) * max(now - record.time, 0) / self.half_life  # A clock may be set back.
        old, new = math.exp(exponent), -math.expm1(exponent)
        mean, held = record.mean, record.held
        return {name: each for name in _KEPT if (each := old * mean.get(name, 0) + new * held.get(name, 0))}


def past_dru(mean: Mapping[str, float], share: Mapping[str, int], mode: str) -> float:
    ratios = (amount_of(mean, name) / amount_of(share, name) for name in RANKED_RESOURCES[mode] if name in share)
    return max(ratios, default=0.0)


def in_mean_jobs(means: Means, mode: str) -> dict[str, float]:
    """Say how many of the pool's mean job each user's past is worth, in the ranked resource where that is most.

    This needs no share, and one large job weighs as much as many small ones.
    """
    totals = {name: sum(amount_of(mean, name) for mean in means.values()) for name in (COUNT, *RANKED_RESOURCES[mode])}
    names = [name for name in RANKED_RESOURCES[mode] if totals[name]] or [COUNT]
    return {
        user: totals[COUNT] * max(amount_of(mean, name) / totals[name] for name in names)
        for user, mean in means.items()
    }
