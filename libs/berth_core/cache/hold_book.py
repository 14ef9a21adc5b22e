"""A cluster's holds, the reservations that have taken their place, and what the rest come to."""

from collections.abc import Container, Iterable, Mapping, Sequence, Set

from berth_core.cache.timetable import Timetable
from berth_core.cache.what_if import kept_by
from berth_core.framework.node_table import Kept
from berth_core.model import Hold
from berth_core.syntax.selected_labels import SelectorCounts, selectors_of


class HoldBook:
    """A change returns the holds that it touched. Call `forget_sums` when the nodes' rows or resources change."""

    def __init__(self) -> None:
        self.by_job: dict[int, Hold] = {}
        self.selectors = SelectorCounts()
        self._claims: dict[str, int] = {}  # The reservations that have taken a hold's place, with their jobs.
        self._kept: list[Kept | None] = []  # What the holds come to, once that has been worked out.
        self._timetable: list[Timetable | None] = []  # Likewise, of the holds that lend.

    def replace(self, holds: Iterable[Hold]) -> set[Hold]:
        before, self.by_job = self.by_job, {hold.job_id: hold for hold in holds}
        if changed := set(before.values()) ^ set(self.by_job.values()):
            for hold in changed:
                self.selectors.add(selectors_of(hold.shape.rules), -1 if before.get(hold.job_id) == hold else 1)
            self._claims = {key: job_id for key, job_id in self._claims.items() if job_id in self.by_job}
            self.forget_sums()
        return changed

    def claim(self, keys: Iterable[tuple[str, int]]) -> list[Hold]:
        if claims := {key: job_id for key, job_id in keys if job_id in self.by_job}:
            self._claims.update(claims)
            self.forget_sums()
        return [self.by_job[job_id] for job_id in claims.values()]

    def rename(self, keys: Sequence[tuple[str, str]]) -> None:
        if self._claims:
            renamed = dict(keys)
            self._claims = {renamed.get(key, key): job_id for key, job_id in self._claims.items()}

    def end_claims(self, residents: Container[str]) -> list[Hold]:
        """Let the holds count again whose reservations are no longer among these."""
        if lapsed := [key for key in self._claims if key not in residents]:
            self.forget_sums()
        return [self.by_job[self._claims.pop(key)] for key in lapsed]

    def forget_sums(self) -> None:
        self._kept, self._timetable = [], []

    def kept(
        self, rows: Mapping[str, int], resources: Sequence[str], holders: Set[int], newer: Sequence[Hold]
    ) -> Kept | None:
        usual = not newer and holders.isdisjoint(self.by_job)
        if usual and self._kept:
            return self._kept[0]
        spent = {*holders, *self._claims.values()}
        holds = self.by_job | {hold.job_id: hold for hold in newer}
        counting = [hold for job_id, hold in holds.items() if job_id not in spent and hold.node in rows]
        kept = kept_by([(rows[hold.node], hold) for hold in counting], resources, len(rows))
        if usual:
            self._kept = [kept]
        return kept

    def timetable(self, rows: Mapping[str, int], resources: tuple[str, ...]) -> Timetable | None:
        if not self._timetable:
            kept = self.kept(rows, resources, frozenset(), ())
            lending = [(row, hold) for row, hold in kept.holds if hold.lends] if kept else []
            self._timetable = [Timetable(lending, resources, len(rows)) if lending else None]
        return self._timetable[0]
