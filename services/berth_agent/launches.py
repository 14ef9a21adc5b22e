"""Reads a request to reserve into launches, and finds the gangs among launches."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from berth_api.v1.cluster_agent_pb2 import GangRuns, ReserveRequest
from berth_connectors.interface import GangPlace, Launch, RunFacts, RunTemplate

T = TypeVar("T")


def read_launches(
    request: ReserveRequest, templates: Sequence[RunTemplate], stem: str
) -> tuple[list[Launch], list[int]]:
    """Return the single runs and the gangs' members in rank order, and the index of each one's template."""

    def read(runs: ReserveRequest | GangRuns) -> list[Launch]:
        gang_id, size = runs.gang_id, len(runs.job_ids)
        places = [GangPlace(gang_id, rank, size) for rank in range(size)] if gang_id else [None] * size
        indexes = runs.completion_indexes or [-1] * size
        launches = [
            Launch(f"{job_id}-{stem}", job_id, name, node, templates[template], index, place)
            for job_id, name, node, template, index, place in zip(
                runs.job_ids, runs.job_names, runs.nodes, runs.template_indexes, indexes, places, strict=True
            )
        ]
        if not (runs.run_numbers or runs.group_sizes):
            return launches
        numbers, sizes = runs.run_numbers or [1] * size, runs.group_sizes or [0] * size
        facts = map(RunFacts, numbers, sizes, runs.group_deadlines or [0.0] * size)
        return [Launch._make((*launch[:-1], each)) for launch, each in zip(launches, facts, strict=True)]

    singles, own_templates = read(request), request.template_indexes[:]
    launches: list[Launch] = []
    template_indexes: list[int] = []
    done = 0
    for gang in request.gangs:
        launches += singles[done : gang.runs_ahead] + read(gang)
        template_indexes += own_templates[done : gang.runs_ahead] + gang.template_indexes[:]
        done = gang.runs_ahead
    return launches + singles[done:], template_indexes + own_templates[done:]


def gangs_among(launches: Sequence[Launch]) -> list[range]:
    """Return the indexes of each gang's members."""
    return [range(i, i + gang.size) for i, each in enumerate(launches) if (gang := each.gang) and not gang.rank]


def shared_by_gangs(by_index: Mapping[int, T], launches: Sequence[Launch]) -> dict[int, T]:
    """Give every member of a gang what the first of them that has anything has."""
    shared: dict[int, T] = {}
    for index, value in by_index.items():
        if index not in shared:
            gang = launches[index].gang
            shared |= dict.fromkeys(range(index - gang.rank, index - gang.rank + gang.size) if gang else [index], value)
    return shared
