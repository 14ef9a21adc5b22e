"""Held room that other jobs may use, as further rows of room and of requests, so that the one fit function judges it.

The first block of rows is the room that there is now. Each later block is the room that holders can spare at one start
time, and only jobs that would still run then ask for any of it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_Ints = NDArray[np.int64]


class Lending(NamedTuple):
    """What some nodes have beyond their `free`, which leaves out all held room."""

    seconds: NDArray[np.float64]  # Until a holder is to start on each node. Infinity where nothing is lent.
    lent: _Ints  # Shape (resources, nodes). For jobs that end by then.
    spare: _Ints  # Likewise, for the others: what runs will have given back by then.

    def on(self, columns: _Ints | slice) -> "Lending":
        return Lending(self.seconds[columns], self.lent[:, columns], self.spare[:, columns])

    def columns(self) -> _Ints:
        return np.flatnonzero(self.seconds < np.inf)

    def charge(self, columns: _Ints, amounts: _Ints, seconds: Sequence[int]) -> None:
        """Follow runs that have been taken off `free`. Those that end in time leave as much to spare as there was."""
        lasting = np.array(seconds)
        in_time = (lasting > 0) & (lasting <= self.seconds[columns])
        np.add.at(self.spare.T, columns[in_time], amounts.T[in_time])

    def split(self, room: _Ints, times: Sequence[float]) -> tuple[_Ints, "Lending"]:
        """Undo `room_rows`, for room of which some has been taken since."""
        now, *later = np.split(room, 1 + len(times))
        free, spare = now - self.lent, np.zeros_like(self.spare)
        for time, block in zip(times, later, strict=True):
            np.subtract(block, free, out=spare, where=self.seconds == time)
        return free, self._replace(spare=spare)


def start_times(*lendings: Lending | None) -> list[float]:
    """Return the distinct times, each of which takes a block of rows."""
    return sorted({time for each in lendings if each for time in each.seconds[each.seconds < np.inf].tolist()})


def room_now(free: _Ints, lending: Lending | None) -> _Ints:
    """Return the first block, which is all that scorers see."""
    return free if lending is None else free + lending.lent


def room_rows(free: _Ints, lending: Lending | None, times: Sequence[float]) -> _Ints:
    """Return room to compare with `request_matrix` for the same times. With no lending, that may be `free` itself."""
    if lending is None:
        return np.tile(free, (1 + len(times), 1)) if times else free
    now, later = free + lending.lent, free + lending.spare
    return np.concatenate([now, *(np.where(lending.seconds == time, later, now) for time in times)])
