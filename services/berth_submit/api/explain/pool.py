"""Counts a pool's waiting jobs by cause. Jobs that wait alike share one explanation, which is that of `explain`."""

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from berth_api.v1 import submit_pb2 as pb
from berth_core.error_text import describe
from berth_core.errors import NotFoundError
from berth_core.model import JobState
from berth_core.queue.limits import COUNT, WHOLE_POOL
from berth_ledger.jobs.reads import queries, queue_rows, waiting
from berth_ledger.jobs.reads.waiting import Likeness
from berth_ledger.sharing import holds, job_counts, usage
from berth_ledger.sharing.pools import PoolState
from berth_runtime.service import Service
from berth_runtime.turns import Turns
from berth_submit.agents import Agents
from berth_submit.api.authorization import has_rights_of, visible_explanation
from berth_submit.api.explain.job import explain
from berth_submit.reply_size import clipped
from berth_submit.store import Store
from berth_submit.views import plain_text

_COUNTING_SECONDS, _EXPLAINING_SECONDS = 10.0, 3.0
_MOST_SETS = 50_000
_USERS_AT_ONCE = 8
_EXAMPLES = 3
# These hold for every job with the cause, and so anyone may read them. An example has the job's own words.
_WORDS = {
    pb.WAIT_REASON_IN_LINE: ("a node has room, and their turn is coming", "Nothing needs doing."),
    pb.WAIT_REASON_NO_ROOM: (
        "no node can take them",
        'Wait for other jobs to end, ask for less, or add nodes. "berth nodes --sort free" shows the room.',
    ),
    pb.WAIT_REASON_NO_CLUSTER: (
        "no cluster matches their cluster selector",
        'Add such a cluster, or use another selector; "berth clusters" shows the labels.',
    ),
    pb.WAIT_REASON_OUT_OF_CONTACT: (
        "a cluster or a service that they need does not answer",
        'An administrator can find it with "berth clusters", "berth services" and "berth doctor".',
    ),
    pb.WAIT_REASON_DELAYED: (
        "they wait out a delay, after a failed run or because a cluster told them to",
        "Berth tries them again by itself. If a cluster's limit is the cause, free or raise it.",
    ),
    pb.WAIT_REASON_PARALLELISM: (
        "their group has as many members under way as its parallelism allows",
        "They start when the members before them have ended.",
    ),
    pb.WAIT_REASON_QUOTA: (
        "they do not fit their user's quota, or the pool's",
        'Wait for other jobs to end, cancel some, or ask an administrator for "berth quota set".',
    ),
    pb.WAIT_REASON_POOL_CLOSED: (
        "the pool starts no jobs",
        'An administrator can resume it with "berth pools start", once it is in the configuration.',
    ),
    pb.WAIT_REASON_ROOM_KEPT: ("room is kept for them", "They start when other jobs have left that room."),
    pb.WAIT_REASON_DEPENDENCY: ("they wait for other jobs", '"berth graph ID" draws the pipeline of one.'),
    pb.WAIT_REASON_HELD: ("they are held", '"berth release ID" lets one go on.'),
}


class Stretch(NamedTuple):
    """Some jobs in a row that have one cause. It is unspecified for those that have left the queue."""

    first_id: int
    size: int
    why: pb.ExplainJobResponse


@dataclass
class _Set:
    size: int = 0
    ids: list[str] = field(default_factory=list)


