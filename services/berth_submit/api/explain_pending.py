"""Says why a job or a gang waits in its pool's queue: the pool, a quota, or the fleet as it is now."""

import asyncio
import contextlib
from collections.abc import Sequence

from berth_api.v1 import submit_pb2 as pb
from berth_api.v1.cluster_agent_pb2 import ROOM_QUESTION_PREEMPT, FindRoomRequest
from berth_api.v1.sampler_pb2 import Excess, ExplainShapeRequest, GetStandingRequest, Standing
from berth_api.v1.sampler_pb2_grpc import SamplerServiceStub
from berth_core.errors import UnavailableError
from berth_core.model import decode_shape
from berth_core.placement import diagnosis
from berth_core.plugins.resources_fit import resource_noun
from berth_core.queue.backoff import SchedulingKey
from berth_core.queue.limits import COUNT
from berth_core.syntax.quantities import format_amount
from berth_ledger.jobs import queue_rows
from berth_ledger.jobs.queries import JobRow, StoredJob
from berth_ledger.sharing import holds, pools
from berth_ledger.sharing.holds import Hold, HoldKind
from berth_ledger.sharing.pools import PoolState
from berth_runtime.plugin_loader import Plugins
from berth_runtime.proto_codec import read_rejections, write_rejections
from berth_runtime.service import Service
from berth_submit.pool.dry_run_client import DryRunClient, write_pending
from berth_submit.pool.queue_cache import scheduling_key_of
from berth_submit.store import Store

_ANSWER_SECONDS = 10.0
_SHAPES_ASKED = 8
_NODES_NAMED = 4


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
    elif position.HasField("excess"):
        response = _over_quota(row, position.excess)
    else:
        holder_ids = [hold.job_id for hold in kept]
        if job.members is None:
            response = await _ask_fleet(service, job.template.shape, holder_ids)
        else:
            response = await _ask_fleet_for_gang(service, store, job, holder_ids)
        if kept and response.reason == pb.WAIT_REASON_NO_ROOM:
            _say_room_is_kept(response, kept)
        if service.config.autoscaling and not response.fitting_nodes:
            from berth_submit.autoscaling.messages import requests_for

            response.summary = "; ".join([response.summary, *await requests_for(service.config, store.ledger, row.id)])
    if position.place:
        response.place = position.place
        response.summary += f'; it is number {position.place:,} of {position.waiting:,} in the pool "{row.pool}"'
        response.summary += f", with a DRU of {position.dru:.2f}" if position.dru else ""
    return response


async def _queue_position(service: Service, row: JobRow) -> Standing:
    question = GetStandingRequest(pool=row.pool, job_id=row.id)
    with contextlib.suppress(UnavailableError):
        answer = await service.channels.ask_any(
            "Sampler",
            service.discovery.samplers.now,
            lambda channel: SamplerServiceStub(channel).GetStanding(question, timeout=_ANSWER_SECONDS),
        )
        return answer.standing
    return Standing()


