"""Remembers which step holds up a pool's attempts, so that a job that has room can say why it does not start."""

from collections.abc import Iterable
from typing import NamedTuple

from berth_api.v1.attempt_pb2 import Setback
from berth_core.queue.backoff import KeyQueue

_PASSING_SECONDS = 2.0  # A step that is mended by then was never stuck.


class Stall(NamedTuple):
    since: float
    setback: Setback


class Setbacks:
    """For each scheduling key, what all its latest attempts have failed on."""

    def __init__(self) -> None:
        self.by_key: dict[KeyQueue, Stall] = {}

    def note_failure(self, key_queues: Iterable[KeyQueue], stall: Stall) -> None:
        known = self.by_key = {key_queue: each for key_queue, each in self.by_key.items() if key_queue.user_queues}
        for key_queue in key_queues:
            known[key_queue] = Stall(known.get(key_queue, stall).since, stall.setback)

    def clear(self, key_queues: Iterable[KeyQueue]) -> None:
        for key_queue in key_queues:
            self.by_key.pop(key_queue, None)


def furthest(stalls: Iterable[Stall | None], now: float) -> Stall | None:
    """Return the lasting stall that is furthest along a job's way. The steps before it only wait for that one."""
    lasting = [stall for stall in stalls if stall and stall.setback.step and now - stall.since >= _PASSING_SECONDS]
    return max(lasting, key=lambda stall: stall.setback.step, default=None)
