"""Picks out of a pool's queue the jobs that wait for nothing but room."""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Set

from berth_core.autoscaling.estimator import Waiting
from berth_core.autoscaling.rules import JobKey
from berth_core.model import decode_shape
from berth_core.queue.backoff import KeyQueue
from berth_core.queue.fair_share import Account, Entry, Rank
from berth_core.queue.job_queue import JobQueue, UserQueue
from berth_core.queue.limits import exceeded

# These bound one evaluation. The jobs beyond them count in later ones.
_NEW_JOBS = 5000
_JOBS_CHECKED_AGAINST_QUOTAS = 50_000


def short_of_room(
    queue: JobQueue,
    parked: Iterable[KeyQueue],
    could_run: Callable[[Waiting], bool],
    settled: Set[JobKey],
    awaiting: Set[JobKey],
) -> list[Waiting]:
    """Return the jobs that await hosts already, and some of those that have not been counted."""
    kinds = {key_queue: job for key_queue in parked if key_queue.user_queues and could_run(job := _example(key_queue))}
    jobs, new = [], 0
    for entry in _within_quotas(queue, kinds):
        job_id, key_queue = entry.job_id, entry.claim.key_queue
        if job_id not in settled and job_id not in queue.not_before:
            jobs.append(kinds[key_queue]._replace(id=job_id))
            new += len(key_queue.key.shape_indexes) * (job_id not in awaiting)
            if new >= _NEW_JOBS:
                break
    return jobs


def _example(key_queue: KeyQueue) -> Waiting:
    shapes = [decode_shape(shape) for shape in key_queue.key.shapes]
    return Waiting(0, tuple(shapes[index] for index in key_queue.key.shape_indexes), key_queue.key.topology_key)


def _within_quotas(queue: JobQueue, key_queues: Mapping[KeyQueue, Waiting]) -> Iterator[Entry[UserQueue]]:
    ranking = queue.ranking
    if not key_queues:
        return
    user_queues: list[UserQueue] = [
        user_queue for key_queue in key_queues for user_queue in key_queue.user_queues.values()
    ]
    limited = {user_queue.account for user_queue in user_queues if user_queue.account.quota}
    if ranking.pool_quota:
        limited = set(ranking.accounts.values())
    for user_queue in user_queues:
        if user_queue.account not in limited:
            yield from (entry for entry in user_queue.heap if ranking.waiting.get(entry.job_id) is entry)
    if not limited:
        return
    # The ranking lets a job that no present node could hold past every quota. Once it has a host, it will count.
    used, pool_used = {account: Counter[str]() for account in limited}, Counter[str]()
    for user_queue, count in Counter(entry.claim for entry in ranking.running.values()).items():
        for usage in (used.get(user_queue.account, Counter()), pool_used):
            usage.update({resource: count * amount for resource, amount in user_queue.amounts.items()})

    def in_rank_order(account: Account) -> Iterator[Rank[UserQueue]]:
        quota = ranking.policy.quotas.of(account.user)
        for entry, ahead in itertools.islice(account.waiting.walk(-1), _JOBS_CHECKED_AGAINST_QUOTAS):
            if entry.claim.key_queue in key_queues or not entry.claim.infeasible:
                if exceeded(quota, used[account], entry.claim.amounts):
                    return
                used[account].update(entry.claim.amounts)
                yield ranking.rank(entry, ahead)

    for rank in itertools.islice(heapq.merge(*map(in_rank_order, limited)), _JOBS_CHECKED_AGAINST_QUOTAS):
        entry = rank.entry
        if exceeded(ranking.policy.quotas.of_pool, pool_used, entry.claim.amounts):
            return
        pool_used.update(entry.claim.amounts)
        if entry.claim.key_queue in key_queues:
            yield entry
