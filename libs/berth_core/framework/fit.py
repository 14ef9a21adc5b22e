"""Whether requests fit what is free. Samples, decisions, reservations and explanations all ask here."""

from collections.abc import Sequence

import numpy as np

from berth_core.framework.gpu_shares import count_shares, settle, share_rows
from berth_core.framework.lending import Lending, room_rows, start_times
from berth_core.framework.node_table import Ints, Mask
from berth_core.model import Shape

# 4 PiB. With amounts capped here, no sum over a batch overflows an int64.
MAX_COLUMN_AMOUNT = 2**52
_FEW_ROWS = 8


def fits(requests: Ints, free: Ints) -> Mask:
    """Compare along the first axis, the resources, and broadcast over the others. An exact fit is a fit."""
    # A resource that is overbooked must not turn away a job that asks for none of it.
    fitting: Mask = np.logical_and.reduce(requests <= np.maximum(free, 0), axis=0)
    return fitting


def fit_table(requests: Ints, free: Ints) -> Mask:
    """Return shape (jobs, nodes) from requests of shape (resources, jobs) and room of shape (resources, nodes)."""
    if len(requests) > _FEW_ROWS:  # Most are then the rows of slots, for which nothing asks.
        asked = requests.any(axis=1)
        requests, free = requests[asked], free[asked]
    return fits(requests[:, :, None], free[:, None, :])


def count_slots(requests: Ints, free: Ints, most: int = MAX_COLUMN_AMOUNT, resources: Sequence[str] = ()) -> Ints:
    """Return how many copies of each job alone would fit each node, up to `most`. The shapes are `fit_table`'s.

    Without the `resources`, only the shares that fit the emptiest GPU are counted.
    """
    if rows := share_rows(resources):
        others, parts = np.logical_or.reduce(requests > 0, axis=1), requests[rows.share :: rows.size, :, None]
        others[rows.share :: rows.size] = False
        counts = count_slots(requests[others], free[others], most)
        if parts.any():
            counts = np.minimum(counts, np.where(parts > 0, count_shares(rows, requests, free), most).min(axis=0))
        return counts
    asked = requests[:, :, None]
    by_resource = np.full((*requests.shape, free.shape[1]), most, dtype=np.int64)
    np.floor_divide(free[:, None, :], asked, out=by_resource, where=asked > 0)
    slots: Ints = np.maximum(by_resource.min(axis=0, initial=most), 0)
    return slots


def request_matrix(
    shapes: Sequence[Shape], resources: Sequence[str], times: Sequence[float] = ()
) -> tuple[Ints, list[int]]:
    """Return the requests with shape (resources, jobs), and the jobs that ask for a resource that is not listed.

    Each of the holders' start `times` adds a block of rows, with the requests of the jobs that may still run then.
    """
    rows = {resource: [0] * len(shapes) for resource in resources}
    unlisted = []
    for index, shape in enumerate(shapes):
        for resource, amount in shape.requests:
            row = rows.get(resource)
            if row is None:
                unlisted.append(index)
            else:
                row[index] = amount
    requests = np.array(list(rows.values()), dtype=np.int64).reshape(len(resources), len(shapes))
    if times:
        seconds = np.array([shape.seconds or np.inf for shape in shapes])
        requests = np.concatenate([requests, *(requests * (seconds > time) for time in times)])
    return requests, unlisted


def fit_with_lending(shapes: Sequence[Shape], resources: Sequence[str], free: Ints, lending: Lending) -> Mask:
    """Return shape (jobs, nodes), where the jobs may borrow held room."""
    times = start_times(lending)
    return fit_table(request_matrix(shapes, resources, times)[0], settle(resources, room_rows(free, lending, times)))
