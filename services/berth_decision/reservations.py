"""The Reserve extension point: plugins hear of each candidate, and again of each that was not used."""

from collections.abc import Iterable, Sequence

from berth_api.v1.commit_pb2 import Binding, MultiBindRequest
from berth_core.framework.interface import Candidate, Reserve
from berth_core.model import decode_shape


class Reservations:
    def __init__(self) -> None:
        self._open: dict[tuple[int, int], tuple[Sequence[Reserve], list[Candidate]]] = {}

    def reserve(self, request: MultiBindRequest, plugins: Sequence[Reserve]) -> None:
        if not plugins:
            return
        batch, width = request.batch, request.width
        for position, (job_id, demand) in enumerate(zip(batch.job_ids, batch.demand_indexes, strict=True)):
            shape = decode_shape(batch.demands[demand].shape)
            candidates = [
                Candidate(job_id, shape, request.clusters[request.node_clusters[node]], request.nodes[node])
                for node in request.candidates[position * width : (position + 1) * width]
                if node >= 0
            ]
            self._open[batch.id, job_id] = plugins, candidates
            for candidate in candidates:
                for plugin in plugins:
                    plugin.reserve(candidate)

    def use(self, binding: Binding) -> None:
        if self._open:
            for job_id in binding.job_ids:
                _, candidates = self._open.get((binding.batch_id, job_id), ((), []))
                if candidates:
                    del candidates[binding.choice]

    def unreserve(self, batch_id: int, job_ids: Iterable[int]) -> None:
        if self._open:
            for job_id in job_ids:
                plugins, candidates = self._open.pop((batch_id, job_id), ((), []))
                for candidate in candidates:
                    for plugin in reversed(plugins):
                        plugin.unreserve(candidate)
