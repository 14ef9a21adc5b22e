"""Reads the gangs of a batch, and says what follows for those that got no nodes."""

from collections.abc import Iterator, Sequence

import numpy as np

from berth_api.v1 import attempt_pb2
from berth_api.v1.decision_pb2 import COVERAGE_ALL, DecideRequest
from berth_core.framework.node_table import Mask
from berth_core.model import Shape
from berth_core.placement.attempts import unplaced_gang
from berth_core.placement.batch_gangs import Gang, GangNeed, fits_as_sampled
from berth_core.placement.cluster_load import Load
from berth_core.placement.decision import Source
from berth_core.placement.pipeline import Pipeline


def gangs_of(batch: attempt_pb2.AttemptBatch) -> list[Gang]:
    if not batch.gangs:
        return []
    place_of, jobs = {job_id: place for place, job_id in enumerate(batch.job_ids)}, batch.demand_indexes[:]
    return [
        Gang(start, GangNeed(tuple(jobs[start : start + each.size]), each.topology_key))
        for each, start in ((each, place_of[each.first_member]) for each in batch.gangs)
    ]


def without_nodes(
    request: DecideRequest,
    pipeline: Pipeline,
    shapes: Sequence[Shape],
    gangs: Sequence[Gang],
    sources: Sequence[Source],
    placed: Mask,
    random: np.random.Generator,
) -> Iterator[tuple[slice, int]]:
    """Return the members of each gang that was not placed, and their outcome."""
    fitting = {gang.need for gang in gangs if placed[gang.start]}

    def fits(need: GangNeed) -> bool:
        total = need.total(shapes).requests
        roomy = [
            source
            for source, each in zip(sources, request.samples, strict=True)
            if not (each.load.capped and Load(each.cluster, dict(each.load.allocatable), 0).lacks(total))
        ]
        return fits_as_sampled(pipeline, shapes, need, roomy, random)

    def judge(need: GangNeed) -> int:
        is_whole = all(request.coverage[shape] == COVERAGE_ALL for shape in need.members) and all(
            each.knows_gangs and (each.details or not need.topology_key) for each in request.samples
        )
        wide = request.batch.demands[need.members[0]].wide
        return unplaced_gang(lambda: need in fitting or fits(need), wide=wide, covered=is_whole)

    kinds = {need: judge(need) for need in {gang.need for gang in gangs if not placed[gang.start]}}
    return ((gang.places, kinds[gang.need]) for gang in gangs if not placed[gang.start])
