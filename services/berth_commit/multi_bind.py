"""The two-phase commit of one batch: reserve, record, commit, and on a conflict the next candidate."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from berth_api.v1 import attempt_pb2
from berth_api.v1 import cluster_agent_pb2 as agent_pb
from berth_api.v1.attempt_pb2 import STEP_DECISION, STEP_RECORD, STEP_RESERVE, Setback
from berth_api.v1.commit_pb2 import MultiBindRequest, MultiBindResponse
from berth_commit.agents import Agents
from berth_commit.batch_jobs import BatchJobs
from berth_commit.batch_traces import BatchTraces, end_reserve
from berth_commit.run_ends import record_reports
from berth_core.errors import UnavailableError
from berth_core.model import RunReport
from berth_ledger import clusters, leases
from berth_ledger.db.database import BRIEF_ROWS, Ledger, Transaction
from berth_ledger.jobs import runs, updates, writes
from berth_ledger.jobs.reads import wait_times
from berth_ledger.jobs.templates import TemplateCache
from berth_runtime.proto_codec import read_reports
from berth_runtime.rpc.batch_streams import Outbox, late
from berth_runtime.service import Service
from berth_runtime.tasks import Background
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
        self._batch = request.batch
        self._jobs = BatchJobs(request.batch)
        self._traces = BatchTraces(tools.service.tracer, request.batch)
        self._outbox = outbox
        self._nodes = request.nodes[:]
        self._node_clusters = request.node_clusters[:]
        self._owed = set(request.batch.job_ids)
        self._unsettled = set(request.clusters)
        self._last_conflict: Setback | None = None

    async def run(self) -> None:
        try:
            job_ids = self._batch.job_ids[:]
            if self._batch.gangs and not self._request.knows_gangs:
                self._end(attempt_pb2.OUTCOME_KIND_BACK_OFF, self._jobs.gang_of, _OLD_DECISION)
                job_ids = [job_id for job_id in job_ids if job_id not in self._jobs.gang_of]
            read = self._tools.ledger.read_briefly if len(job_ids) <= BRIEF_ROWS else self._tools.ledger.read
            await read(self._jobs.read, self._tools.templates, job_ids)
            if len(self._jobs.names) < len(job_ids):
                # A ledger that lacks the batch's lease may be the wrong one, on whose word no job is dropped.
                if not await self._tools.ledger.read(leases.is_current, "pool", self._batch.pool, self._batch.fence):
                    self._end(attempt_pb2.OUTCOME_KIND_BACK_OFF, self._owed, _OTHER_LEDGER)
                    return
                self._end(attempt_pb2.OUTCOME_KIND_LEFT_QUEUE, self._owed - self._jobs.names.keys())
            self._tools.service.counters["attempts"] += len(self._jobs.names)
            await self._try_choice(0, [job_id for job_id in job_ids if job_id in self._jobs.names])
        except UnavailableError as error:
            self._end(attempt_pb2.OUTCOME_KIND_BACK_OFF, self._owed, Setback(step=STEP_RECORD, message=str(error)))
            raise
        finally:
            for cluster in list(self._unsettled):
                self._settle(cluster, None)
            self._end(attempt_pb2.OUTCOME_KIND_BACK_OFF, self._owed)

    async def _try_choice(self, choice: int, job_ids: Sequence[int]) -> None:
        width = self._request.width
        column = self._request.candidates[choice::width] if choice < width else []
        candidates = dict(zip(self._batch.job_ids, column, strict=False))
        shares: dict[int, dict[int, str]] = {}
        exhausted = []
        for members in map(self._jobs.members.__getitem__, self._jobs.split(job_ids)[1]):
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
        spans = self._traces.start("reserve", cluster, nodes, nodes, {"berth.candidate": choice + 1})
        request = self._jobs.write_reserve(choice, nodes, *self._jobs.split(nodes))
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
        end_reserve(spans, cluster, reply.refusals)
        return reply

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
        requests = [self._jobs.write_reserve(choice, nodes, gang.job_ids) for gang in first.gangs]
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
                self._traces.note(
                    job_ids, f"{'refused' if is_final else 'told to wait'} by {cluster}", message, is_final
                )
            self._end(attempt_pb2.OUTCOME_KIND_LEFT_QUEUE, job_ids)

        await asyncio.gather(
            self._try_choice(choice + 1, conflicts), *(store(*key, ids) for key, ids in others.items())
        )

    def _store_refusal(self, transaction: Transaction, kind: int, message: str, job_ids: list[int]) -> None:
        """A job that was updated meanwhile is not the one that was refused."""
        updated = updates.changed_since(transaction, {job_id: self._jobs.template_ids[job_id] for job_id in job_ids})
        singles, gang_ids = self._jobs.split(set(job_ids) - self._jobs.with_gangs(updated))
        if kind == agent_pb.REFUSAL_KIND_WAIT:
            writes.delay(transaction, singles + gang_ids, message, _WAIT_SECONDS)
            return
        if gang_ids:
            writes.reject_gangs(transaction, gang_ids, message)
        if singles:
            writes.reject(transaction, singles, message)

    async def _record_unless_updated(self, reserved: runs.Reserved) -> runs.Recorded:
        """The pool's queue reads an updated job anew, so here it counts as having left."""
        while True:
            try:
                return await self._tools.ledger.write(runs.record, reserved)
            except runs.UpdatedError as error:
                updated = self._jobs.with_gangs(error.job_ids)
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
        spans = self._traces.start("commit", cluster, nodes, uids)
        job_ids, names = list(uids), [nodes[job_id] for job_id in uids]
        reserved = runs.Reserved(
            self._batch.pool,
            self._batch.fence,
            cluster,
            incarnation,
            job_ids,
            names,
            list(uids.values()),
            self._jobs.split(job_ids)[1],
            self._jobs.earlier_runs,
            self._jobs.template_ids,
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
            self._traces.note(uids, f"placed in {cluster}", "", True)
            self._outbox.soon().bindings.add(batch_id=self._batch.id, job_ids=uids.keys(), choice=choice)
            commit = self._tools.background.start(self._commit(cluster, uids, spans))
            self._note_placed(cluster, nodes, uids)
            await asyncio.wait([commit], timeout=_COMMIT_PATIENCE_SECONDS)
        self._end(attempt_pb2.OUTCOME_KIND_BACK_OFF, recorded.turned_back, Setback(step=STEP_RECORD, message=why_not))
        self._end(attempt_pb2.OUTCOME_KIND_LEFT_QUEUE, job_ids)

    def _note_placed(self, cluster: str, nodes: dict[int, str], uids: dict[int, str]) -> None:
        self._traces.log_placed(cluster, nodes, uids)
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
            await record_reports(self._tools.ledger, self._metrics, cluster, reports, is_reply=True)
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
            notes = self._traces.notes_of(ending)
            self._outbox.next().outcomes.add(
                batch_id=self._batch.id, kind=kind, job_ids=ending, setback=setback, knows_gangs=True, notes=notes
            )
