"""What the caller may do with jobs, and see of other users' jobs."""

import dataclasses
from collections.abc import Sequence

import grpc

from berth_api.v1 import job_pb2
from berth_api.v1.submit_pb2 import ExplainJobResponse, WaitReason
from berth_core.model import JobState
from berth_ledger.jobs import writes
from berth_ledger.jobs.reads.queries import JobFilter
from berth_runtime.errors import CallError
from berth_runtime.rpc.identity import caller
from berth_submit.store import Store

# Lists of what is shown, so that a new field is private until it is added here.
_OPEN_FIELDS = {
    "Job": {
        *("id", "user", "pool", "state", "priority", "requests", "cluster", "node", "runs"),
        *("submit_time", "finish_time", "cancellation", "group_id", "index", "group", "waiting", "held"),
    },
    "Run": {
        *("number", "cluster", "node", "end_reason", "may_be_alive"),
        *("record_time", "place_time", "start_time", "end_time"),
    },
    "Cancellation": {"user", "time", "withdrawn"},
    "Group": {"size", "parallelism", "indexed", "counts", "gang"},
}


def has_rights_of(owner: str) -> bool:
    who = caller.get()
    return who.admin or who.user == owner


async def require_own(store: Store, job_ids: Sequence[int], doing: str) -> dict[int, str]:
    """Return the owners, or refuse the call unless each job exists and is the caller's to handle."""
    owners = await store.ledger.read(writes.owners, job_ids)
    for job_id in job_ids:
        if job_id not in owners:
            raise await store.missing(job_id)
        if not has_rights_of(owners[job_id]):
            raise _denied(f"job {job_id} belongs to {owners[job_id]}, and only they or an administrator may {doing}")
    return owners


async def require_named(store: Store, wanted: JobFilter, doing: str) -> None:
    """Like `require_own`, for the jobs and the group that a filter names."""
    if named := [*(wanted.ids or ()), *filter(None, [wanted.group_id])]:
        await require_own(store, named, doing)


def own_only(wanted: JobFilter, doing: str) -> JobFilter:
    """Narrow a filter to the jobs that the caller may handle."""
    who = caller.get()
    if who.admin:
        return wanted
    if wanted.user not in ("", who.user):
        raise _denied(f"only an administrator may {doing} another user's jobs")
    return dataclasses.replace(wanted, user=who.user)


def searchable(wanted: JobFilter) -> JobFilter:
    """Whether a job matches a selector or a pattern would give its labels or its name away."""
    if wanted.name:
        return own_only(wanted, "search the names of")
    return own_only(wanted, "search the labels of") if wanted.labels else wanted


def visible(job: job_pb2.Job) -> job_pb2.Job:
    """Clear what the caller may not see."""
    if not has_rights_of(job.user):
        for part in (job.cancellation, job.group, *job.runs, job):
            for field, _ in part.ListFields():
                if field.name not in _OPEN_FIELDS[part.DESCRIPTOR.name]:
                    part.ClearField(field.name)
        job.redacted = True
    return job


def visible_explanation(full: ExplainJobResponse, owner: str) -> ExplainJobResponse:
    """The words of an explanation quote the job's selectors and messages, so others get its kind and numbers alone."""
    if has_rights_of(owner):
        return full
    summary = f"it is {JobState(full.state).name.lower()}"
    if full.reason:
        summary += f" ({WaitReason.Name(full.reason).removeprefix('WAIT_REASON_').lower().replace('_', ' ')})"
    remedy = f"Only {owner} or an administrator sees more."
    return ExplainJobResponse(
        state=full.state,
        reason=full.reason,
        summary=summary,
        remedy=remedy,
        fitting_nodes=full.fitting_nodes,
        place=full.place,
        estimate_note=f"Only {owner} or an administrator gets an estimate.",
    )


def _denied(problem: str) -> CallError:
    return CallError(grpc.StatusCode.PERMISSION_DENIED, "NOT_THE_OWNER", f"{problem}. Ask them, or keep to your own.")
