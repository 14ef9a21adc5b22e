"""First choices that are on their way to an agent, and that its samples may not count yet."""

from dataclasses import dataclass

from berth_api.v1.attempt_pb2 import ClusterSample
from berth_api.v1.commit_pb2 import Settlement
from berth_core.placement.decision import Assumed

_KEPT_SECONDS = 30.0
_SLOW_ANSWER_SECONDS = 2.0
_FAILURE_SECONDS = 5.0


@dataclass(slots=True)
class _Assumption:
    assumed: Assumed
    expires_at: float
    counted_from: tuple[int, int] | None = None  # The first version of the agent's cache that has them.


class Assumptions:
    def __init__(self) -> None:
        self._by_cluster: dict[str, dict[int, _Assumption]] = {}
        self._unanswered: dict[str, dict[int, float]] = {}  # By cluster and batch, since when.
        self._failed_until: dict[str, float] = {}

    def add(self, cluster: str, batch_id: int, assumed: Assumed, now: float) -> None:
        self._by_cluster.setdefault(cluster, {})[batch_id] = _Assumption(assumed, now + _KEPT_SECONDS)
        self._unanswered.setdefault(cluster, {})[batch_id] = now

    def is_slow(self, cluster: str, now: float) -> bool:
        """Say whether a cluster is behind with its reservations, or has lately failed to answer one."""
        oldest = next(iter(self._unanswered.get(cluster, {}).values()), now)
        return now - oldest > _SLOW_ANSWER_SECONDS or now < self._failed_until.get(cluster, 0)

    def settle(self, settlement: Settlement, now: float) -> None:
        self._unanswered.get(settlement.cluster, {}).pop(settlement.batch_id, None)
        if settlement.failed:
            self._failed_until[settlement.cluster] = now + _FAILURE_SECONDS
        batches = self._by_cluster.get(settlement.cluster, {})
        if not settlement.HasField("version"):
            batches.pop(settlement.batch_id, None)
        elif settlement.batch_id in batches:
            batches[settlement.batch_id].counted_from = settlement.version.incarnation, settlement.version.counter

    def abandon(self, batch_id: int) -> None:
        """No word will come of this batch."""
        for unanswered in self._unanswered.values():
            unanswered.pop(batch_id, None)
        for batches in self._by_cluster.values():
            if batch_id in batches and batches[batch_id].counted_from is None:
                del batches[batch_id]

    def missing_from(self, sample: ClusterSample, now: float) -> list[Assumed]:
        """Return what the sample does not count, and drop the rest."""
        batches = self._by_cluster.get(sample.cluster, {})
        version = sample.version.incarnation, sample.version.counter
        reserved = set(sample.reserved_batch_ids)
        for batch_id, each in list(batches.items()):
            if batch_id in reserved or each.expires_at <= now or (each.counted_from and each.counted_from <= version):
                del batches[batch_id]
        return [each.assumed for each in batches.values()]
