"""Stored jobs as the API shows them, and the API's filters as the ledger takes them."""

from typing import cast

from google.protobuf.timestamp_pb2 import Timestamp

from berth_api.v1 import job_pb2, use_pb2
from berth_core.errors import InputError
from berth_core.model import PODS, JobState, decode_shape
from berth_core.syntax.selectors import parse_selector
from berth_ledger.db.schema import Stopping
from berth_ledger.jobs.reads.label_matcher import LabelMatcher
from berth_ledger.jobs.reads.queries import JobFilter, Members, RunRow, StoredJob
from berth_submit.store import Store, parse_id, parse_number

_MAX_IDS = 10_000
_STATES = frozenset(map(int, JobState))
_SMALL_FILTER_BYTES = 500
_DEFAULT_PAGE, _MAX_PAGE = 500, 5000


def page_size(asked: int) -> int:
    return min(asked or _DEFAULT_PAGE, _MAX_PAGE)


def read_page_token(token: str) -> int:
    """Return the id after which a page of jobs begins."""
    if (after := parse_number(token or "0")) is None:
        raise InputError("the page token is not one that Berth gave out. Start again without one.")
    return after


def plain_text(text: str, what: str, limit: int) -> str:
    if "\0" in text or len(text) > limit:
        raise InputError(f"{what} must be at most {limit:,} characters, with no NUL among them. Shorten or mend it.")
    return text


async def read_filter(store: Store, message: job_pb2.JobFilter) -> JobFilter:
    if message.ByteSize() <= _SMALL_FILTER_BYTES:
        return _read_filter(message)
    return await store.ledger.in_turn(lambda: _read_filter(message))


def _read_filter(message: job_pb2.JobFilter) -> JobFilter:
    if len(message.ids) > _MAX_IDS:
        raise InputError(f"the filter names {len(message.ids):,} jobs, and the limit is {_MAX_IDS:,}. Split the call.")
    return JobFilter(
        ids=[parse_id(text) for text in message.ids] or None,
        states=tuple({state if state in _STATES else 0 for state in message.states}),  # No job is in state 0.
        user=plain_text(message.user, "the filter's user", 253),
        pool=plain_text(message.pool, "the filter's pool", 253),
        cluster=plain_text(message.cluster, "the filter's cluster", 253),
        node=plain_text(message.node, "the filter's node", 253),
        labels=LabelMatcher(selector) if (selector := parse_selector(message.label_selector)) else None,
        group_id=parse_id(message.group_id) if message.group_id else None,
        groups=message.groups,
    )


def write_state(state: int) -> job_pb2.JobState.ValueType:
    return cast(job_pb2.JobState.ValueType, int(state))


def write_job(job: StoredJob) -> job_pb2.Job:
    row, shape = job.row, decode_shape(job.template.shape)
    message = job_pb2.Job(
        id=str(row.id),
        name=row.name,
        user=row.owner,
        pool=row.pool,
        state=write_state(row.state),
        priority=job.template.priority,
        requests={resource: amount for resource, amount in shape.requests if resource != PODS},
        labels=dict(shape.rules.labels),
        submit_time=write_time(row.submitted_at),
        finish_time=write_time(row.finished_at),
        message=row.message or "",
        trace_id=row.traceparent.split("-")[1] if row.traceparent else "",
        group_id=str(row.group_id or ""),
        index=row.member_index,
        waiting=job.blocked.waiting,
        held=job.blocked.suspended,
        submitted_with=row.submitted_with or "",
        submitted_by=row.submitted_by or "",
        retried_by=row.retried_by or "",
        group=_write_group(job.members) if job.members else None,
    )
    if job.values:
        message.values.extend(write_values(job))
    for number, run in enumerate(job.runs, 1):
        message.runs.add(
            number=number,
            cluster=run.cluster,
            node=run.node,
            uid=run.uid,
            record_time=write_time(run.recorded_at),
            place_time=write_time(run.placed_at),
            start_time=write_time(run.started_at),
            end_time=write_time(run.ended_at),
            end_reason=run.end_reason,
            exit_code=run.exit_code,
            message=run.message,
            may_be_alive=bool(run.may_be_alive),
            use=None if run.use_is_sampled is None else _write_use(run),
        )
    if job.runs and row.state != JobState.QUEUED:
        last = job.runs[-1]
        message.cluster, message.node = last.cluster, last.node
        if row.finished_at is not None and last.exit_code is not None:
            message.exit_code = last.exit_code
    if row.state == JobState.FAILED and message.group.first_failure.HasField("exit_code"):
        message.exit_code = message.group.first_failure.exit_code
    elif row.state == JobState.SUCCEEDED and job.members:
        message.exit_code = 0
    if row.cancelled_at is not None:
        cancellation = job_pb2.Cancellation(
            user=row.cancelled_by or "", reason=row.cancel_reason or "", time=write_time(row.cancelled_at)
        )
        cancellation.cancelled_with = row.cancelled_with or ""
        cancellation.person = row.cancelled_person or ""
        cancellation.withdrawn = row.stopping != Stopping.BY_USER
        message.cancellation.CopyFrom(cancellation)
    return message


def write_values(job: StoredJob) -> list[job_pb2.GridValue]:
    return [job_pb2.GridValue(key=key, value=value) for key, value in (job.values or {}).items()]


def _write_use(run: RunRow) -> use_pb2.RecordedUse:
    return use_pb2.RecordedUse(
        cpu_seconds=run.cpu_seconds,
        peak_memory_bytes=run.peak_memory_bytes,
        peak_gpu_memory_bytes=run.peak_gpu_memory_bytes,
        sampled=bool(run.use_is_sampled),
    )


def _write_group(members: Members) -> job_pb2.Group:
    policy = members.group.policy
    return job_pb2.Group(
        size=policy.size,
        parallelism=policy.parallelism,
        indexed=policy.indexed,
        gang=policy.gang,
        grid_keys=[key for axis in policy.grid.axes for key in axis.keys] if policy.grid else (),
        counts=[job_pb2.StateCount(state=write_state(state), count=n) for state, n in sorted(members.counts.items())],
        first_failure=write_job(members.first_failure) if members.first_failure else None,
    )


def write_time(seconds: float | None) -> Timestamp | None:
    return None if seconds is None else Timestamp(seconds=int(seconds), nanos=int(seconds % 1 * 1e6) * 1000)
