"""Says why a job or a gang waits in its pool's queue: the pool, a quota, or the fleet as it is now."""

import asyncio
from collections.abc import Sequence

from berth_api.v1 import submit_pb2 as pb
from berth_api.v1.cluster_agent_pb2 import ROOM_QUESTION_PREEMPT, FindRoomRequest
from berth_api.v1.sampler_pb2 import Excess, ExplainShapeRequest, GetStandingRequest, Standing
from berth_api.v1.sampler_pb2_grpc import SamplerServiceStub
from berth_core.errors import UnavailableError
from berth_core.model import GPU, GPU_SHARE, decode_shape
from berth_core.placement import diagnosis
from berth_core.placement.holds import KEPT_FOR
from berth_core.plugins.resources_fit import resource_noun
from berth_core.queue.backoff import SchedulingKey
from berth_core.queue.limits import COUNT
from berth_core.syntax.quantities import format_amount
from berth_ledger import leases
from berth_ledger.jobs.reads import queue_rows
from berth_ledger.jobs.reads.queries import JobRow, StoredJob
from berth_ledger.jobs.reads.queue_rows import WaitingGang
from berth_ledger.sharing import holds, pools
from berth_ledger.sharing.holds import Hold, HoldKind
from berth_ledger.sharing.pools import PoolState
from berth_runtime.config.schema import Pool
from berth_runtime.plugin_loader import Plugins
from berth_runtime.proto_codec import read_rejections, write_rejections
from berth_runtime.service import Service
from berth_submit import invited
from berth_submit.api.explain.preemption import say_victims_are_too_young, say_why_none_is_evicted
from berth_submit.api.explain.stuck import say_nobody_follows, say_what_is_stuck
from berth_submit.pool.dry_run_client import DryRunClient, write_pending
from berth_submit.pool.least_run import seconds_until_victims
from berth_submit.pool.queue_cache import scheduling_key_of
from berth_submit.store import Store

_ANSWER_SECONDS = 10.0
_STANDING_SECONDS = 4.0
_SHAPES_ASKED = 8
_NODES_NAMED = 4
_GANG_TOO_LARGE = "Not even an empty cluster could hold it. Make the gang smaller, or add nodes."
_CHECK_THE_AGENT = 'Check that the agent runs and can be reached; "berth clusters" shows which are in contact.'


async def explain_wait(service: Service, store: Store, job: StoredJob) -> pb.ExplainJobResponse:
    row = job.row
    if row.pool not in service.config.pool_names:
        summary = f'its pool "{row.pool}" is no longer in the configuration'
        remedy = "Put that pool back, or cancel the job."
        return pb.ExplainJobResponse(reason=pb.WAIT_REASON_POOL_CLOSED, summary=summary, remedy=remedy)
    position, state, kept = await asyncio.gather(
        _queue_position(service, row),
        store.ledger.read(pools.state, row.pool),
        store.ledger.read(holds.of_pool, row.pool),
    )
    kept = [hold for hold in kept if hold.holder_id == row.id]
    if state is not PoolState.ACTIVE:
        summary = f'the pool "{row.pool}" is {state.name.lower()}'
        remedy = f'An administrator can resume it with "berth pools start {row.pool}".'
        response = pb.ExplainJobResponse(reason=pb.WAIT_REASON_POOL_CLOSED, summary=summary, remedy=remedy)
    elif isinstance(position, UnavailableError):
        response = _no_sampler(position)
    elif position.HasField("excess"):
        response = _over_quota(row, position.excess)
    else:
        holder_ids = [hold.job_id for hold in kept]
        if job.members is None:
            response, _ = await _ask_fleet(service, store, job.template.shape, holder_ids)
        else:
            response = await _ask_fleet_for_gang(service, store, job, holder_ids)
        say_what_is_stuck(response, position, row.pool)
        pool = next(pool for pool in service.config.all_pools if pool.name == row.pool)
        lacks_room = response.reason == pb.WAIT_REASON_NO_ROOM
        may_preempt = lacks_room and position.place and pool.preemption
        protected = await _least_run_left(service, store, pool, job, position.place, kept) if may_preempt else 0
        if kept and lacks_room:
            _say_room_is_kept(response, kept)
            if await store.ledger.read(leases.has_lapsed, "cluster", kept[0].cluster):
                say_nobody_follows(response, kept[0].cluster)
        elif may_preempt and not protected and await _waits_for_runs(service, store, job, response):
            await say_why_none_is_evicted(response, store.ledger, pool, row.owner, position)
        if protected:
            say_victims_are_too_young(response, pool, protected)
        if service.config.autoscaling and not response.fitting_nodes:
            from berth_submit.autoscaling.messages import requests_for

            response.summary = "; ".join([response.summary, *await requests_for(service.config, store.ledger, row.id)])
    if isinstance(position, Standing) and position.place:
        response.place = position.place
        response.summary += f'; it is number {position.place:,} of {position.waiting:,} in the pool "{row.pool}"'
        response.summary += f", with a DRU of {position.dru:.2f}" if position.dru else ""
        response.summary += f", of which {position.past_dru:.2f} is past usage" if position.past_dru else ""
    return response