class PoolExplainer:
    def __init__(self, service: Service, store: Store, agents: Agents, asking_agents: Turns) -> None:
        self._service = service
        self._store = store
        self._agents = agents
        self._asking_agents = asking_agents
        self._turns = Turns("pools", _USERS_AT_ONCE)  # Each call keeps the id of every waiting job.

    async def explain(self, pool: str) -> pb.ExplainPoolResponse:
        config, ledger = self._service.config, self._store.ledger
        pool = plain_text(pool, "the pool's name", 253) or config.default_pool_name
        if pool not in config.pool_names and not await self._unfinished(pool):
            raise NotFoundError(
                "NO_SUCH_POOL", f"there is no pool {describe(pool)}; use one of: {', '.join(config.pool_names)}"
            )
        async with self._turns.take():
            policy = await ledger.read(queue_rows.policy, pool) if pool in config.pool_names else None
            sets, total = await self._count(pool, is_open=policy is not None and policy.state is PoolState.ACTIVE)
            has_quotas = bool(policy and policy.quotas.records)
            deadline = time.monotonic() + _EXPLAINING_SECONDS
            found: defaultdict[pb.WaitReason.ValueType, list[tuple[str, Stretch]]] = defaultdict(list)
            for likeness, alike in sorted(sets.items(), key=lambda item: -item[1].size):
                if time.monotonic() > deadline:
                    break
                ids = await ledger.in_turn(lambda: _sorted_ids(alike.ids))  # noqa: B023
                may_differ = has_quotas and bool(likeness.shape)
                for stretch in await stretches(ids, self._ask, may_differ, lambda: time.monotonic() > deadline):
                    found[stretch.why.reason].append((likeness.owner, stretch))
        # These have left the queue, or are queued with no cause for a moment, as while their gang restarts.
        total -= sum(each.size for _, each in found.pop(pb.WAIT_REASON_UNSPECIFIED, []) if not each.why.state)
        causes = sorted((_cause(*item) for item in found.items()), key=lambda cause: (-cause.count, cause.reason))
        unexamined = total - sum(cause.count for cause in causes)
        return pb.ExplainPoolResponse(pool=pool, waiting=total, causes=causes, unexamined=unexamined)

    async def _count(self, pool: str, is_open: bool) -> tuple[dict[Likeness, _Set], int]:
        ledger, deadline = self._store.ledger, time.monotonic() + _COUNTING_SECONDS
        holder_ids = list({hold.holder_id for hold in await ledger.read(holds.of_pool, pool)})
        sets: defaultdict[Likeness, _Set] = defaultdict(_Set)
        last: int | None = 0
        total = 0
        while last is not None and len(sets) < _MOST_SETS and time.monotonic() < deadline:
            found, last = await ledger.read(waiting.after, pool, last, holder_ids)
            for likeness, size, ids in found:
                alike = sets[likeness if is_open else likeness._replace(shape=b"", priority=0)]
                alike.size += size
                alike.ids.append(ids)
                total += size
        if last is not None:
            running = (await ledger.read(usage.of_open_runs, [pool])).get(pool)
            total = max(total, await self._unfinished(pool) - (running[WHOLE_POOL][COUNT] if running else 0))
        return sets, total

    async def _unfinished(self, pool: str) -> int:
        return int((await self._store.ledger.read(job_counts.by_pool, WHOLE_POOL))[pool][WHOLE_POOL])

    async def _ask(self, job_id: int) -> pb.ExplainJobResponse:
        async with self._asking_agents.take():
            jobs = await self._store.ledger.read(queries.load_jobs, self._store.templates, [job_id])
            if not jobs or jobs[0].row.state != JobState.QUEUED:
                return pb.ExplainJobResponse()
            return await explain(self._service, self._store, self._agents, jobs[0])


async def stretches(
    ids: Sequence[int],
    ask: Callable[[int], Awaitable[pb.ExplainJobResponse]],
    may_differ: bool,
    is_late: Callable[[], bool],
) -> list[Stretch]:
    """Of jobs that are alike, the first may have started, and the last may be over a quota. Bisect for the changes.

    Once it is late, the jobs that are still in doubt are left out.
    """
    last, answers = len(ids) - 1, {0: await ask(ids[0])}
    if answers[0].reason and not may_differ:
        return [Stretch(ids[0], len(ids), answers[0])]
    if last:
        answers[last] = await ask(ids[last])
    found, spans = [Stretch(ids[0], 1, answers[0])], [(0, last)]
    while spans:
        low, high = spans.pop()
        if answers[low].reason == answers[high].reason:
            found[-1] = found[-1]._replace(size=found[-1].size + high - low)
        elif high - low == 1 or is_late():
            found.append(Stretch(ids[high], 1, answers[high]))
        else:
            middle = (low + high) // 2
            answers[middle] = await ask(ids[middle])
            spans += (middle, high), (low, middle)
    return found


def _sorted_ids(texts: list[str]) -> list[int]:
    ids: list[int] = np.sort(np.concatenate([np.fromstring(text, np.int64, sep=",") for text in texts])).tolist()
    return ids


def _cause(reason: pb.WaitReason.ValueType, found: list[tuple[str, Stretch]]) -> pb.WaitCause:
    summary, remedy = _WORDS[reason]
    cause = pb.WaitCause(reason=reason, count=sum(each.size for _, each in found), summary=summary, remedy=remedy)
    # How many of another user's jobs are alike would tell of their rules, so only the oldest is named.
    own = sorted((each for each in found if has_rights_of(each[0])), key=lambda each: -each[1].size)
    for owner, stretch in own[:_EXAMPLES] or [min(found, key=lambda each: each[1].first_id)]:
        why = visible_explanation(stretch.why, owner)
        cause.examples.add(
            job_id=str(stretch.first_id),
            user=owner,
            count=stretch.size if own else 1,
            summary=clipped(why.summary),
            remedy=clipped(why.remedy),
        )
    return cause
