"""Writes the jobs and gangs that the queue hands out as the message of one attempt."""

from collections import Counter
from collections.abc import Callable, Sequence

from berth_api.v1.attempt_pb2 import AttemptBatch
from berth_core.queue.job_queue import Batch


def write_jobs(batch: Batch, members_of: Callable[[int], Sequence[int]], message: AttemptBatch) -> dict[int, int]:
    """Return the gang of each job that is a member of one."""
    message.held = has_hold = bool(batch.demands[0].key.holder)
    if not any(demand.key.gang for demand in batch.demands):
        message.job_ids.extend(batch.job_ids)
        message.demand_indexes.extend(batch.demand_indexes)
        for demand in batch.demands:
            message.demands.add(shape=demand.key.shapes[0], count=demand.jobs, wide=demand.wide or has_hold)
        return {}

    demands, indexes_by_key = batch.member_demands()
    job_ids: list[int] = []
    indexes: list[int] = []
    gang_of: dict[int, int] = {}
    for job_id, key_index in zip(batch.job_ids, batch.demand_indexes, strict=True):
        key = batch.demands[key_index].key
        members = members_of(job_id) if key.gang else (job_id,)
        job_ids += members
        indexes += indexes_by_key[key_index]
        if key.gang:
            gang_of.update(dict.fromkeys(members, job_id))
            if has_hold:
                message.gang.id, message.gang.topology_key = job_id, key.topology_key
            else:
                message.gangs.add(id=job_id, topology_key=key.topology_key, first_member=members[0], size=len(members))
    message.job_ids.extend(job_ids)
    message.demand_indexes.extend(indexes)
    counts = Counter(indexes)
    for index, (shape, wide, is_gang) in enumerate(demands):
        message.demands.add(shape=shape, count=counts[index], wide=wide, gang=is_gang and not has_hold)
    return gang_of
