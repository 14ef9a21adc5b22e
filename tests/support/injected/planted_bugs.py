"""Bugs that are laid on Berth's services from outside, for the chaos checker to find.

Each takes the place of one function, and is given that function before the caller's arguments.
"""

import asyncio
import functools
import math
import pkgutil
from typing import NamedTuple

from berth_api.v1 import cluster_agent_pb2
from berth_core.errors import UnavailableError
from berth_core.framework.gpu_shares import share_rows
from berth_core.lifecycle.dependencies import DependencyKind, Verdict
from berth_core.model import NO_SLOT, EndReason
from berth_ledger.clusters import WHOLE_CLUSTER
from berth_ledger.db.schema import BLOCKED, Waits
from berth_ledger.files.checkpoints import Checkpoint
from berth_ledger.jobs import runs


class Bug(NamedTuple):
    services: tuple
    target: str
    flawed: object

    def find(self):
        """Return what has the target, its name there, and the target. Raises if Berth has renamed any of it."""
        path, _, name = self.target.rpartition(".")
        owner = pkgutil.resolve_name(path)
        return owner, name, getattr(owner, name)


BUGS = {}


def plant(name, service):
    bug = BUGS[name]
    if service in bug.services:
        owner, attribute, real = bug.find()
        setattr(owner, attribute, functools.wraps(real)(lambda *args, **kwargs: bug.flawed(real, *args, **kwargs)))


def _instead_of(target, *services):
    def register(flawed):
        BUGS[flawed.__name__] = Bug(services, target, flawed)
        return flawed

    return register


@_instead_of("berth_commit.agents.Agents.commit", "commit")
async def timeout_is_a_conflict(commit, agents, cluster, request):
    try:
        return await commit(agents, cluster, request)
    except UnavailableError:
        reply = cluster_agent_pb2.CommitResponse()
        reply.reports.add(phase=cluster_agent_pb2.RUN_PHASE_GONE, job_ids=request.job_ids, uids=request.uids)
        return reply


_writes = []  # The loop does not keep a task alive.


@_instead_of("berth_ledger.db.database.Ledger.write", "submit")
async def acknowledged_before_the_write(write, ledger, work, *args, **kwargs):
    if getattr(work, "func", work) is not pkgutil.resolve_name("berth_submit.intake.submit._submit_for_user"):
        return await write(ledger, work, *args, **kwargs)
    last = await ledger.read(lambda transaction: transaction.value("SELECT value FROM counters WHERE name = 'job'"))
    _writes.append(asyncio.create_task(write(ledger, work, *args, **kwargs)))
    return range(last + 1, last + 1 + len(args[0].names))


@_instead_of("berth_core.cache.node_cache.NodeCache.slot_of", "agent")
def every_share_gets_the_first_slot(slot_of, cache, key):
    return NO_SLOT if slot_of(cache, key) == NO_SLOT else 0


@_instead_of("berth_connectors.simulated.devices.Devices.give_back", "agent")
def the_first_share_to_end_frees_the_gpu(give_back, devices, node, slot, numbers):
    give_back(devices, node, NO_SLOT, numbers)


@_instead_of("berth_core.cache.node_cache.in_slots", "agent")
def shares_take_no_room(in_slots, resources, requests, slots):
    amounts = in_slots(resources, requests, slots)
    if rows := share_rows(resources):
        rows.blocks(amounts)[:, rows.share :] = 0
    return amounts


@_instead_of("berth_ledger.jobs.runs.unsettled_runs", "commit")
def a_cancel_stops_the_whole_cluster(unsettled_runs, transaction, cluster, age):
    found = unsettled_runs(transaction, cluster, age)
    if not any(run.stop_reason for run in found):
        return found
    return [run._replace(stop_reason=EndReason.CANCELLED) for run in runs.open_runs(transaction, cluster)]


@_instead_of("berth_ledger.db.accounts.rates", "commit")
def a_share_is_charged_as_a_whole_gpu(rates, transaction, template_ids):
    return {key: rate._replace(gpus=math.ceil(rate.gpus)) for key, rate in rates(transaction, template_ids).items()}


_VERDICT = "berth_ledger.jobs.dependencies.conditions.verdict"


@_instead_of(_VERDICT, "submit", "commit")
def the_last_job_is_not_waited_for(verdict, kind, unfinished, failed, cancelled):
    return verdict(kind, max(unfinished - 1, 0), failed, cancelled)


@_instead_of(_VERDICT, "submit", "commit")
def a_cancel_counts_as_success(verdict, kind, unfinished, failed, cancelled):
    return verdict(kind, unfinished, failed, 0)


@_instead_of(_VERDICT, "submit", "commit")
def a_failure_is_not_waited_for(verdict, kind, unfinished, failed, cancelled):
    if kind == DependencyKind.FAILURE and not failed:
        return Verdict.IMPOSSIBLE
    return verdict(kind, unfinished, failed, cancelled)


@_instead_of("berth_ledger.jobs.dependencies.conditions.count", "commit")
def an_end_releases_nobody(count, *args):
    count(*args)
    return set()


@_instead_of("berth_ledger.jobs.dependencies.gates.set_waits", "commit")
def a_met_condition_releases_a_held_job(set_waits, transaction, changes):
    return set_waits(
        transaction, [(job, waits if waits & Waits.WAITING else waits & ~BLOCKED) for job, waits in changes]
    )


@_instead_of("berth_core.cache.timetable.Timetable.lending", "agent")
def held_room_is_lent_for_too_long(lending, *args, **kwargs):
    loan = lending(*args, **kwargs)
    return loan and loan._replace(seconds=loan.seconds * 60)


@_instead_of("berth_ledger.files.checkpoints.before_run", "submit")
def a_retry_gets_no_checkpoint(before_run, *args):
    return Checkpoint("", 0, before_run(*args).last_started)


@_instead_of("berth_ledger.clusters.cordons", "commit")
def only_whole_clusters_are_cordoned(cordons, transaction, cluster):
    return cordons(transaction, cluster) & {WHOLE_CLUSTER}


@_instead_of("berth_ledger.jobs.runs.may_have_started", "submit")
def a_run_that_is_given_up_never_started(may_have_started, reason, reached):
    return reason is not EndReason.GIVEN_UP and may_have_started(reason, reached)


@_instead_of("berth_ledger.jobs.runs.give_up", "submit")
def a_run_that_is_given_up_is_forgotten(give_up, transaction, *args, **kwargs):
    count = give_up(transaction, *args, **kwargs)
    transaction.execute("DELETE FROM given_up")
    return count
