"""How many attempts a pool keeps in flight."""

from collections.abc import Sequence

BATCH_JOBS = 1000
_WINDOW_JOBS = 3000
_FAR_JOBS = 6000  # So many may wait for far clusters without taking a place in the window.
# Agents and Decision keep tables of shapes by nodes, so the larger the fleet, the fewer shapes a batch may have.
_TABLE_CELLS, _FEWEST_SHAPES = 2**21, 256
# Few batches at a time keep each one large under load.
_ACTIVE_BATCHES = 3
_SMALLEST_RIVAL_BATCH = 200
# A batch costs as much as some hundreds of jobs, whatever its size, so small ones that overlap only slow one another.
_WORTH_OVERLAPPING = 500
_FOLLOW_SECONDS = 0.1  # A few jobs wait no longer than this for the batch before them.
# If rivals take this share of the room, all of three candidates are lost to them less than once in a hundred times.
_SAFE_SHARE, _LEAST_SHARE = 0.2, 0.005


def follow_at(last_sent_at: float, waiting: int) -> float:
    """Return the time from which the waiting jobs may go although an earlier batch is still in flight."""
    return last_sent_at + _FOLLOW_SECONDS if 0 < waiting < _WORTH_OVERLAPPING else 0.0


class Window:
    """Copies of Decision cannot see one another's choices, so as room runs out, they are given fewer at once."""

    def __init__(self) -> None:
        self.headroom = 0
        self.batch_shapes = _FEWEST_SHAPES
        self._share = _SAFE_SHARE

    def note_fleet(self, nodes: int) -> None:
        self.batch_shapes = max(_TABLE_CELLS // nodes, _FEWEST_SHAPES)

    def note_conflict(self) -> None:
        """Rivals may all prefer the same few nodes, however much room there is."""
        self._share = max(self._share / 2, _LEAST_SHARE)

    def note_batch(self) -> None:
        self._share = min(self._share * 1.05, _SAFE_SHARE)

    def next_batch(self, active: Sequence[int], in_flight: int, waiting: int, *, rivals: bool, far: int = 0) -> int:
        """Return how many jobs may go now. `active` are the sizes of the batches in flight that have not stalled."""
        places = max(_WINDOW_JOBS - in_flight + min(far, _FAR_JOBS), 0)
        size = min(BATCH_JOBS, places) if len(active) < _ACTIVE_BATCHES else 0
        if not rivals:
            return size
        budget = int(self.headroom * self._share)
        share = min(size, budget // _ACTIVE_BATCHES, budget - sum(active))
        if share >= min(_SMALLEST_RIVAL_BATCH, max(waiting, 1)):
            return share
        return 0 if active else size
