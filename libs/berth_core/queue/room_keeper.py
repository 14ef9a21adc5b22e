"""Chooses the waiting jobs for which freed room is kept. `placement/soonest.py` chooses their nodes."""

from collections.abc import Collection, Mapping
from statistics import fmean

from berth_core.queue.fair_share import Entry
from berth_core.queue.job_queue import JobQueue, UserQueue
from berth_core.queue.limits import COUNT

MOST_HOLDERS = 8
_MOST_TRIED = 16  # At one look. A job may fit only nodes that are cordoned or down.
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.1, 5.0
_ROUNDING = 1 + 1e-9

_Entry = Entry[UserQueue]


class RoomKeeper:
    """Each user's first job has a clock. Of those that have waited out the patience, the oldest gets the hold.

    The pool's first job may always have one. Another may only if its user holds no more than the others who wait,
    since holds by age alone would give all freed room to whoever has the oldest backlog.
    """

    def __init__(self, queue: JobQueue, patience: float, first_since: Mapping[int, float] | None = None) -> None:
        self.interval = min(max(patience / 10, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)  # Between two looks.
        # When each job first led its user's. It need not stay there, as jobs of a higher priority come and go.
        self.first_since = dict(first_since or {})
        self.firsts: list[_Entry] = []  # As of the last look, in rank order.
        self._queue = queue
        self._patience = patience
        self._holders: dict[int, str] = {}  # With their users.

    def look(self, now: float, holders: Collection[int]) -> None:
        """Start the clocks of the jobs that have come first. `holders` have a hold for being passed over."""
        queue, since = self._queue, self.first_since
        # A user whose last job needed a hold need not prove it again, or each of their large jobs would lose a turn.
        inherited = {user: since.get(job, now) for job, user in self._holders.items() if job not in queue}
        self._holders = {}
        for job_id in holders:
            self.note_hold(job_id)
        self.firsts = [rank.entry for rank in queue.ranking.firsts(skipping=queue.not_before)]
        self.first_since = {job_id: time for job_id, time in since.items() if job_id in queue}
        for entry in self.firsts:
            self.first_since.setdefault(entry.job_id, inherited.get(entry.claim.account.user, now))

    def note_hold(self, job_id: int) -> None:
        if (entry := self._queue.ranking.waiting.get(job_id)) is not None:
            self._holders[job_id] = entry.claim.account.user

    def next_due(self, now: float) -> float | None:
        """Return when the next clock runs out."""
        times = (self.first_since[entry.job_id] + self._patience for entry in self.firsts)
        return min((time for time in times if time > now), default=None)

    def due(self, now: float) -> list[int]:
        """Return the jobs to try right after a look, in order. The first for which nodes are found gets a hold."""
        if len(self._holders) >= MOST_HOLDERS or not self.firsts:
            return []
        # While room is kept for one, only the pool's first job gets more, so that holds do not idle the fleet.
        firsts = self.firsts[:1] if self._holders else self.firsts
        due = [
            entry
            for entry in firsts
            if now >= self.first_since[entry.job_id] + self._patience and not entry.claim.key_queue.key.holder
        ]
        fair = self._within_fair_part() if due else set()
        job_ids = sorted(entry.job_id for entry in due if entry.job_id in fair)
        # Older jobs that can have no hold, as behind the pool's quota, must not keep the pool's first from its own.
        first = self.firsts[0].job_id
        return [job for at, job in enumerate(job_ids) if (at < _MOST_TRIED or job == first) and self.may_hold(job)]

    def may_hold(self, job_id: int) -> bool:
        """Room is kept only for a job that could then start."""
        ranking = self._queue.ranking
        if (entry := ranking.waiting.get(job_id)) is None:
            return False
        if not (ranking.pool_quota or entry.claim.account.quota):
            return True
        position = ranking.position(job_id)
        return position is not None and position.excess is None

    def _within_fair_part(self) -> set[int]:
        drus, counts, counts_ahead = zip(*map(self._queue.ranking.standing, self.firsts), strict=True)
        mean_dru, mean_jobs = fmean(drus) * _ROUNDING, fmean(counts) * _ROUNDING
        fair, sizes = {self.firsts[0].job_id}, set()
        for entry, dru, jobs, ahead in zip(self.firsts, drus, counts, counts_ahead, strict=True):
            amounts = entry.claim.amounts
            size = frozenset(amounts.items())
            # With no share, users only take turns. Unless it is the turn of a job like this one, its user is let off
            # one job, or else those that have passed it.
            counted = jobs if size in sizes else min(jobs - amounts[COUNT], ahead)
            if dru <= mean_dru and (entry.claim.account.share or counted <= mean_jobs):
                fair.add(entry.job_id)
            sizes.add(size)
        return fair
