"""The two-phase commit of one batch: reserve, record, commit, and on a conflict the next candidate."""

import asyncio
import contextlib
import logging
import random
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from berth_api.v1 import attempt_pb2
from berth_api.v1 import cluster_agent_pb2 as agent_pb
from berth_api.v1.attempt_pb2 import STEP_DECISION, STEP_RECORD, STEP_RESERVE, Setback
from berth_api.v1.commit_pb2 import MultiBindRequest, MultiBindResponse
from berth_commit.agents import Agents
from berth_commit.run_ends import record_reports
from berth_core.errors import UnavailableError
from berth_core.jobspec.grids.placeholders import fill
from berth_core.model import RunReport
from berth_ledger import clusters, identity, leases
from berth_ledger.db.database import BRIEF_ROWS, Ledger, Transaction
from berth_ledger.jobs import groups, runs, updates, writes
from berth_ledger.jobs.reads import queries, wait_times
from berth_ledger.jobs.templates import StoredTemplate, TemplateCache
from berth_runtime.proto_codec import read_reports
from berth_runtime.rpc.batch_streams import Outbox, late
from berth_runtime.service import Service
from berth_runtime.tasks import Background
from berth_runtime.telemetry.logs import about
from berth_runtime.telemetry.metric_names import CONFLICTS, PLACED, WAIT
from berth_runtime.telemetry.tracing import JobSpans

log = logging.getLogger(__name__)

_COMMIT_PATIENCE_SECONDS = 2.0  # A slower commit goes on without holding up the queue's window.
_WAIT_SECONDS = 3.0  # When a cluster tells a job to wait.
_LATE_SECONDS = 2.0
_OTHER_LEDGER = Setback(step=STEP_RECORD, message="Commit does not find it, and may use another ledger than Submit")
_OLD_DECISION = Setback(step=STEP_DECISION, message="the Decision service must be upgraded before it can place gangs")
_TURNED_BACK = "the ledger turns its run back, since a quota, a cordon, its pool or its cluster's agent has changed"


class Tools(NamedTuple):
    service: Service
    ledger: Ledger
    templates: TemplateCache
    agents: Agents
    background: Background


