"""Deadlines, cancels that were cut short, retention and the index. Every Submit does this, and the first acts."""

import asyncio
import time
from collections.abc import Callable, Sized

from berth_ledger.db import blocks
from berth_ledger.db.database import Ledger, Transaction
from berth_ledger.events import event_log
from berth_ledger.jobs import cancels, groups, retention
from berth_ledger.sharing import past_usage
from berth_runtime.config.schema import Config, Retention
from berth_runtime.tasks import keep_running, until_first_ends

_CHECK_SECONDS = 1.0
_LONGEST_PRUNING_PAUSE = 60.0
_LONGEST_SWEEP_PAUSE = 3600.0
_TEMPLATES_AT_ONCE = 1000
_INDEXING_PAUSE = 5.0
_BLOCKS_AT_ONCE = 8


async def keep_house(config: Config, ledger: Ledger) -> None:
    await until_first_ends(
        keep_running("enforcing deadlines", lambda: _enforce_deadlines(ledger)),
        keep_running("finishing cancels", lambda: _finish_cancels(ledger)),
        keep_running("retention", lambda: _retain(ledger, config.retention)),
        keep_running("indexing jobs", lambda: _keep_index(ledger)),
    )


async def _enforce_deadlines(ledger: Ledger) -> None:
    while True:
        if await ledger.read(groups.overdue):
            await ledger.write(groups.enforce_deadlines)
        await asyncio.sleep(_CHECK_SECONDS)


async def _finish_cancels(ledger: Ledger) -> None:
    while True:
        for group_id in await ledger.read(cancels.unfinished):  # Their callers may have left.
            while await ledger.write_piece(cancels.go_on, group_id):
                pass
        await asyncio.sleep(_CHECK_SECONDS)


async def _keep_index(ledger: Ledger) -> None:
    while True:
        await asyncio.sleep(_INDEXING_PAUSE)
        await index_jobs(ledger)


async def index_jobs(ledger: Ledger) -> None:
    """Summarise the blocks that have not changed since the last round marked them, and mark the others."""
    found = await ledger.read(blocks.survey)
    for start in range(0, len(found.marked), _BLOCKS_AT_ONCE):
        summaries = [
            (block, marked_at, summary)
            for block, marked_at in found.marked[start : start + _BLOCKS_AT_ONCE]
            if (summary := await ledger.read(blocks.summarise, block))
        ]
        await ledger.write_piece(blocks.store, summaries)
    if found.unmarked or found.emptied:
        await ledger.write(blocks.mark, found)


async def _retain(ledger: Ledger, kept: Retention) -> None:
    pause = min(max(min(kept.job_seconds, kept.event_seconds) / 4, 0.1), _LONGEST_PRUNING_PAUSE)
    sweep_pause = min(kept.job_seconds, _LONGEST_SWEEP_PAUSE)
    swept_at = time.monotonic()
    while True:
        await asyncio.sleep(pause)
        await prune(ledger, kept)
        if time.monotonic() - swept_at >= sweep_pause:
            await sweep(ledger, kept)
            swept_at = time.monotonic()


async def prune(ledger: Ledger, kept: Retention) -> None:
    """Remove old jobs, plans and events. Plans are few and indexes find the rest, so this is cheap."""
    await _remove_all(ledger, retention.old_jobs, retention.remove_jobs, kept.job_seconds)
    while await ledger.read(retention.expired_members):
        await ledger.write_piece(retention.remove_expired_members)
    await _remove_all(ledger, retention.old_plans, retention.remove_plans, kept.job_seconds)
    await _remove_all(ledger, retention.old_events, retention.remove_events, kept.event_seconds)


async def _remove_all(
    ledger: Ledger,
    find: Callable[[Transaction, float], Sized],
    remove: Callable[[Transaction, float], None],
    seconds: float,
) -> None:
    began = time.monotonic()
    # What grows old meanwhile waits for the next round, or a busy ledger would keep this one going for ever.
    while await ledger.read(find, seconds + time.monotonic() - began):
        await ledger.write_piece(remove, seconds)


async def sweep(ledger: Ledger, kept: Retention) -> None:
    """Remove the past usage, request ids and templates that no job needs. An index would slow every submission."""
    for pool, users in (await ledger.read(past_usage.faded)).items():
        await ledger.write(past_usage.remove_faded, pool, users)
    after: retention.RequestKey | None = ("", "")
    while after:
        spent, after = await ledger.read(retention.spent_requests, kept.job_seconds, after)
        if spent:
            await ledger.write(retention.remove_requests, kept.job_seconds, spent)
    last = 0
    while templates := await ledger.read(retention.templates_after, last):
        await _remove_unused(ledger, set(templates))
        last = templates[-1]


async def _remove_unused(ledger: Ledger, templates: set[int]) -> None:
    last_job, more, began = 0, True, await ledger.read(event_log.latest)
    while more and templates:
        used, last_job, more = await ledger.read(retention.templates_in_use, last_job)
        templates -= used
    unused = list(templates)
    for start in range(0, len(unused), _TEMPLATES_AT_ONCE):
        await ledger.write(retention.remove_templates, unused[start : start + _TEMPLATES_AT_ONCE], last_job, began)
