"""Shares and quotas, and what jobs count against them."""

from collections import Counter
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from berth_core.model import CPU, GPU, MEMORY, PODS, Shape

COUNT = "count"
DEFAULT_USER = "default"
WHOLE_POOL = ""  # In place of a user's name, for a pool's own quota.
RANKED_RESOURCES = {"default": (CPU, MEMORY), "gpu": (GPU,)}  # By druMode.

Limit = Mapping[str, int]  # A resource that is left out is unlimited.


class Limits(NamedTuple):
    """The shares, or the quotas, of one pool."""

    records: Mapping[str, Limit] = {}  # By user.

    def of(self, user: str) -> Limit:
        return {**self.records.get(DEFAULT_USER, {}), **self.records.get(user, {})}

    @property
    def of_pool(self) -> Limit:
        return self.records.get(WHOLE_POOL, {})


class Excess(NamedTuple):
    """Explained in the protos."""

    pool_wide: bool
    resource: str
    asked: int
    used: int
    ahead: int
    limit: int


def charge_of(shape: Shape, jobs: int = 1) -> Counter[str]:
    """Return what so many jobs of a shape count against limits."""
    return Counter({COUNT: jobs, **{name: jobs * amount for name, amount in shape.requests if name != PODS}})


def exceeded(limit: Limit, used: Mapping[str, int], asked: Mapping[str, int]) -> str | None:
    """Return a resource of which the sum is over the limit. Usage that equals it is allowed."""
    return next((name for name, most in limit.items() if used.get(name, 0) + asked.get(name, 0) > most), None)


def dominant_share(amounts: Mapping[str, int], share: Limit, mode: str) -> Fraction:
    ratios = (Fraction(amounts.get(name, 0), share[name]) for name in RANKED_RESOURCES[mode] if name in share)
    return max(ratios, default=Fraction(0))
