"""A simulation's holds. As in Submit, the RoomKeeper chooses the holders, and the agents their nodes."""

import math
from collections.abc import Iterable, Mapping

from berth_core.placement.soonest import soonest_cluster
from berth_core.queue.job_queue import JobQueue
from berth_core.queue.room_keeper import RoomKeeper
from berth_core.simulation.fleet import Fleet
from berth_core.simulation.model import HeldRoom, Job


class Holds:
    """Looks are at least the keeper's interval apart, and none is made while nothing has changed."""

    def __init__(
        self, queue: JobQueue, fleet: Fleet, waiting: Mapping[int, Job], patience: float, rooms: Iterable[HeldRoom]
    ) -> None:
        self._queue, self._fleet, self._waiting = queue, fleet, waiting
        self.rooms: dict[int, HeldRoom] = {}
        self._set({room.job_id: room for room in rooms if room.job_id in waiting})
        firsts = (rank.job_id for rank in queue.ranking.firsts(skipping=queue.not_before))
        since = {each: max(waiting[each].arrival, waiting[each].not_before) for each in firsts}
        self._keeper = RoomKeeper(queue, patience, since)
        for holder in self._passed_over():
            self._keeper.note_hold(holder)
        self.next_look = math.inf
        self._last_look = -math.inf
        self._settled: dict[int, int] = {}  # By holder that has a start time, the room counter when that was found.

    def note_change(self, now: float) -> None:
        """Call this when jobs have come, started or ended."""
        self.next_look = max(now, self._last_look + self._keeper.interval)
        if not self.rooms.keys() <= self._waiting.keys():
            self._set({holder: room for holder, room in self.rooms.items() if holder in self._waiting})

    def look(self, now: float) -> None:
        keeper, before = self._keeper, self.rooms
        for holder in self._passed_over():
            if not (keeper.may_hold(holder) and self._keep(holder, now)):
                self._set({other: room for other, room in self.rooms.items() if other != holder})
        keeper.look(now, self._passed_over())
        while self._fleet.judge(self._queue, [entry.claim.key_queue for entry in keeper.firsts], now):
            keeper.look(now, self._passed_over())
        for job_id in keeper.due(now):
            if self._keep(job_id, now):
                keeper.note_hold(job_id)
                break
        self._last_look = now
        # A hold that only moves is not looked at again, or two might swap places for ever.
        due = now if self.rooms.keys() - before.keys() else keeper.next_due(now)
        self.next_look = math.inf if due is None else max(due, now + keeper.interval)

    def _passed_over(self) -> list[int]:
        return [holder for holder, room in self.rooms.items() if room.passed_over]

    def _keep(self, job_id: int, now: float) -> bool:
        """Hold the nodes that will have room first, and say whether there are any."""
        held = self.rooms.get(job_id)
        if held and (self._fleet.node_count == 1 or self._settled.get(job_id) == self._fleet.room_counter):
            return True
        rooms = self._fleet.soonest(self._waiting[job_id], now)
        if (cluster := soonest_cluster(rooms, held.cluster if held else "")) is None:
            return False
        room = HeldRoom(job_id, cluster, rooms[cluster].nodes)
        others = (each for each in self.rooms.values() if each.cluster == cluster and not each.passed_over)
        if room != held and {node for each in others for node in each.nodes}.isdisjoint(room.nodes):
            self._set(self.rooms | {job_id: room})
        if rooms[cluster].start_in < math.inf:
            self._settled[job_id] = self._fleet.room_counter
        return True

    def _set(self, rooms: dict[int, HeldRoom]) -> None:
        before, self.rooms, self._settled = self.rooms, rooms, {}
        self._fleet.set_holds([(self._waiting[holder], room) for holder, room in rooms.items()])
        for holder in sorted(before.keys() ^ rooms.keys()):
            self._queue.set_has_hold(holder, holder in rooms)
