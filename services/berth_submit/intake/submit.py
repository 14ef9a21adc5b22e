"""Validates a request, and stores its jobs."""

import hashlib
import logging
import re
import time
from functools import partial

import grpc
from msgspec.structs import replace

from berth_api.v1.job_pb2 import Manifest
from berth_api.v1.submit_pb2 import SubmitJobsRequest, SubmitJobsResponse
from berth_core.errors import InputError, RefusedError
from berth_core.jobspec.files import files_of
from berth_core.model import Ability, Template
from berth_core.syntax.steps import Steps
from berth_ledger import audit, clusters, idempotency
from berth_ledger.db.database import LedgerFullError, Transaction
from berth_ledger.jobs import admission, audit_entries, inputs, writes
from berth_ledger.jobs.templates import Encoded, look_up
from berth_runtime.errors import CallError
from berth_runtime.rpc.identity import Caller
from berth_runtime.service import Service
from berth_runtime.telemetry.logs import about
from berth_runtime.telemetry.tracing import JobSpans
from berth_runtime.turns import paced, request_bytes
from berth_submit.authors import author
from berth_submit.intake.job_limits import JobLimits
from berth_submit.intake.pacing import Pacer
from berth_submit.intake.validation import MAX_JOBS, Accepted, Intake, check_limits
from berth_submit.store import Store

log = logging.getLogger(__name__)

_ABILITIES_SECONDS = 5.0
_FEW_TEMPLATES = 200  # More are encoded and looked up in their user's turn.
_TRACE_BURST_SECONDS = 5.0
_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-([0-9a-f]{2})")


class Submitter:
    def __init__(self, service: Service, store: Store, job_limits: JobLimits) -> None:
        self._job_limits = job_limits
        self._config = service.config
        self._agents = service.agents
        self._tracer = service.tracer
        self._metrics = service.metrics
        self._ledger = store.ledger
        config = service.config
        host_rules = {pool.name: pool.host_rules for pool in config.pools}
        self._intake = Intake(
            config.pool_names, config.default_pool_name, config.presets(), host_rules, config.time_limits
        )
        self._configured_at = time.time()
        self._pacer = Pacer()
        self._abilities = (frozenset(Ability), 0.0)
        self._trace_budget = (0.0, float("-inf"))

    async def submit(self, request: SubmitJobsRequest, who: Caller, traceparent: str) -> SubmitJobsResponse:
        try:
            with self._metrics.timing("submit"):
                return await self._submit(request, who, traceparent)
        except LedgerFullError as error:
            message = f"nothing was submitted: {error}. Free some space there, then submit again."
            raise CallError(grpc.StatusCode.RESOURCE_EXHAUSTED, "LEDGER_FULL", message) from None

    async def _submit(self, request: SubmitJobsRequest, who: Caller, traceparent: str) -> SubmitJobsResponse:
        size = request_bytes.get() or request.ByteSize()  # Which copies all of it.
        reading = self._read(request, size, await self._fleet_abilities())
        digest, accepted = await self._pacer.run(reading, size, has_files=bool(request.manifests))
        key = idempotency.Request(who.user, request.request_id, digest)
        try:
            if isinstance(accepted, str):
                raise InputError(accepted)
            members = sum(policy.size for policy in accepted.groups.values())
            count = len(accepted.names) - len(accepted.groups) + members
            async with self._job_limits.room_for(who.user, count):
                ids = await self._store(key, accepted, who, traceparent, count)
                self._job_limits.note(who.user, count, ids[-1] + members)
        except (InputError, RefusedError, CallError):
            # A repeat gets the first answer, even if the fleet or the backlog has changed so that it is now refused.
            earlier = await self._ledger.read(idempotency.earlier_answer, key)
            if earlier is None:
                raise
            return SubmitJobsResponse(ids=map(str, earlier))
        warnings = accepted.warnings
        # A warning quotes the pool's limit of today, and the jobs of a repeat may have been given another.
        may_be_stale = bool(warnings and key.id and self._config.time_limits)
        if may_be_stale and await self._ledger.read_at_once(idempotency.came_before, key, self._configured_at):
            warnings = []
        return SubmitJobsResponse(ids=map(str, ids), warnings=warnings)

    async def _store(
        self, key: idempotency.Request, accepted: Accepted, who: Caller, traceparent: str, count: int
    ) -> range:
        always = Ability.USER_ACCOUNTS in await self._fleet_abilities()

        def prepare(transaction: Transaction | None) -> writes.Submission:
            templates = _for_user(accepted.templates, who.user, always)
            members = {at: _members_for_user(pods, who.user, always) for at, pods in accepted.members.items()}
            submission = writes.Submission(key, accepted.names, templates, accepted.groups, {}, who.token, members)
            submission = submission._replace(dependencies=accepted.waits.dependencies, held=accepted.held)
            encoded = submission.encode()
            encoded = look_up(transaction, encoded) if transaction else encoded
            return submission._replace(person=who.person or None, encoded=encoded, uploads=_uploads(accepted, encoded))

        is_quick = len(set(map(id, accepted.templates))) + sum(map(len, accepted.members.values())) <= _FEW_TEMPLATES
        submission = prepare(None) if is_quick else await self._ledger.read(prepare)
        spans = self._start_traces(len(accepted.names), traceparent)
        submission = submission._replace(traceparents=spans.traceparents)
        conditions = (each for some in submission.dependencies.values() for each in some)
        edges = sum(len(each.job_ids) + len(each.positions) for each in conditions)
        # A short request can make a million members, so the turns at reading it do not space these writes out.
        write = self._ledger.write_piece if count + edges > MAX_JOBS else self._ledger.write
        submit = partial(_submit_for_user, author()) if who.administrator else admission.submit
        try:
            ids = await write(submit, submission, accepted.waits.inputs)
            for position, parent in spans.traceparents.items():
                job_id, name = ids[position], accepted.names[position]
                spans.set(position, {"berth.job.id": str(job_id), "berth.job.name": name})
                log.info('%s submitted job %d, "%s"', who.user, job_id, name, extra=about(job_id, parent))
        finally:
            spans.end({"berth.user": who.user})
        return ids

    def _read(
        self, request: SubmitJobsRequest, size: int, abilities: frozenset[Ability]
    ) -> Steps[tuple[bytes, Accepted | str]]:
        """Return the request's digest, and its jobs or why they are refused."""
        yield from check_limits(request, size)
        digest = _digest(request) if request.request_id else b""
        try:
            return digest, (yield from self._intake.read_in_steps(request, abilities))
        except InputError as error:
            return digest, str(error)  # The error itself would keep all that was parsed alive.

    async def _fleet_abilities(self) -> frozenset[Ability]:
        if time.monotonic() >= self._abilities[1]:
            known = await self._ledger.read_at_once(clusters.abilities)
            names = self._agents.clusters
            if not names or not names <= known.keys():
                return frozenset(Ability)  # A cluster that has never been in contact may be able to run anything.
            able = frozenset(ability for ability in Ability if any(ability in known[name] for name in names))
            self._abilities = able, time.monotonic() + _ABILITIES_SECONDS
        return self._abilities[0]

    def _start_traces(self, count: int, traceparent: str) -> JobSpans:
        if not self._tracer.enabled:
            return JobSpans({}, {})
        valid = _TRACEPARENT.fullmatch(traceparent)
        if valid and int(valid[1], 16) & 1:
            return self._tracer.start("submit", dict.fromkeys(range(count), traceparent))
        rate, now = self._config.traced_jobs_per_second, time.monotonic()
        budget, since = self._trace_budget
        budget = min(budget + rate * min(now - since, 1e6), max(rate * _TRACE_BURST_SECONDS, 1))
        traced = min(count, int(budget))
        self._trace_budget = budget - traced, now
        return self._tracer.start("submit", dict.fromkeys(range(traced), ""))