async def _queue_position(service: Service, row: JobRow) -> Standing | UnavailableError:
    question = GetStandingRequest(pool=row.pool, job_id=row.id)
    try:
        answer = await service.channels.ask_any(
            "Sampler",
            service.discovery.samplers.now,
            lambda channel: SamplerServiceStub(channel).GetStanding(question, timeout=_STANDING_SECONDS),
        )
    except UnavailableError as error:
        return error
    return answer.standing


def _no_sampler(error: UnavailableError) -> pb.ExplainJobResponse:
    remedy = "Start or resume that service, or read its log. The job is kept."
    return pb.ExplainJobResponse(reason=pb.WAIT_REASON_OUT_OF_CONTACT, summary=str(error), remedy=remedy)


async def _least_run_left(
    service: Service, store: Store, pool: Pool, job: StoredJob, place: int, kept: Sequence[Hold]
) -> int:
    settings = pool.preemption
    if not settings or not settings.min_run_seconds or place > settings.max_preemption:
        return 0
    if kept and kept[0].kind != HoldKind.PASSED_OVER:  # Its room has been made.
        return 0
    key, gang = (SchedulingKey((job.template.shape,)), None) if job.members is None else await _gang_key(store, job)
    return await seconds_until_victims(service, store, pool, job, key, gang.members if gang else [job.row.id])


async def _waits_for_runs(service: Service, store: Store, job: StoredJob, response: pb.ExplainJobResponse) -> bool:
    """Say whether the job lacks only room that Berth's own runs hold, and that is not kept for another."""
    short = job.members is not None or any(each.resource for each in response.rejections)
    if not short or any(each.reason.startswith(KEPT_FOR) for each in response.rejections):
        return False
    return await could_ever_fit(service, store, job)


async def could_ever_fit(service: Service, store: Store, job: StoredJob) -> bool:
    key = SchedulingKey((job.template.shape,)) if job.members is None else (await _gang_key(store, job))[0]
    return (await _dry_run(service, job.row.pool).could_ever_fit([key]))[0]


async def _gang_key(store: Store, job: StoredJob) -> tuple[SchedulingKey, WaitingGang | None]:
    rows = await store.ledger.read(queue_rows.among, store.templates, job.row.pool, [job.row.id])
    gang = rows.gangs.get(job.row.id)
    return scheduling_key_of(gang, rows.templates) if gang else SchedulingKey((job.template.shape,)), gang


def _dry_run(service: Service, pool: str) -> DryRunClient:
    return DryRunClient(service, Plugins(service.config.for_pool(pool)), pool)


def _over_quota(row: JobRow, excess: Excess) -> pb.ExplainJobResponse:
    def amount(number: int) -> str:
        return format_amount(excess.resource, number)

    resource = GPU if excess.resource == GPU_SHARE else excess.resource
    noun = "jobs" if resource == COUNT else resource_noun(resource)
    noun = noun.removesuffix("s") if amount(excess.asked) == "1" and noun != resource else noun
    whose = "the quota" if excess.pool_wide else f"{row.owner}'s quota"
    ahead = f", {amount(excess.ahead)} asked by jobs ahead of it" if excess.ahead else ""
    numbers = f"{amount(excess.asked)} {noun} asked, {amount(excess.used)} used{ahead}, limit {amount(excess.limit)}"
    target = "--whole-pool" if excess.pool_wide else row.owner
    command = f'"berth quota set {target} --pool {row.pool} {resource}=AMOUNT"'
    way = "Cancel it" if excess.asked > excess.limit else "Wait for those jobs to end, cancel some"
    return pb.ExplainJobResponse(
        reason=pb.WAIT_REASON_QUOTA,
        summary=f'it does not fit {whose} of {resource} in the pool "{row.pool}": {numbers}',
        remedy=f"{way}, or ask an administrator for {command}.",
    )


def _say_room_is_kept(response: pb.ExplainJobResponse, kept: Sequence[Hold]) -> None:
    nodes = list(dict.fromkeys(f"{hold.cluster}/{hold.node}" for hold in kept))
    more = f" and {len(nodes) - _NODES_NAMED:,} more nodes" if len(nodes) > _NODES_NAMED else ""
    leaving = "the jobs that make way for it have stopped"
    if kept[0].kind == HoldKind.PASSED_OVER:
        leaving = "enough of the jobs there have ended"
    response.reason = pb.WAIT_REASON_ROOM_KEPT
    response.summary = f"room is kept for it on {', '.join(nodes[:_NODES_NAMED])}{more}"
    response.remedy = f"It starts when {leaving}."


