"""Holding, releasing and updating jobs that wait."""

import dataclasses
import itertools
import uuid
from collections.abc import Iterator
from functools import partial

from berth_api.v1 import job_pb2
from berth_api.v1 import submit_pb2 as pb
from berth_core.errors import InputError
from berth_ledger.db.database import JOBS_PER_PIECE, Transaction
from berth_ledger.jobs import audit_entries, cancels, updates
from berth_ledger.jobs.history import Author, Change
from berth_ledger.jobs.reads import queries
from berth_ledger.jobs.reads.queries import JobFilter
from berth_runtime.config.schema import Config
from berth_runtime.rpc.identity import Caller
from berth_submit import authors
from berth_submit.api.authorization import own_only, require_named
from berth_submit.intake.reviser import Reviser
from berth_submit.store import Store
from berth_submit.views import read_filter, write_time

_MOST_IDS = 10_000
_FEW_JOBS = 50  # A write of so few waits for no turn.


async def change_jobs(
    config: Config, store: Store, request: pb.ChangeJobsRequest, who: Caller
) -> pb.ChangeJobsResponse:
    wanted = await store.checked(await read_filter(store, request.filter))
    if wanted == JobFilter():
        raise InputError("nothing was changed, since the filter is empty. Name some jobs, or give a condition.")
    if not request.HasField("hold") and not request.update.ListFields():
        raise InputError("nothing was changed, since no change is given. Name one, such as a priority or a pool.")
    await require_named(store, wanted, "change it")
    call = _Call(store, request, wanted, Reviser(config, store, request.update))
    checked = await call.go_through(None)  # So that one job which is refused leaves all the others as they are.
    author = Author(who.user, who.token, uuid.uuid4().hex, who.person)
    return checked if request.dry_run else await call.go_through(author)


def write_changes(changes: list[Change]) -> Iterator[job_pb2.Change]:
    for user, token, person, time, differences in changes:
        for each in differences:
            yield job_pb2.Change(user=user, time=write_time(time), changed_with=token, person=person, **each._asdict())


class _Call:
    def __init__(self, store: Store, request: pb.ChangeJobsRequest, wanted: JobFilter, reviser: Reviser) -> None:
        self._store = store
        self._by = authors.author(request.reason)
        self._reviser = reviser
        self._updates = bool(request.update.ListFields())
        self._hold = request.hold if request.HasField("hold") else None
        # Ids alone insist on their jobs. A condition passes over those that have started.
        self._insists = wanted == JobFilter(ids=wanted.ids)
        self._wanted = dataclasses.replace(own_only(wanted, "change"), unfinished=not self._insists)

    async def go_through(self, author: Author | None) -> pb.ChangeJobsResponse:
        """With no author, only check and count."""
        ledger, ids, count, after = self._store.ledger, dict[int, None](), 0, 0
        while True:
            page, pieces = await ledger.read(self._match, after)
            for piece in pieces:
                transact = ledger.write if piece.size <= _FEW_JOBS else ledger.write_piece
                for part in itertools.count():
                    work = partial(transact if author else ledger.read, self._change, piece.ids, author, part)
                    changed = await self._reviser.run(work)
                    ids |= dict.fromkeys(changed.ids[: _MOST_IDS - len(ids)])
                    count += changed.jobs
                    if not changed.more:
                        break
            if page.last is None:
                return pb.ChangeJobsResponse(ids=map(str, sorted(ids)), count=count, warnings=self._reviser.warnings)
            after = page.last

    def _match(self, transaction: Transaction, after: int) -> tuple[queries.Page, list[cancels.Piece]]:
        page = queries.find_jobs(transaction, self._store.templates, self._wanted, after, 10 * JOBS_PER_PIECE)
        return page, cancels.in_pieces(transaction, page.ids)

    def _change(self, transaction: Transaction, ids: list[int], author: Author | None, part: int) -> updates.Changed:
        revisions = self._reviser.revisions if self._updates else None
        if not part and self._insists and (self._hold or self._updates):  # Whatever has started is released already.
            updates.require_changeable(transaction, ids, None if self._hold else revisions)
        elif not part and self._wanted.pool:  # Another call may have moved it since it was matched.
            again = dataclasses.replace(self._wanted, ids=ids, labels=None)
            ids = queries.find_jobs(transaction, self._store.templates, again, 0, len(ids)).ids
        changed = updates.change(transaction, ids, revisions, self._hold, author, part)
        if author:
            action = "job.update" if self._updates else "job.hold" if self._hold else "job.release"
            audit_entries.after_change(transaction, self._by, author.call, action, changed.ids)
        return changed
