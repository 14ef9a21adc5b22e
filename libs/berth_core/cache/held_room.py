"""Takes what holders need out of a table of room. On shared GPUs that is a choice of devices, and no subtraction."""

from collections.abc import Sequence

import numpy as np

from berth_core.framework.fit import MAX_COLUMN_AMOUNT, request_matrix
from berth_core.framework.gpu_shares import settle, share_rows
from berth_core.framework.node_table import Ints, Needs
from berth_core.model import WHOLE_GPU, Hold, Shape


def needs_of(holds: Sequence[tuple[int, Hold]], resources: Sequence[str], node_count: int) -> Needs:
    distinct: dict[Shape, int] = {}
    kinds = np.array([distinct.setdefault(hold.shape, len(distinct)) for _, hold in holds], dtype=np.int64)
    nodes = np.array([row for row, _ in holds], dtype=np.int64)
    requests = np.minimum(request_matrix(list(distinct), resources)[0], MAX_COLUMN_AMOUNT)[:, kinds]
    amounts, shares = (np.zeros((height, node_count), dtype=np.int64) for height in (len(resources), 0))
    np.add.at(amounts.T, nodes, requests.T)
    if (rows := share_rows(resources)) and len(sharers := np.flatnonzero(requests[rows.share])):
        amounts[rows.share] = 0
        ids = np.array([(hold.job_id, hold.holder_id) for _, hold in holds])[sharers]
        sharers = sharers[np.lexsort((*ids.T, nodes[sharers]))]
        turns = np.arange(len(sharers)) - np.searchsorted(nodes[sharers], nodes[sharers])
        shares = np.zeros((turns.max() + 1, node_count), dtype=np.int64)
        shares[turns, nodes[sharers]] = requests[rows.share, sharers]
    return Needs(amounts, shares)


def less_held(resources: Sequence[str], room: Ints, needs: Needs) -> Ints:
    """Return the room that is left, where each held share has the slot that a reservation would give it.

    Where the devices are too few, the count of untouched ones is negative, which closes the shared ones too.
    """
    left = room - needs.amounts
    if not (rows := share_rows(resources)):
        return left
    whole, slots = left[rows.gpu], left[rows.share + 1 :]
    for turn in needs.shares:
        nodes = np.flatnonzero(turn)
        enough = np.where(slots[:, nodes] >= turn[nodes], slots[:, nodes], WHOLE_GPU + 1)
        picks, least = enough.argmin(axis=0), enough.min(axis=0)
        whole[nodes] -= least >= WHOLE_GPU
        slots[picks, nodes] -= turn[nodes] * (least <= WHOLE_GPU)
    return settle(resources, left)
