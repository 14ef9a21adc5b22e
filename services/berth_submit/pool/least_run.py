"""Finds out whether the pool's least run time is all that keeps preemption from making room for a job."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from berth_api.v1.cluster_agent_pb2 import ROOM_QUESTION_PREEMPT, FindRoomRequest
from berth_core.framework.interface import QueuedJob
from berth_core.model import decode_shape
from berth_core.queue.backoff import SchedulingKey
from berth_core.queue.fair_share import Policy
from berth_core.queue.limits import charge_of
from berth_core.queue.preemption import JobUnit, Round
from berth_ledger.jobs.reads import queue_rows
from berth_ledger.jobs.reads.queries import StoredJob
from berth_ledger.jobs.templates import StoredTemplate
from berth_runtime.config.schema import Pool
from berth_runtime.plugin_loader import Plugins
from berth_runtime.service import Service
from berth_submit.pool.dry_run_client import DryRunClient, write_pending
from berth_submit.pool.running_units import read_running
from berth_submit.pool.victim_search import VictimSearch
from berth_submit.store import Store


async def seconds_until_victims(
    service: Service, store: Store, pool: Pool, job: StoredJob, key: SchedulingKey, job_ids: Sequence[int]
) -> int:
    """Return how soon enough runs will have had their least run time. 0 if they have, or if that would not help."""
    assert pool.preemption is not None
    settings, plugins = pool.preemption, Plugins(service.config.for_pool(pool.name))
    sort = plugins.sort()

    def sort_key(job_id: int, owner: str, template: StoredTemplate) -> Any:
        return sort.sort_key(QueuedJob(job_id, template.priority, owner, decode_shape(template.shape)))

    running, now = await read_running(store, pool.name, sort_key), time.time()
    if all(unit.began + settings.min_run_seconds <= now for unit in running.units):
        return 0
    _, shares, quotas = await store.ledger.read(queue_rows.policy, pool.name)
    limits = Policy(shares, quotas, dru_mode=pool.dru_mode), settings.safe_dru_threshold, settings.min_dru_diff
    state = await asyncio.to_thread(Round, *limits, running.units, now)
    counts, row = Counter(key.shape_indexes), job.row
    amounts = sum((charge_of(decode_shape(key.shapes[at]), count) for at, count in counts.items()), Counter[str]())
    unit = JobUnit(sort_key(row.id, row.owner, job.template), math.inf, row.id, row.owner, amounts)
    seekers = [write_pending(key, job_ids)]

    def question(cluster: str) -> FindRoomRequest:
        return FindRoomRequest(question=ROOM_QUESTION_PREEMPT, seekers=seekers, leaving_uids=running.leaving[cluster])

    search = VictimSearch(state, running.runs, DryRunClient(service, plugins, pool.name))
    options = await search.longest_running(unit, question)
    began = min((max((each.unit.began for each in option.victims), default=0) for option in options), default=0)
    return max(math.ceil(began + settings.min_run_seconds - now), 0) if began else 0
