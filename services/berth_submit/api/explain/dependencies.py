"""Says what a job waits for while it is out of the queue, and why a condition cancelled one."""

from berth_api.v1 import submit_pb2 as pb
from berth_core.error_text import describe
from berth_core.lifecycle.dependencies import DependencyKind
from berth_core.model import JobState
from berth_ledger.db.database import Transaction
from berth_ledger.db.schema import Kind, Waits
from berth_ledger.jobs.dependencies import reads
from berth_ledger.jobs.reads import queries
from berth_ledger.jobs.reads.queries import StoredJob
from berth_ledger.jobs.templates import TemplateCache

_MOST_NAMED = 5
_AWAITED = {
    DependencyKind.SUCCESS: "the success of",
    DependencyKind.FAILURE: "the end, with a failure, of",
    DependencyKind.ANY: "the end of",
    DependencyKind.EACH: "the success of",
}


def explain_blocked(transaction: Transaction, templates: TemplateCache, job: StoredJob) -> pb.ExplainJobResponse:
    row, parts, remedies = job.row, [], []
    response = pb.ExplainJobResponse(reason=pb.WAIT_REASON_HELD if job.blocked.suspended else pb.WAIT_REASON_DEPENDENCY)
    if job.blocked.suspended:
        by_group = row.group_id and not row.waits & Waits.SUSPENDED
        parts.append(f"its group {row.group_id} is held" if by_group else "it is held")
        remedies.append(f'"berth release {row.group_id if by_group else row.id}" lets it go on.')
    if unmet := reads.unmet(transaction, row.id, _MOST_NAMED):
        awaited = {job_id for each in unmet for job_id in each.job_ids}
        named = {each.row.id: _name(each) for each in queries.load_jobs(transaction, templates, list(awaited))}
        conditions = []
        for each in unmet:
            jobs = ", ".join(named[job_id] for job_id in each.job_ids if job_id in named)
            if each.kind is DependencyKind.EACH and job.members:
                jobs = f"each member's counterpart in {jobs}"
            elif each.unfinished > len(each.job_ids):
                jobs += f" and {each.unfinished - len(each.job_ids):,} more"
            conditions.append(f"{_AWAITED[each.kind]} {jobs}")
        parts.append(f"it waits for {', and for '.join(conditions)}")
        remedies.append(
            f'"berth why {min(awaited, default=row.id)}" tells more, and "berth graph {row.id}" draws the pipeline.'
        )
    response.summary, response.remedy = "; ".join(parts) or "its wait for other jobs has just ended", " ".join(remedies)
    return response


def explain_cancelled(transaction: Transaction, templates: TemplateCache, job: StoredJob) -> pb.ExplainJobResponse:
    response = pb.ExplainJobResponse(summary=f"it was cancelled, since {job.row.message}")
    if root := reads.root_cause(transaction, job.row.id):
        (cause,) = queries.load_jobs(transaction, templates, [root])
        response.summary += f"; the cause is {_name(cause)}"
        response.remedy = f'"berth why {root}" tells more. "berth retry {root}" runs it again, and revives this one.'
    return response


def _name(job: StoredJob) -> str:
    row = job.row
    standing = (
        "held" if job.blocked.suspended else "waiting" if job.blocked.waiting else JobState(row.state).name.lower()
    )
    return f"{'group' if row.kind == Kind.GROUP else 'job'} {row.id} ({describe(row.name)}, {standing})"