class MultiBind:
    """Each cluster's share goes at its own pace, so that a slow cluster holds up no other's jobs.

    A gang is always within one share: its agent reserves all the members or none, and the ledger records all or none.
    """

    def __init__(self, tools: Tools, request: MultiBindRequest, outbox: Outbox[MultiBindResponse]) -> None:
        self._tools = tools
        self._metrics = tools.service.metrics
        self._request = request
        self._ledger_id = ""
        self._batch = request.batch
        self._members = _members_by_gang(request.batch)
        self._gang_of = {member: gang_id for gang_id, members in self._members.items() for member in members}
        self._outbox = outbox
        self._traceparents = dict(request.batch.traceparents)
        self._nodes = request.nodes[:]
        self._node_clusters = request.node_clusters[:]
        self._owed = set(request.batch.job_ids)
        self._unsettled = set(request.clusters)
        self._names: dict[int, str] = {}  # Of the jobs that are still queued.
        self._run_templates: dict[int, tuple[int, str, bytes | None]] = {}  # Its template, owner and own Pod.
        self._template_ids: dict[int, int] = {}
        self._templates: dict[int, StoredTemplate] = {}
        self._completion_indexes: dict[int, int] = {}
        self._earlier_runs: dict[int, int] = {}  # These two have only the jobs that have any.
        self._group_facts: dict[int, tuple[int, float]] = {}  # Its group's size and deadline.
        self._own_pods: dict[int, bytes] = {}  # Of the members of grids.
        self._last_conflict: Setback | None = None
        self._notes: dict[int, attempt_pb2.AttemptNote] = {}  # For the traced jobs that leave the queue.

    async def run(self) -> None:
        try:
            job_ids = self._batch.job_ids[:]
            if self._batch.gangs and not self._request.knows_gangs:
                self._end(attempt_pb2.OUTCOME_KIND_BACK_OFF, self._gang_of, _OLD_DECISION)
                job_ids = [job_id for job_id in job_ids if job_id not in self._gang_of]
            read = self._tools.ledger.read_briefly if len(job_ids) <= BRIEF_ROWS else self._tools.ledger.read
            queued, self._templates = await read(self._read_queued, job_ids)
            self._names = dict(zip(queued.ids, queued.names, strict=True))
            self._template_ids = dict(zip(queued.ids, queued.template_ids, strict=True))
            kinds = zip(queued.template_ids, queued.owners, map(self._own_pods.get, queued.ids), strict=True)
            self._run_templates = dict(zip(queued.ids, kinds, strict=True))
            if max(queued.completion_indexes, default=-1) >= 0:
                self._completion_indexes = dict(zip(queued.ids, queued.completion_indexes, strict=True))
            if len(self._names) < len(job_ids):
                # A ledger that lacks the batch's lease may be the wrong one, on whose word no job is dropped.
                if not await self._tools.ledger.read(leases.is_current, "pool", self._batch.pool, self._batch.fence):
                    self._end(attempt_pb2.OUTCOME_KIND_BACK_OFF, self._owed, _OTHER_LEDGER)
                    return
                self._end(attempt_pb2.OUTCOME_KIND_LEFT_QUEUE, self._owed - self._names.keys())
            self._tools.service.counters["attempts"] += len(self._names)
            await self._try_choice(0, [job_id for job_id in job_ids if job_id in self._names])
        except UnavailableError as error:
            self._end(attempt_pb2.OUTCOME_KIND_BACK_OFF, self._owed, Setback(step=STEP_RECORD, message=str(error)))
            raise
        finally:
            for cluster in list(self._unsettled):
                self._settle(cluster, None)
            self._end(attempt_pb2.OUTCOME_KIND_BACK_OFF, self._owed)

    def _read_queued(
        self, transaction: Transaction, job_ids: list[int]
    ) -> tuple[queries.Queued, dict[int, StoredTemplate]]:
        self._ledger_id = identity.ledger_id(transaction)
        singles, gang_ids = self._split(job_ids)
        queued, found = queries.queued_among(transaction, self._tools.templates, self._batch.pool, singles, gang_ids)
        if any(queued.earlier_runs):
            self._earlier_runs = {job: n for job, n in zip(queued.ids, queued.earlier_runs, strict=True) if n}
        if any(queued.group_ids):
            facts = groups.sizes_and_deadlines(transaction, set(filter(None, queued.group_ids)))
            self._group_facts = {job: facts[of] for job, of in zip(queued.ids, queued.group_ids, strict=True) if of}
            group_of = {job: of for job, of in zip(queued.ids, queued.group_ids, strict=True) if of}
            if values := groups.grid_values(transaction, group_of):
                pairs = zip(queued.ids, queued.template_ids, strict=True)
                self._own_pods = {job: fill(found[key].pod, values[job]) for job, key in pairs if job in values}
        return queued, found

    def _split(self, job_ids: Collection[int]) -> tuple[list[int], list[int]]:
        """Return those of the jobs that are single, and the gangs of the rest."""
        if not (gang_of := self._gang_of):
            return list(job_ids), []
        gang_ids = dict.fromkeys(gang_of[job_id] for job_id in job_ids if job_id in gang_of)
        return [job_id for job_id in job_ids if job_id not in gang_of], list(gang_ids)

    async def _try_choice(self, choice: int, job_ids: Sequence[int]) -> None:
        width = self._request.width
        column = self._request.candidates[choice::width] if choice < width else []
        candidates = dict(zip(self._batch.job_ids, column, strict=False))
        shares: dict[int, dict[int, str]] = {}
        exhausted = []
        for members in map(self._members.__getitem__, self._split(job_ids)[1]):
            places = [candidates.get(member, -1) for member in members]
            if min(places) < 0 or len({self._node_clusters[node] for node in places}) > 1:
                candidates.update(dict.fromkeys(members, -1))
        for job_id in job_ids:
            node = candidates.get(job_id, -1)
            if node < 0:
                exhausted.append(job_id)
            else:
                shares.setdefault(self._node_clusters[node], {})[job_id] = self._nodes[node]
        self._tools.service.counters["attempts_all_in_conflict"] += len(exhausted)
        self._end(attempt_pb2.OUTCOME_KIND_CONFLICT, exhausted, self._last_conflict)
        names = self._request.clusters
        tries = [self._try_cluster(choice, names[index], share) for index, share in shares.items()]
        await (tries[0] if len(tries) == 1 else asyncio.gather(*tries))

    async def _try_cluster(self, choice: int, cluster: str, nodes: dict[int, str]) -> None:
        try:
            reply = await self._reserve(choice, cluster, nodes)
        except UnavailableError as error:
            # Whatever was reserved stays inert and expires, since it is never recorded.
            log.warning("cluster %s reserved nothing: %s", cluster, error)
            self._settle(cluster, None, failed=True)
            setback = Setback(step=STEP_RESERVE, message=f'cluster "{cluster}" reserves nothing ({error})')
            self._end(attempt_pb2.OUTCOME_KIND_BACK_OFF, nodes, setback)
            return
        if choice == 0:
            self._settle(cluster, reply.version)
        uids = {job_id: uid for job_id, uid in zip(nodes, reply.uids, strict=True) if uid}
        if len(uids) == len(nodes):
            await self._record(choice, cluster, reply.version.incarnation, nodes, uids)
        else:
            refusals = {job_id: reply.refusals[job_id] for job_id in nodes if job_id not in uids}
            await asyncio.gather(
                self._record(choice, cluster, reply.version.incarnation, nodes, uids),
                self._handle_refusals(choice, cluster, refusals),
            )

    async def _reserve(self, choice: int, cluster: str, nodes: dict[int, str]) -> agent_pb.ReserveResponse:
        spans = self._spans("reserve", cluster, nodes, {"berth.candidate": choice + 1})
        request = self._write_reserve(choice, nodes, *self._split(nodes))
        request.traceparents.update(spans.traceparents)
        try:
            with (
                self._metrics.timing("reserve"),
                self._if_late(STEP_RESERVE, f'cluster "{cluster}" is slow to reserve room'),
            ):
                reply = await self._tools.agents.reserve(cluster, request)
                if request.gangs and len(reply.uids) < len(nodes):
                    await self._reserve_gangs_apart(choice, cluster, nodes, request, reply)
        except UnavailableError as error:
            spans.end({"error.type": "unavailable", "berth.reason": str(error)}, error=str(error))
            raise
        for job_id in spans.traceparents.keys() & reply.refusals.keys():
            refusal = reply.refusals[job_id]
            result = agent_pb.RefusalKind.Name(refusal.kind).removeprefix("REFUSAL_KIND_").lower()
            spans.set(job_id, {"berth.reason": refusal.message}, f"reserve {cluster}: {result}")
            spans.end({"berth.result": result}, [job_id], error=refusal.message or result)
        spans.end({"berth.result": "reserved"})
        return reply

    def _write_reserve(
        self, choice: int, nodes: Mapping[int, str], job_ids: Sequence[int], gang_ids: Sequence[int] = ()
    ) -> agent_pb.ReserveRequest:
        request = agent_pb.ReserveRequest(
            batch_id=self._batch.id,
            request_id=random.getrandbits(63),
            first_choice=choice == 0,
            pool=self._batch.pool,
            ledger_id=self._ledger_id,
            held=self._batch.held,
        )
        indexes: dict[tuple[int, str, bytes | None], int] = {}

        def write(message: agent_pb.ReserveRequest | agent_pb.GangRuns, ids: Sequence[int]) -> None:
            message.job_ids.extend(ids)
            message.job_names.extend([self._names[job_id] for job_id in ids])
            kinds = self._run_templates
            message.template_indexes.extend([indexes.setdefault(kinds[job_id], len(indexes)) for job_id in ids])
            message.nodes.extend([nodes[job_id] for job_id in ids])
            if self._completion_indexes:
                message.completion_indexes.extend([self._completion_indexes[job_id] for job_id in ids])
            if self._earlier_runs:
                message.run_numbers.extend([self._earlier_runs.get(job_id, 0) + 1 for job_id in ids])
            if self._group_facts and ids:
                sizes, deadlines = zip(*(self._group_facts.get(job_id, (0, 0.0)) for job_id in ids), strict=True)
                message.group_sizes.extend(sizes)
                if any(deadlines):
                    message.group_deadlines.extend(deadlines)

        write(request, job_ids)
        if gang_ids:
            place_of, members_ahead = {job_id: place for place, job_id in enumerate(nodes)}, 0
            for gang_id in gang_ids:
                members = self._members[gang_id]
                write(request.gangs.add(gang_id=gang_id, runs_ahead=place_of[members[0]] - members_ahead), members)
                members_ahead += len(members)
        for template_id, owner, own_pod in indexes:
            template = self._templates[template_id]
            request.templates.add(shape=template.shape, pod=own_pod or template.pod, user=owner)
        return request

    async def _reserve_gangs_apart(
        self,
        choice: int,
        cluster: str,
        nodes: Mapping[int, str],
        first: agent_pb.ReserveRequest,
        reply: agent_pb.ReserveResponse,
    ) -> None:
        """Complete the reply of an older agent, which saw only the single jobs and takes one gang to a request."""
        uids = dict(zip(first.job_ids, reply.uids, strict=True))
        requests = [self._write_reserve(choice, nodes, gang.job_ids) for gang in first.gangs]
        for request, gang in zip(requests, first.gangs, strict=True):
            request.gang_id, request.first_choice = gang.gang_id, False
        answers = await asyncio.gather(*(self._tools.agents.reserve(cluster, request) for request in requests))
        for request, answer in zip(requests, answers, strict=True):
            if answer.version.incarnation != reply.version.incarnation:
                raise UnavailableError("its agent has restarted")
            uids.update(zip(request.job_ids, answer.uids, strict=True))
            reply.refusals.MergeFrom(answer.refusals)
            reply.version.counter = max(reply.version.counter, answer.version.counter)
        reply.uids[:] = [uids[job_id] for job_id in nodes]

    async def _handle_refusals(self, choice: int, cluster: str, refusals: Mapping[int, agent_pb.Refusal]) -> None:
        conflicts = [job_id for job_id, refusal in refusals.items() if refusal.kind == agent_pb.REFUSAL_KIND_CONFLICT]
        self._metrics.count(CONFLICTS, (self._batch.pool, cluster), len(conflicts))
        if conflicts:
            message = f'cluster "{cluster}" refuses the nodes that are chosen ({refusals[conflicts[0]].message})'
            self._last_conflict = Setback(step=STEP_RESERVE, message=message)
        others: dict[tuple[int, str], list[int]] = {}
        for job_id, refusal in refusals.items():
            if refusal.kind != agent_pb.REFUSAL_KIND_CONFLICT:
                others.setdefault((refusal.kind, f'cluster "{cluster}": {refusal.message}'), []).append(job_id)

        async def store(kind: int, message: str, job_ids: list[int]) -> None:
            if kind == agent_pb.REFUSAL_KIND_BUSY:
                self._end(attempt_pb2.OUTCOME_KIND_BACK_OFF, job_ids, Setback(step=STEP_RESERVE, message=message))
            else:
                await self._tools.ledger.write(self._store_refusal, kind, message, job_ids)
                is_final = kind != agent_pb.REFUSAL_KIND_WAIT
                self._note(job_ids, f"{'refused' if is_final else 'told to wait'} by {cluster}", message, is_final)
            self._end(attempt_pb2.OUTCOME_KIND_LEFT_QUEUE, job_ids)

        await asyncio.gather(
            self._try_choice(choice + 1, conflicts), *(store(*key, ids) for key, ids in others.items())
        )

    def _store_refusal(self, transaction: Transaction, kind: int, message: str, job_ids: list[int]) -> None:
        """A job that was updated meanwhile is not the one that was refused."""
        updated = updates.changed_since(transaction, {job_id: self._template_ids[job_id] for job_id in job_ids})
        singles, gang_ids = self._split(set(job_ids) - self._with_gangs(updated))
        if kind == agent_pb.REFUSAL_KIND_WAIT:
            writes.delay(transaction, singles + gang_ids, message, _WAIT_SECONDS)
            return
        if gang_ids:
            writes.reject_gangs(transaction, gang_ids, message)
        if singles:
            writes.reject(transaction, singles, message)

    def _with_gangs(self, job_ids: set[int]) -> set[int]:
        return job_ids.union(*(self._members[gang_id] for gang_id in self._split(job_ids)[1]))

    async def _record_unless_updated(self, reserved: runs.Reserved) -> runs.Recorded:
        """The pool's queue reads an updated job anew, so here it counts as having left."""
        while True:
            try:
                return await self._tools.ledger.write(runs.record, reserved)
            except runs.UpdatedError as error:
                updated = self._with_gangs(error.job_ids)
                kept = [at for at, job_id in enumerate(reserved.job_ids) if job_id not in updated]
                reserved = reserved._replace(
                    job_ids=[reserved.job_ids[at] for at in kept],
                    nodes=[reserved.nodes[at] for at in kept],
                    uids=[reserved.uids[at] for at in kept],
                )

    async def _record(
        self, choice: int, cluster: str, incarnation: int, nodes: dict[int, str], uids: dict[int, str]
    ) -> None:
        if not uids:
            return
        spans = self._spans(
            "commit", cluster, {job_id: nodes[job_id] for job_id in self._traceparents if job_id in uids}
        )
        job_ids, names = list(uids), [nodes[job_id] for job_id in uids]
        reserved = runs.Reserved(
            self._batch.pool,
            self._batch.fence,
            cluster,
            incarnation,
            job_ids,
            names,
            list(uids.values()),
            self._split(job_ids)[1],
            self._earlier_runs,
            self._template_ids,
        )
        why_not = _TURNED_BACK
        try:
            with self._metrics.timing("record"), self._if_late(STEP_RECORD, "the ledger is slow to take a write"):
                recorded = await self._record_unless_updated(reserved)
        except runs.RunSinceError:
            recorded = runs.Recorded(turned_back=set(job_ids))
        except UnavailableError as error:
            # Aborting is safe even if the write did go through: the runs are then found gone, and placed again.
            log.warning("recorded nothing: %s", error)
            recorded, why_not = runs.Recorded(turned_back=set(job_ids)), str(error)
        if len(recorded.started) < len(uids):
            dropped = [job_id for job_id in job_ids if job_id not in recorded.started]
            request = agent_pb.AbortRequest(uids=[uids.pop(job_id) for job_id in dropped])
            self._tools.background.start(self._abort(cluster, incarnation, request))
            spans.end({"berth.result": "aborted"}, dropped, error="the ledger recorded no run")
        if uids:
            self._note(uids, f"placed in {cluster}", "", True)
            self._outbox.soon().bindings.add(batch_id=self._batch.id, job_ids=uids.keys(), choice=choice)
            commit = self._tools.background.start(self._commit(cluster, uids, spans))
            self._note_placed(cluster, nodes, uids)
            await asyncio.wait([commit], timeout=_COMMIT_PATIENCE_SECONDS)
        self._end(attempt_pb2.OUTCOME_KIND_BACK_OFF, recorded.turned_back, Setback(step=STEP_RECORD, message=why_not))
        self._end(attempt_pb2.OUTCOME_KIND_LEFT_QUEUE, job_ids)

    def _note(self, job_ids: Collection[int], outcome: str, reason: str, is_final: bool) -> None:
        for job_id in self._traceparents.keys() & set(job_ids) if self._traceparents else ():
            final = self._traceparents[job_id] if is_final else ""
            self._notes[job_id] = attempt_pb2.AttemptNote(outcome=outcome, reason=reason, final_traceparent=final)
            self._tools.service.tracer.keep(final)

    def _note_placed(self, cluster: str, nodes: dict[int, str], uids: dict[int, str]) -> None:
        for job_id, traceparent in self._traceparents.items():
            if job_id in uids:
                log.info("job %d goes to %s/%s", job_id, cluster, nodes[job_id], extra=about(job_id, traceparent))
        if self._metrics.enabled:
            self._metrics.count(PLACED, (self._batch.pool, cluster), len(uids))
            self._metrics.count(CONFLICTS, (self._batch.pool, cluster), 0)  # So that rate() sees the first.
            self._tools.background.start(self._measure_waits(list(uids)))

    async def _measure_waits(self, job_ids: list[int]) -> None:
        if rows := await self._tools.ledger.read(wait_times.before_latest_runs, job_ids):
            seconds, counts = zip(*rows, strict=True)
            self._metrics.observe(WAIT, (self._batch.pool,), np.repeat(seconds, counts))

    async def _commit(self, cluster: str, uids: dict[int, str], spans: JobSpans) -> None:
        """Start recorded runs. A failure settles nothing: the holder of the cluster's lease keeps asking."""
        request = agent_pb.CommitRequest(
            job_ids=uids.keys(), uids=uids.values(), traceparents=spans.traceparents.values()
        )
        try:
            with self._metrics.timing("commit"):
                reply = await self._tools.agents.commit(cluster, request)
        except BaseException:
            spans.end({"berth.result": "unknown"}, error="the cluster did not answer")
            raise
        # The next batch may be on its way while this is written.
        self._tools.background.start(self._record_starts(cluster, read_reports(reply.reports), spans))

    async def _record_starts(self, cluster: str, reports: list[RunReport], spans: JobSpans) -> None:
        try:
            await record_reports(self._tools.ledger, self._metrics, cluster, reports)
            for status, job_ids, _ in reports:
                spans.end({"berth.result": status.phase.name.lower()}, job_ids)
        finally:
            spans.end({"berth.result": "unknown"})

    async def _abort(self, cluster: str, incarnation: int, request: agent_pb.AbortRequest) -> None:
        try:
            if await self._tools.ledger.read(clusters.is_superseded, cluster, incarnation):
                request.superseded_incarnation = incarnation
        finally:
            await self._tools.agents.abort(cluster, request)

    def _spans(
        self, name: str, cluster: str, nodes: Mapping[int, str], more: Mapping[str, int] | None = None
    ) -> JobSpans:
        parents = {job_id: parent for job_id, parent in self._traceparents.items() if job_id in nodes}
        spans = self._tools.service.tracer.start(
            f"{name} {cluster}", parents, {"berth.cluster": cluster, **(more or {})}
        )
        for job_id in parents:
            spans.set(job_id, {"berth.node": nodes[job_id]})
        return spans

    def _settle(self, cluster: str, version: attempt_pb2.CacheVersion | None, *, failed: bool = False) -> None:
        self._unsettled.discard(cluster)
        # Samples name the batches that they count, so word of a success is not urgent.
        message = self._outbox.next() if version is None else self._outbox.soon()
        message.settlements.add(batch_id=self._batch.id, cluster=cluster, version=version, failed=failed)

    @contextlib.contextmanager
    def _if_late(self, step: attempt_pb2.Step.ValueType, message: str) -> Iterator[None]:
        """Tell the queue's owner what the batch waits for, if that takes long."""

        def tell() -> None:
            if self._owed:
                self._outbox.next().outcomes.append(late(self._batch.id, Setback(step=step, message=message)))

        timer = asyncio.get_running_loop().call_later(_LATE_SECONDS, tell)
        try:
            yield
        finally:
            timer.cancel()

    def _end(
        self, kind: attempt_pb2.OutcomeKind.ValueType, job_ids: Iterable[int], setback: Setback | None = None
    ) -> None:
        if ending := self._owed.intersection(job_ids):
            self._owed = self._owed - ending
            notes = {job_id: note for job_id, note in self._notes.items() if job_id in ending}
            self._outbox.next().outcomes.add(
                batch_id=self._batch.id, kind=kind, job_ids=ending, setback=setback, knows_gangs=True, notes=notes
            )


def _members_by_gang(batch: attempt_pb2.AttemptBatch) -> dict[int, Sequence[int]]:
    if batch.HasField("gang"):
        return {batch.gang.id: batch.job_ids[:]}
    return {gang.id: range(gang.first_member, gang.first_member + gang.size) for gang in batch.gangs}
