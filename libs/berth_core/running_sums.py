"""Running sums over many groups at once, such as the runs of each node."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Number = TypeVar("Number", np.int64, np.float64)


def sums_within(groups: NDArray[np.int64], values: NDArray[Number]) -> NDArray[Number]:
    """Return running sums along the last axis that start anew with each group. The groups are sorted."""
    sums = values.cumsum(axis=-1)
    within: NDArray[Number] = sums - (sums - values)[..., np.searchsorted(groups, groups)]
    return within
