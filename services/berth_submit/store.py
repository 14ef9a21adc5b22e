"""The ledger as Submit's parts share it, and job ids as users see them."""

from typing import NamedTuple

from berth_core.errors import NotFoundError
from berth_ledger.db.database import Ledger
from berth_ledger.db.schema import Kind
from berth_ledger.events.feed import EventFeed
from berth_ledger.jobs import retention
from berth_ledger.jobs.reads import queries
from berth_ledger.jobs.reads.queries import JobFilter, StoredJob
from berth_ledger.jobs.templates import TemplateCache


class Store(NamedTuple):
    ledger: Ledger
    feed: EventFeed
    templates: TemplateCache

    async def job(self, job_id: int) -> StoredJob:
        found = await self.ledger.read(queries.load_jobs, self.templates, [job_id])
        if not found:
            raise await self.missing(job_id)
        return found[0]

    async def missing(self, job_id: int) -> NotFoundError:
        return await self.ledger.read(retention.no_longer_kept, job_id) or no_such_job(str(job_id))

    async def checked(self, wanted: JobFilter) -> JobFilter:
        """Return a filter, unless it names a group that does not exist."""
        if wanted.group_id is not None and await self.ledger.read(queries.kind, wanted.group_id) != Kind.GROUP:
            message = f'there is no group "{wanted.group_id}". "berth list --groups" shows the ids.'
            raise NotFoundError("NO_SUCH_JOB", message)
        return wanted


def parse_number(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 18 else None


def parse_id(text: str) -> int:
    job_id = parse_number(text)
    if job_id is None:
        raise no_such_job(text)
    return job_id


def no_such_job(text: str) -> NotFoundError:
    return NotFoundError("NO_SUCH_JOB", f'there is no job "{text[:80]}". "berth list" shows the ids.')
