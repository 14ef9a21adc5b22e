"""Asks the connector whether its cluster takes a shape at all, whatever the node, and what it makes of the shape."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from berth_connectors.interface import Connector
from berth_connectors.previews import Objection, PreviewingConnector, tolerating_all
from berth_core.framework.fit import count_slots, request_matrix
from berth_core.framework.lending import start_times
from berth_core.framework.node_table import Ints, Nodes
from berth_core.model import Shape, decode_shape
from berth_core.placement.diagnosis import Diagnosis, RejectionCount, diagnose
from berth_core.placement.pipeline import Pipeline, ruled_out
from berth_core.placement.sampling import Demand, Sample
from berth_core.syntax.quantities import format_amount

_PREVIEW_SECONDS = 1.5  # Well within the time that the callers allow.
_OVER_CAPACITY = "Wait for other jobs in that cluster to end, or ask an operator to raise the capacity that it states."
UNANSWERED = " (for the pod as it was submitted: the cluster has not yet said what its admission makes of it)"


class Admission(NamedTuple):
    shape: Shape  # As the cluster would run it.
    objection: str = ""  # Why the cluster turns it away, if it does.


Admit = Callable[[bytes], Admission]


def admit(connector: Connector, encoded: bytes) -> Admission:
    shape = decode_shape(encoded)
    return _as_admission(shape, connector.admit(shape))


def _as_admission(shape: Shape, admitted: Shape | str) -> Admission:
    return Admission(shape, admitted) if isinstance(admitted, str) else Admission(admitted)


class Previews:
    """Keeps the agent from concluding that a shape has no room before the cluster's admission has had its say."""

    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self._previewing = connector if isinstance(connector, PreviewingConnector) else None

    def expect(self, encoded: bytes) -> Admission:
        shape = decode_shape(encoded)
        return _as_admission(
            shape, self._previewing.expect(shape) if self._previewing else self._connector.admit(shape)
        )

    async def unanswered(self, shapes: Iterable[bytes]) -> set[Shape]:
        """Wait a little for previews of these, and return those that still have none."""
        return (
            await self._previewing.preview(map(decode_shape, shapes), _PREVIEW_SECONDS) if self._previewing else set()
        )

    def doubts(self, shapes: Sequence[bytes], demands: Sequence[Demand], sample: Sample, *, gang: bool) -> list[int]:
        """Return the indexes of the demands that have too little room, and to which admission might open nodes."""
        if self._previewing is None:
            return []
        lacking = _slots(demands, sample) < [each.jobs for each in demands] if gang else ~sample.members.any(axis=1)
        return [
            index
            for index in np.flatnonzero(lacking).tolist()
            if demands[index].admitted and self._previewing.is_in_doubt(decode_shape(shapes[index]))
        ]

    def look_into(self, encoded: bytes, *, behind_taints: bool) -> None:
        assert self._previewing is not None
        self._previewing.look_into(decode_shape(encoded), behind_taints=behind_taints)


def explain(pipeline: Pipeline, submitted: Shape, admitted: Admission, nodes: Nodes) -> Diagnosis:
    """Say why nodes cannot take a shape."""
    shape, objection = admitted
    if objection:
        remedy = objection.remedy if isinstance(objection, Objection) else _OVER_CAPACITY
        return Diagnosis([RejectionCount(len(nodes), ruled_out(objection, nodes).reason, remedy)], 0)
    found = diagnose(pipeline.rejections(shape, nodes), nodes)
    plain = replace(submitted, rules=replace(submitted.rules, namespace=shape.rules.namespace))
    if shape == plain:
        return found
    own = {each.reason for each in pipeline.rejections(plain, nodes) if each.nodes.any()}
    return found._replace(counts=[_blame_admission(each, plain, shape, own) for each in found.counts])


def ignoring_taints(demand: Demand) -> Demand:
    return demand._replace(shape=tolerating_all(demand.shape))


def _slots(demands: Sequence[Demand], sample: Sample) -> Ints:
    """Return how many jobs of each shape its nodes would hold."""
    times = start_times(sample.lending)
    requests, _ = request_matrix([each.shape for each in demands], sample.resources, times)
    free, members = sample.room(times), enumerate(sample.members)
    return np.array(
        [count_slots(requests[:, [i]], free[:, row], resources=sample.resources).sum() for i, row in members]
    )


def _blame_admission(count: RejectionCount, plain: Shape, admitted: Shape, own_reasons: set[str]) -> RejectionCount:
    """The usual advice goes by the job as it was submitted, and would mislead where admission is the cause."""
    asked, needed = (dict(each.requests).get(count.resource, 0) for each in (plain, admitted))
    if needed > asked:
        before, after = (format_amount(count.resource, amount) for amount in (asked, needed))
        way = (
            "Wait for other jobs to end, or ask for less"
            if count.largest >= needed
            else "Ask for less, or add a larger node"
        )
        remedy = f"The cluster's admission raises its request of {count.resource} from {before} to {after}. {way}."
        return RejectionCount(count.nodes, f"{count.reason} for the {after} that it needs after admission", remedy)
    if count.resource or count.reason in own_reasons:
        return count
    remedy = "That rule is not the job's: a RuntimeClass, plugin or webhook of the cluster adds it. Ask an operator."
    return count._replace(reason=f"{count.reason} after admission", remedy=remedy)
