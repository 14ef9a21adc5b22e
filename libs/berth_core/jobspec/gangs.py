"""Finds the gangs of one submission, and checks that each is complete and of one mind."""

from collections.abc import Callable
from functools import partial

from berth_core.error_text import describe
from berth_core.errors import InputError
from berth_core.jobspec.annotations import (
    AT_MOST_ONCE,
    CONDITIONS,
    GANG,
    GANG_SIZE,
    GANG_TOPOLOGY,
    HOLD,
    INPUTS,
    POOL,
    PRIORITY,
    RETRIES,
)
from berth_core.jobspec.pod import Job
from berth_core.model import GroupPolicy

_UNNAMED = "true"  # Marks a Job, and may mark several.


def _waited_for(key: str, job: Job) -> str | None:
    if job.waits and key == INPUTS:
        return ",".join(sorted(map("=".join, job.waits.inputs.items()))) or None
    return ",".join(sorted(job.waits.after.get(key, ()))) or None if job.waits else None


_SHARED: dict[str, Callable[[Job], object]] = {
    GANG_SIZE: lambda job: job.gang and job.gang.size,
    GANG_TOPOLOGY: lambda job: job.gang and job.gang.topology_key,
    POOL: lambda job: job.template.shape.rules.pool,
    PRIORITY: lambda job: job.template.priority,
    RETRIES: lambda job: job.template.retries,
    AT_MOST_ONCE: lambda job: job.template.at_most_once,
    HOLD: lambda job: job.held,
    **{key: partial(_waited_for, key) for key in (*CONDITIONS, INPUTS)},
    "metadata.namespace": lambda job: job.template.shape.rules.namespace,
}


class GangCollector:
    def __init__(self) -> None:
        self.pods: dict[str, list[Job]] = {}  # By the gang's name, and then by rank.
        self._whole_jobs: set[str] = set()

    def add(self, job: Job) -> GroupPolicy | None:
        """Note a Pod or a Job that is marked as a gang. Return the gang's policy, unless an earlier Pod began it."""
        assert job.gang
        name, size, topology_key = job.gang
        if (name in self._whole_jobs or (job.policy and name in self.pods)) and name != _UNNAMED:
            raise InputError(
                f"a Job is a whole gang, so nothing else can join {describe(name)}; "
                f"give each Job its own {GANG}, or write all the members as Pods"
            )
        if job.policy:
            self._whole_jobs.add(name)
            return job.policy
        subject = f"the Pod {describe(job.name)} of the gang {describe(name)}"
        if size is None:
            raise InputError(f"{subject} has no {GANG_SIZE}; add that annotation, with the number of the gang's Pods")
        members = self.pods.setdefault(name, [])
        members.append(job)
        for setting, read in _SHARED.items():
            if (own := read(job)) != (first := read(members[0])):
                raise InputError(
                    f"{subject} has {setting} {describe(own)}, and its first Pod has {describe(first)}; "
                    "make them the same in all its Pods"
                )
        if len(members) > size:
            raise InputError(f"{subject} is one more than its {GANG_SIZE} of {size:,}; raise that, or remove a Pod")
        return GroupPolicy(size, size, gang=True, topology_key=topology_key) if len(members) == 1 else None

    def check_complete(self) -> None:
        for name, members in self.pods.items():
            if (mark := members[0].gang) and len(members) != mark.size:
                raise InputError(
                    f"the gang {describe(name)} has a {GANG_SIZE} of {mark.size:,}, and this submission holds "
                    f"{len(members):,} of its Pods; submit them all together, or correct the size"
                )