def _submit_for_user(
    by: audit.Author, transaction: Transaction, submission: writes.Submission, named: inputs.Named | None
) -> range:
    is_new = idempotency.earlier_answer(transaction, submission.request) is None
    ids = admission.submit(transaction, submission, named)
    if is_new:
        target = f"{by.acting_for}/{audit_entries.ranges(ids)}"
        audit.note(transaction, by, "job.submit", target, None, {"state": "queued"})
    return ids


def _for_user(templates: list[Template], user: str, always: bool) -> list[Template]:
    """Name the user in the shapes that a cluster may need it in. Other jobs share their shapes with everyone's."""
    owned = {
        key: replace(template, shape=replace(template.shape, rules=replace(template.shape.rules, user=user)))
        for key, template in paced({id(each): each for each in templates}.items())  # Equal templates are one object.
        if always or Ability.CONTAINERS in template.shape.rules.needs
    }
    return [owned.get(id(template), template) for template in templates] if owned else templates


def _members_for_user(members: list[tuple[str, Template]], user: str, always: bool) -> list[tuple[str, Template]]:
    templates = _for_user([template for _, template in members], user, always)
    return [(name, template) for (name, _), template in zip(members, templates, strict=True)]


def _uploads(accepted: Accepted, encoded: Encoded) -> dict[int, set[str]]:
    named = {
        key: files.upload for key, row in paced(encoded.rows.items()) if (files := files_of(row[1])) and files.upload
    }
    if not named:
        return {}
    positions = [*range(len(accepted.names)), *(at for at, pods in accepted.members.items() for _ in pods)]
    uploads: dict[int, set[str]] = {}
    for position, key in zip(positions, encoded.digests, strict=True):
        if key in named:
            uploads.setdefault(position, set()).add(named[key])
    return uploads


def _digest(request: SubmitJobsRequest) -> bytes:
    """Sum up a request's content. A file's name is not part of it."""
    digest = hashlib.sha256(SubmitJobsRequest(jobs=request.jobs).SerializeToString(deterministic=True))
    for manifest in request.manifests:
        digest.update(hashlib.sha256(manifest.content).digest())
        if manifest.uploads:
            digest.update(Manifest(uploads=manifest.uploads).SerializeToString(deterministic=True))
    return digest.digest()
