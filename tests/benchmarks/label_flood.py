"""Fills a mesh with waiting jobs or gangs that differ only in a label which no rule selects."""

from berth.replay.private_mesh import PrivateMesh
from berth_api.v1.job_pb2 import GroupSpec, JobSpec, JobTemplate
from berth_api.v1.submit_pb2 import SubmitJobsRequest
from tests.benchmarks import plain_fleet

COUNT = 1000


def flood(
    mesh: PrivateMesh, user: str, *, gang_size: int = 0, count: int = COUNT, cpus: int = plain_fleet.NODE_CPUS + 1
) -> list[str]:
    """Return the ids. By default a job asks for more CPUs than a node of `plain_fleet` has, so that it waits."""
    jobs = [
        JobSpec(
            template=JobTemplate(command=["work"], requests={"cpu": str(cpus)}, labels={"trial": f"{user}-{number}"}),
            group=GroupSpec(gang=True, completions=gang_size) if gang_size else None,
        )
        for number in range(count)
    ]
    return plain_fleet.submit(mesh, [SubmitJobsRequest(jobs=jobs)], user)