def _over_quota(row: JobRow, excess: Excess) -> pb.ExplainJobResponse:
    def amount(number: int) -> str:
        return format_amount(excess.resource, number)

    noun = "jobs" if excess.resource == COUNT else resource_noun(excess.resource)
    noun = noun.removesuffix("s") if excess.asked == 1 and noun != excess.resource else noun
    whose = "the quota" if excess.pool_wide else f"{row.owner}'s quota"
    ahead = f", {amount(excess.ahead)} asked by jobs ahead of it" if excess.ahead else ""
    numbers = f"{amount(excess.asked)} {noun} asked, {amount(excess.used)} used{ahead}, limit {amount(excess.limit)}"
    target = "--whole-pool" if excess.pool_wide else row.owner
    command = f'"berth quota set {target} --pool {row.pool} {excess.resource}=AMOUNT"'
    way = "Cancel it" if excess.asked > excess.limit else "Wait for those jobs to end, cancel some"
    return pb.ExplainJobResponse(
        reason=pb.WAIT_REASON_QUOTA,
        summary=f'it does not fit {whose} of {excess.resource} in the pool "{row.pool}": {numbers}',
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
    pool = job.row.pool
    rows = await store.ledger.read(queue_rows.among, store.templates, pool, [job.row.id])
    gang = rows.gangs.get(job.row.id)
    key = scheduling_key_of(gang, rows.templates) if gang else SchedulingKey((job.template.shape,))
    for index, shape in enumerate(key.shapes[:_SHAPES_ASKED]):
        response = await _ask_fleet(service, shape, holder_ids)
        if not response.fitting_nodes:
            response.summary = f"rank {key.shape_indexes.index(index)}: {response.summary}"
            return response
    if gang is None:  # It has just left the queue.
        return response
    question = FindRoomRequest(question=ROOM_QUESTION_PREEMPT, seekers=[write_pending(key, gang.members)])
    dry_run = DryRunClient(service, Plugins(service.config.for_pool(pool)), pool)
    everyone = f"all {len(gang.members):,} members"
    if any(room and room.nodes for room in (await dry_run.ask(lambda _: question)).values()):
        response.summary = f"there is room for {everyone}, and its turn is coming"
        return response
    within = f' within one value of the label "{key.topology_key}"' if key.topology_key else ""
    response.reason, response.fitting_nodes = pb.WAIT_REASON_NO_ROOM, 0
    response.summary = f"some members would fit, but no cluster has room for {everyone} at once{within}"
    (possible,) = await dry_run.could_ever_fit([key])
    response.remedy = (
        "Wait for other jobs to end, or add nodes."
        if possible
        else "Not even an empty cluster could hold it. Make the gang smaller, or add nodes."
    )
    return response


async def _ask_fleet(service: Service, shape: bytes, holder_ids: list[int]) -> pb.ExplainJobResponse:
    question = ExplainShapeRequest(shape=shape, holder_ids=holder_ids)
    try:
        answer = await service.channels.ask_any(
            "Sampler",
            service.discovery.samplers.now,
            lambda channel: SamplerServiceStub(channel).ExplainShape(question, timeout=_ANSWER_SECONDS),
        )
    except UnavailableError as error:
        remedy = "Start that service, or read its log. The job is kept."
        return pb.ExplainJobResponse(reason=pb.WAIT_REASON_OUT_OF_CONTACT, summary=str(error), remedy=remedy)

    rejection_counts = diagnosis.merge(read_rejections(answer.rejections))
    response = pb.ExplainJobResponse(rejections=write_rejections(rejection_counts), fitting_nodes=answer.fitting_nodes)
    if answer.fitting_nodes:
        nodes = diagnosis.counted(
            f"{answer.fitting_nodes:,} node{'s' * (answer.fitting_nodes > 1)}", "have room", answer.fitting_nodes == 1
        )
        response.reason, response.summary = pb.WAIT_REASON_IN_LINE, f"{nodes} for it, and its turn is coming"
    elif answer.silent_clusters:
        parts = [f'cluster "{name}" takes no jobs ({why})' for name, why in sorted(answer.silent_clusters.items())]
        response.reason = pb.WAIT_REASON_OUT_OF_CONTACT
        response.summary = "; ".join([diagnosis.summarise(rejection_counts), *parts] if rejection_counts else parts)
        response.remedy = 'Check that the agent runs and can be reached; "berth clusters" shows which are in contact.'
    elif not answer.answered_clusters:
        response.reason, response.summary = pb.WAIT_REASON_NO_CLUSTER, "no cluster matches its cluster selector"
        response.remedy = 'Add such a cluster, or submit it with another selector; "berth clusters" shows the labels.'
    else:
        response.reason, response.summary = pb.WAIT_REASON_NO_ROOM, diagnosis.summarise(rejection_counts)
        response.remedy = diagnosis.remedy(decode_shape(shape), rejection_counts)
    return response
