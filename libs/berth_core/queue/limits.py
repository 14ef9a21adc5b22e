"""Shares and quotas, and what jobs count against them.

Charges, usage and limits hold GPUs in two parts: whole ones under GPU, and thousandths under GPU_SHARE. Either adds up
plainly, and `amount_of` joins them for a comparison. A limit with the second part always has the first.
"""

from collections import Counter
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple, TypeVar

from berth_core.model import CPU, GPU, GPU_SHARE, MEMORY, PODS, WHOLE_GPU, Shape

COUNT = "count"
DEFAULT_USER = "default"
WHOLE_POOL = ""  # In place of a user's name, for a pool's own quota.
RANKED_RESOURCES = {"default": (CPU, MEMORY), "gpu": (GPU,)}  # By druMode.

Limit = Mapping[str, int]  # A resource that is left out is unlimited.
N = TypeVar("N", int, float)


class Limits(NamedTuple):
    """The shares, or the quotas, of one pool."""

    records: Mapping[str, Limit] = {}  # By user.

    def of(self, user: str) -> Limit:
        return overlaid(self.records.get(DEFAULT_USER, {}), self.records.get(user, {}))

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


def amount_of(amounts: Mapping[str, N], resource: str) -> N:
    """Return one amount in the unit in which it is compared, which for GPUs is thousandths."""
    if resource == GPU:
        return amounts.get(GPU, 0) * WHOLE_GPU + amounts.get(GPU_SHARE, 0)
    return amounts.get(resource, 0)


def bounds_of(limit: Limit) -> Limit:
    """Return `amount_of` each resource that a limit names."""
    return {name: amount_of(limit, name) for name in limit if name != GPU_SHARE} if GPU in limit else limit


def overlaid(under: Limit, over: Limit) -> Limit:
    """Return both limits' amounts, and the second's where both name a resource."""
    both = {**under, **over}
    if GPU in over and GPU_SHARE not in over:
        both.pop(GPU_SHARE, None)
    return both


def charge_of(shape: Shape, jobs: int = 1) -> Counter[str]:
    """Return what so many jobs of a shape count against limits."""
    return Counter({COUNT: jobs, **{name: jobs * amount for name, amount in shape.requests if name != PODS}})


def exceeded(limit: Limit, used: Mapping[str, int], asked: Mapping[str, int]) -> str | None:
    """Return a resource of which the sum is over the limit. Usage that equals it is allowed."""
    bounds = bounds_of(limit).items()
    return next((name for name, most in bounds if amount_of(used, name) + amount_of(asked, name) > most), None)


def dominant_share(amounts: Mapping[str, int], share: Limit, mode: str) -> Fraction:
    ratios = (
        Fraction(amount_of(amounts, name), amount_of(share, name)) for name in RANKED_RESOURCES[mode] if name in share
    )
    return max(ratios, default=Fraction(0))
