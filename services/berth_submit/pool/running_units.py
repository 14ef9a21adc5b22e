"""Reads a pool's running jobs and gangs as preemption sees them."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from berth_core.jobspec.files import files_of
from berth_core.model import decode_shape
from berth_core.queue.limits import charge_of
from berth_core.queue.preemption import JobUnit
from berth_ledger.jobs.reads import queue_rows
from berth_ledger.jobs.reads.queue_rows import LiveRun
from berth_ledger.jobs.templates import StoredTemplate
from berth_submit.store import Store

_PER_TURN = 2000  # After so many runs or templates, the rest of the process gets its turn.


class Running(NamedTuple):
    units: list[JobUnit]  # Less those that are leaving.
    runs: defaultdict[int, list[LiveRun]]  # By unit.
    leaving: defaultdict[str, list[str]]  # The UIDs of those that are being stopped, by cluster.


async def read_running(store: Store, pool: str, sort_key: Callable[[int, str, StoredTemplate], Any]) -> Running:
    runs, templates = await store.ledger.read(queue_rows.live_runs, store.templates, pool)
    charges, saving = {}, set()
    for count, (key, template) in enumerate(templates.items(), 1):
        if not count % _PER_TURN:
            await asyncio.sleep(0)
        charges[key] = dict(charge_of(decode_shape(template.shape)))
        if (files := files_of(template.pod)) and files.checkpoint:
            saving.add(key)
    found = Running([], defaultdict(list), defaultdict(list))
    for run in runs:
        found.runs[run.unit_id].append(run)
    stopping = {run.unit_id for run in runs if run.stopping}
    for count, (unit_id, members) in enumerate(found.runs.items(), 1):
        if not count % _PER_TURN:
            await asyncio.sleep(0)
        first = members[0]
        if unit_id in stopping:
            found.leaving[first.cluster] += [run.uid for run in members]
            continue
        amounts, template = charges[first.template_id], templates[first.template_id]
        began, checkpoints = first.began_at, first.template_id in saving
        if len(members) > 1:
            amounts = sum((Counter(charges[run.template_id]) for run in members), Counter())
            began = max(run.began_at for run in members)
            checkpoints = all(run.template_id in saving for run in members)
        place = sort_key(unit_id, first.owner, template), first.recorded_at, unit_id
        evictable = not template.at_most_once
        found.units.append(
            JobUnit(*place, first.owner, amounts, evictable, first.cluster, first.node, began, checkpoints)
        )
    return found