async def _ask_fleet_for_gang(
    service: Service, store: Store, job: StoredJob, holder_ids: list[int]
) -> pb.ExplainJobResponse:
    key, gang = await _gang_key(store, job)
    dry_run = _dry_run(service, job.row.pool)
    for index, shape in enumerate(key.shapes[:_SHAPES_ASKED]):
        response, silent = await _ask_fleet(service, store, shape, holder_ids, in_gang=len(key.shape_indexes) > 1)
        if not response.fitting_nodes:
            response.summary = f"rank {key.shape_indexes.index(index)}: {response.summary}"
            if response.reason == pb.WAIT_REASON_NO_ROOM:
                alone, whole = await dry_run.could_ever_fit([SchedulingKey((shape,)), key])
                if alone and not whole:
                    response.remedy = _GANG_TOO_LARGE
            return response
    if gang is None:  # It has just left the queue.
        return response
    question = FindRoomRequest(question=ROOM_QUESTION_PREEMPT, seekers=[write_pending(key, gang.members)])
    everyone = f"all {len(gang.members):,} members"
    answers = await dry_run.ask(lambda _: question)
    if any(room and room.nodes for room in answers.values()):
        response.summary = f"there is room for {everyone}"
        return response
    if silent:
        response.reason, response.fitting_nodes = pb.WAIT_REASON_OUT_OF_CONTACT, 0
        response.summary = f'no cluster in contact has room for {everyone}, and cluster "{silent[0]}" does not answer'
        response.remedy = _CHECK_THE_AGENT
        return response
    within = f' within one value of the label "{key.topology_key}"' if key.topology_key else ""
    response.reason, response.fitting_nodes = pb.WAIT_REASON_NO_ROOM, 0
    response.summary = f"some members would fit, but no cluster has room for {everyone} at once{within}"
    (possible,) = await dry_run.could_ever_fit([key])
    response.remedy = "Wait for other jobs to end, or add nodes." if possible else _GANG_TOO_LARGE
    if possible and (kept := [each.remedy for each in response.rejections if each.reason.startswith(KEPT_FOR)]):
        response.remedy = kept[0]
    return response


async def _ask_fleet(
    service: Service, store: Store, shape: bytes, holder_ids: list[int], *, in_gang: bool = False
) -> tuple[pb.ExplainJobResponse, list[str]]:
    """Return the answer for one shape, and the clusters that might take it but did not answer."""
    question = ExplainShapeRequest(shape=shape, holder_ids=holder_ids)
    try:
        answer = await service.channels.ask_any(
            "Sampler",
            service.discovery.samplers.now,
            lambda channel: SamplerServiceStub(channel).ExplainShape(question, timeout=_ANSWER_SECONDS),
        )
    except UnavailableError as error:
        return _no_sampler(error), []

    rejection_counts = diagnosis.merge(read_rejections(answer.rejections))
    response = pb.ExplainJobResponse(rejections=write_rejections(rejection_counts), fitting_nodes=answer.fitting_nodes)
    if answer.fitting_nodes:
        nodes = diagnosis.counted(
            f"{answer.fitting_nodes:,} node{'s' * (answer.fitting_nodes > 1)}", "have room", answer.fitting_nodes == 1
        )
        response.reason, response.summary = pb.WAIT_REASON_IN_LINE, f"{nodes} for it"
    elif answer.silent_clusters:
        absent = await invited.absences(service, store.ledger, answer.silent_clusters)
        parts = [
            f'cluster "{name}" is {absent[name].problem}'
            if name in absent
            else f'cluster "{name}" takes no jobs ({why})'
            for name, why in sorted(answer.silent_clusters.items())
        ]
        response.reason = pb.WAIT_REASON_OUT_OF_CONTACT
        response.summary = "; ".join([diagnosis.summarise(rejection_counts), *parts] if rejection_counts else parts)
        response.remedy = next(iter(absent.values())).remedy if len(absent) == len(parts) == 1 else _CHECK_THE_AGENT
    elif not service.agents.clusters:
        response.reason, response.summary = pb.WAIT_REASON_NO_CLUSTER, "the mesh has no cluster"
        response.remedy = 'An administrator can add one with "berth clusters invite", or in the configuration.'
    elif not answer.answered_clusters:
        response.reason, response.summary = pb.WAIT_REASON_NO_CLUSTER, "no cluster matches its cluster selector"
        response.remedy = 'Add such a cluster, or submit it with another selector; "berth clusters" shows the labels.'
    else:
        response.reason, response.summary = pb.WAIT_REASON_NO_ROOM, diagnosis.summarise(rejection_counts)
        response.remedy = diagnosis.remedy(decode_shape(shape), rejection_counts, in_gang=in_gang)
    return response, sorted(answer.silent_clusters)
