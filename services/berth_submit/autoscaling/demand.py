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
    kinds = {line: job for line in parked if line.lanes and could_run(job := _example(line))}
    jobs, new = [], 0
    for _, job_id, lane in _within_quotas(queue, kinds):
        if job_id not in settled and job_id not in queue.not_before:
            jobs.append(kinds[lane.line]._replace(id=job_id))
            new += len(lane.line.need.shape_indexes) * (job_id not in awaiting)
            if new >= _NEW_JOBS:
                break
    return jobs


def _example(line: KeyQueue) -> Waiting:
    shapes = [decode_shape(shape) for shape in line.need.shapes]
    return Waiting(0, tuple(shapes[index] for index in line.need.shape_indexes), line.need.topology_key)


def _within_quotas(queue: JobQueue, lines: Mapping[KeyQueue, Waiting]) -> Iterator[Entry[UserQueue]]:
    ranking = queue.ranking
    if not lines:
        return
    lanes: list[UserQueue] = [lane for line in lines for lane in line.lanes.values()]
    limited = {lane.account for lane in lanes if lane.account.quota}
    if ranking.pool_quota:
        limited = set(ranking.accounts.values())
    for lane in lanes:
        if lane.account not in limited:
            yield from (entry for entry in lane.heap if ranking.waiting.get(entry[1]) is entry)
    if not limited:
        return
    # The ranking lets a job that no present node could hold past every quota. Once it has a host, it will count.
    used, pool_used = {account: Counter[str]() for account in limited}, Counter[str]()
    for lane, count in Counter(entry[2] for entry in ranking.running.values()).items():
        for tally in (used.get(lane.account, Counter()), pool_used):
            tally.update({resource: count * amount for resource, amount in lane.amounts.items()})

    def in_turn(account: Account) -> Iterator[tuple[Rank, Entry[UserQueue]]]:
        quota = ranking.policy.quotas.of(account.user)
        for entry, ahead in itertools.islice(account.waiting.walk(-1), _JOBS_CHECKED_AGAINST_QUOTAS):
            if entry[2].line in lines or not entry[2].infeasible:
                if exceeded(quota, used[account], entry[2].amounts):
                    return
                used[account].update(entry[2].amounts)
                yield ranking.rank(entry, ahead), entry

    for _, entry in itertools.islice(heapq.merge(*map(in_turn, limited)), _JOBS_CHECKED_AGAINST_QUOTAS):
        if exceeded(ranking.policy.quotas.of_pool, pool_used, entry[2].amounts):
            return
        pool_used.update(entry[2].amounts)
        if entry[2].line in lines:
            yield entry
