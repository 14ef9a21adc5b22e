"""Turns messages into the client's results."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, TypeVar

from google.protobuf.timestamp_pb2 import Timestamp

from berth import _details
from berth._types import (
    Cancellation,
    CancelResult,
    Change,
    Cluster,
    EndReason,
    Explanation,
    Gpu,
    GraphJob,
    Group,
    Job,
    JobEvent,
    JobGraph,
    JobState,
    LogChunk,
    MeasuredJob,
    Node,
    NodeList,
    NodeRejection,
    PoolExplanation,
    Run,
    Submission,
    WaitCause,
    WaitExample,
    WaitReason,
)
from berth_api.v1 import fleet_pb2, job_pb2, submit_pb2

Member = TypeVar("Member", bound=StrEnum)


def by_number(members: type[Member], wire: Iterable[tuple[str, int]], prefix: str) -> dict[int, Member]:
    numbers = dict(wire)
    return {numbers[prefix + member.name]: member for member in members if member.name != "UNKNOWN"}


_STATES = by_number(JobState, job_pb2.JobState.items(), "JOB_STATE_")
_END_REASONS = by_number(EndReason, job_pb2.EndReason.items(), "END_REASON_")
_WAIT_REASONS = by_number(WaitReason, submit_pb2.WaitReason.items(), "WAIT_REASON_")


def submission(request: submit_pb2.SubmitJobsRequest, response: submit_pb2.SubmitJobsResponse) -> Submission:
    return Submission(ids=tuple(response.ids), warnings=tuple(response.warnings), request_id=request.request_id)


def job(message: job_pb2.Job, runs: Sequence[job_pb2.Run] = ()) -> Job:
    return Job(
        id=message.id,
        name=message.name,
        user=message.user,
        pool=message.pool,
        state=_STATES.get(message.state, JobState.UNKNOWN),
        cluster=message.cluster or None,
        node=message.node or None,
        exit_code=message.exit_code if message.HasField("exit_code") else None,
        priority=message.priority,
        requests=sorted_map(message.requests),
        labels=sorted_map(message.labels),
        runs=tuple(map(_run, runs or message.runs)),
        submit_time=read_time(message.submit_time),
        finish_time=read_time(message.finish_time),
        cancellation=_cancellation(message.cancellation) if message.HasField("cancellation") else None,
        message=message.message,
        trace_id=message.trace_id or None,
        trace_url=message.trace_url or None,
        group_id=message.group_id or None,
        index=message.index if message.HasField("index") else None,
        group=_group(message.group) if message.HasField("group") else None,
        submitted_with=message.submitted_with or None,
        submitted_by=message.submitted_by or None,
        retried_by=message.retried_by or None,
        redacted=message.redacted,
        waiting=message.waiting,
        held=message.held,
        values={each.key: each.value for each in message.values},
        details=_details.details(message.details) if message.HasField("details") else None,
        changes=tuple(map(_change, message.changes)),
    )


def graph(response: submit_pb2.GetJobGraphResponse) -> JobGraph:
    jobs = tuple(
        GraphJob(
            id=each.id,
            name=each.name,
            state=_STATES.get(each.state, JobState.UNKNOWN),
            waiting=each.waiting,
            held=each.held,
            group=_group(each.group) if each.HasField("group") else None,
            dependencies=tuple(map(_details.dependency, each.dependencies)),
        )
        for each in response.jobs
    )
    return JobGraph(jobs=jobs, truncated=response.truncated)


def measured_jobs(page: submit_pb2.MeasureJobsResponse) -> Iterator[MeasuredJob]:
    return (MeasuredJob(job=job(each.job), use=_details.live_use(each.use)) for each in page.jobs)


def cancel_result(responses: Sequence[submit_pb2.CancelJobsResponse]) -> CancelResult:
    return CancelResult(
        ids=tuple(job_id for response in responses for job_id in response.ids),
        count=sum(response.count for response in responses),
    )


def events(response: submit_pb2.WatchJobsResponse, cursor_before: str) -> Iterator[JobEvent]:
    for number, event in enumerate(response.events, 1):
        # The response's cursor lies past all its events, so only the last one may carry it.
        cursor = response.cursor if number == len(response.events) else cursor_before
        yield JobEvent(job_id=event.job_id, state=_STATES.get(event.state, JobState.UNKNOWN), cursor=cursor)


def log_chunk(response: submit_pb2.ReadLogsResponse) -> LogChunk:
    return LogChunk(
        data=response.data,
        job_id=response.job_id,
        index=response.index if response.HasField("index") else None,
        run=response.run,
        cursor=response.cursor,
        problem=response.problem or None,
        values={each.key: each.value for each in response.values},
    )


def explanation(response: submit_pb2.ExplainJobResponse) -> Explanation:
    return Explanation(
        state=_STATES.get(response.state, JobState.UNKNOWN),
        reason=_WAIT_REASONS.get(response.reason, WaitReason.UNKNOWN) if response.reason else None,
        summary=response.summary,
        remedy=response.remedy,
        rejections=tuple(map(_rejection, response.rejections)),
        fitting_nodes=response.fitting_nodes,
        place=response.place or None,
        estimated_start_time=read_time(response.estimated_start_time),
        estimate_note=response.estimate_note,
    )


def pool_explanation(response: submit_pb2.ExplainPoolResponse) -> PoolExplanation:
    causes = tuple(
        WaitCause(
            reason=_WAIT_REASONS.get(cause.reason, WaitReason.UNKNOWN),
            count=cause.count,
            summary=cause.summary,
            remedy=cause.remedy,
            examples=tuple(
                WaitExample(
                    job_id=each.job_id, user=each.user, count=each.count, summary=each.summary, remedy=each.remedy
                )
                for each in cause.examples
            ),
        )
        for cause in response.causes
    )
    return PoolExplanation(pool=response.pool, waiting=response.waiting, causes=causes, unexamined=response.unexamined)


def clusters(pages: Sequence[submit_pb2.ListClustersResponse]) -> tuple[Cluster, ...]:
    return tuple(_cluster(cluster) for page in pages for cluster in page.clusters)


def nodes(pages: Sequence[submit_pb2.ListNodesResponse]) -> NodeList:
    return NodeList(
        nodes=tuple(_node(node) for page in pages for node in page.nodes),
        unreachable_clusters=tuple(sorted({name for page in pages for name in page.unreachable_clusters})),
    )


def _run(message: job_pb2.Run) -> Run:
    return Run(
        number=message.number,
        cluster=message.cluster,
        node=message.node,
        uid=message.uid,
        record_time=read_time(message.record_time),
        place_time=read_time(message.place_time),
        start_time=read_time(message.start_time),
        end_time=read_time(message.end_time),
        end_reason=_END_REASONS.get(message.end_reason, EndReason.UNKNOWN) if message.end_reason else None,
        exit_code=message.exit_code if message.HasField("exit_code") else None,
        message=message.message,
        may_be_alive=message.may_be_alive,
        use=_details.recorded_use(message.use) if message.HasField("use") else None,
    )


def _change(message: job_pb2.Change) -> Change:
    return Change(
        user=message.user,
        time=read_time(message.time),
        changed_with=message.changed_with or None,
        person=message.person or None,
        field=message.field,
        before=message.before or None,
        after=message.after or None,
    )


def _cancellation(message: job_pb2.Cancellation) -> Cancellation:
    return Cancellation(
        user=message.user,
        reason=message.reason,
        time=read_time(message.time),
        withdrawn=message.withdrawn,
        cancelled_with=message.cancelled_with or None,
        person=message.person or None,
    )


def _group(message: job_pb2.Group) -> Group:
    counts = dict.fromkeys(_STATES.values(), 0)
    for entry in message.counts:
        state = _STATES.get(entry.state, JobState.UNKNOWN)
        counts[state] = counts.get(state, 0) + entry.count
    return Group(
        size=message.size,
        parallelism=message.parallelism,
        indexed=message.indexed,
        gang=message.gang,
        grid_keys=tuple(message.grid_keys),
        counts=counts,
        first_failure=job(message.first_failure) if message.HasField("first_failure") else None,
    )


def _rejection(message: fleet_pb2.NodeRejection) -> NodeRejection:
    return NodeRejection(
        count=message.count,
        reason=message.reason,
        remedy=message.remedy,
        resource=message.resource or None,
        most_free=message.most_free,
        most_free_node=message.most_free_node or None,
        total_free=message.total_free,
        largest=message.largest,
    )


def _cluster(message: fleet_pb2.Cluster) -> Cluster:
    return Cluster(
        name=message.name,
        connector=message.connector or None,
        labels=sorted_map(message.labels),
        ready=message.ready,
        message=message.message,
        node_count=message.node_count,
        run_count=message.run_count,
        reservation_count=message.reservation_count,
        conflict_count=message.conflict_count,
        total_capacity=sorted_map(message.total_capacity),
        allocatable=sorted_map(message.allocatable),
        largest_room=sorted_map(message.largest_room),
        invitation=message.invitation or None,
        free=sorted_map(message.free),
        stranded_gpus=message.stranded_gpus if message.HasField("stranded_gpus") else None,
        held_node_count=message.held_node_count,
        cordoned=message.cordoned,
        capacity=sorted_map(message.capacity),
        used=sorted_map(message.used),
    )


def _node(message: fleet_pb2.Node) -> Node:
    return Node(
        cluster=message.cluster,
        name=message.name,
        pool=message.pool,
        labels=sorted_map(message.labels),
        taints=tuple(message.taints),
        problem=message.problem or None,
        cordoned=message.cordoned,
        capacity=sorted_map(message.capacity),
        used=sorted_map(message.used),
        gpus=tuple([_gpu(gpu.id, gpu.state, gpu.used_thousandths) for gpu in message.gpus]),
        free=sorted_map(message.free),
        stranded_gpus=message.stranded_gpus if message.HasField("stranded_gpus") else None,
        stranded_by=message.stranded_by or None,
        room_held=message.room_held,
    )


@functools.lru_cache(maxsize=256)
def _gpu(name: str, state: str, used_thousandths: int) -> Gpu:
    return Gpu(id=name or None, state=state, used_thousandths=used_thousandths)


def sorted_map(entries: Any) -> dict[str, Any]:
    """A map on the wire has no order, and output should not change from one call to the next."""
    return {key: entries[key] for key in sorted(entries)}


def read_time(stamp: Timestamp) -> datetime | None:
    return datetime.fromtimestamp(stamp.seconds + stamp.nanos / 1e9, UTC) if stamp.seconds else None
