"""What jobs wait for, as `get` and `graph` show it. Only their owner and administrators may see any of it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import cast

from berth_api.v1 import job_pb2, submit_pb2
from berth_ledger.db.database import Transaction
from berth_ledger.jobs.dependencies import members, reads
from berth_ledger.jobs.dependencies.reads import Edge
from berth_ledger.jobs.reads import queries
from berth_ledger.jobs.templates import TemplateCache
from berth_runtime.turns import paced
from berth_submit.views import write_job

MAX_GRAPH_JOBS = 500
MAX_GRAPH_EDGES = 5000
_MAX_AWAITED_SHOWN = 1000
_MOST_EDGES_READ = 4 * MAX_GRAPH_EDGES  # Each is met from both ends, and many to a group's members are drawn as one.


def write_waits(transaction: Transaction, job_id: int) -> job_pb2.JobDetails:
    """Return the part of a job's or a group's details that its template does not have."""
    edges = reads.upstream(transaction, [job_id], _MAX_AWAITED_SHOWN + 1)
    return job_pb2.JobDetails(
        dependencies=_conditions(edges[:_MAX_AWAITED_SHOWN]),
        dependencies_truncated=len(edges) > _MAX_AWAITED_SHOWN,
    )


def write_graph(transaction: Transaction, templates: TemplateCache, job_id: int) -> submit_pb2.GetJobGraphResponse:
    ids, edges, truncated = _nearest(transaction, job_id)
    into = defaultdict(list)
    for edge in sorted(edges):
        into[edge.job_id].append(edge)
    response = submit_pb2.GetJobGraphResponse(truncated=truncated)
    for stored in paced(queries.load_jobs(transaction, templates, list(ids))):
        job = write_job(stored)
        box = response.jobs.add(id=job.id, name=job.name, state=job.state, waiting=job.waiting, held=job.held)
        box.dependencies.extend(_conditions(into[stored.row.id]))
        if stored.members:
            box.group.CopyFrom(job.group)
            box.group.ClearField("first_failure")
    return response


def _nearest(transaction: Transaction, job_id: int) -> tuple[set[int], set[Edge], bool]:
    """Search outwards in both directions, with a group in place of its members. Say whether anything is left out."""
    frontier = list(members.wholes(transaction, [job_id]).values())
    ids, edges, truncated, budget = set(frontier), set[Edge](), False, _MOST_EDGES_READ
    while frontier and budget > 0:
        found = []
        for read in (reads.upstream, reads.downstream):
            found += (some := read(transaction, frontier, MAX_GRAPH_EDGES + 1))
            truncated |= len(some) > MAX_GRAPH_EDGES
        budget -= len(found)
        wholes, frontier = members.wholes(transaction, list({edge.upstream_id for edge in found})), []
        for edge in paced(found):
            if edge.upstream_id not in wholes:  # It is no longer kept.
                continue
            drawn = edge._replace(upstream_id=wholes[edge.upstream_id])
            new = {drawn.upstream_id, drawn.job_id} - ids
            if len(ids) + len(new) > MAX_GRAPH_JOBS or (len(edges) == MAX_GRAPH_EDGES and drawn not in edges):
                truncated = True
            else:
                edges.add(drawn)
                ids |= new
                frontier += new
    return ids, edges, truncated or bool(frontier)


def _conditions(edges: Iterable[Edge]) -> list[job_pb2.Dependency]:
    by_kind = defaultdict(list)
    for edge in edges:
        by_kind[cast(job_pb2.DependencyKind.ValueType, int(edge.kind))].append(str(edge.upstream_id))
    return [job_pb2.Dependency(kind=kind, jobs=jobs) for kind, jobs in sorted(by_kind.items())]
