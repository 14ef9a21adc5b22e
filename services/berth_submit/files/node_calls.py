"""Answers the calls that nodes make to the store. A node is trusted only with the files of its cluster's runs."""

import functools
import time

from berth_api.v1.store_relay_pb2 import CallStoreRequest, CallStoreResponse, InputPart, RunArchives
from berth_core.errors import InputError, NotFoundError, RefusedError, UnavailableError
from berth_ledger.db.database import Transaction
from berth_ledger.files import checkpoints, references
from berth_ledger.files.references import Role
from berth_ledger.jobs import inputs, job_files
from berth_ledger.jobs.job_files import RunFiles
from berth_runtime.errors import CallError
from berth_runtime.server.chunk_places import ChunkPlaces
from berth_runtime.service import Service
from berth_runtime.turns import served_user
from berth_submit.files.archives import Archives
from berth_submit.files.chunks import Chunks, checked_digest
from berth_submit.files.traffic import count_bytes
from berth_submit.files.transfer_spans import TransferSpans
from berth_submit.store import Store

_REMEMBER_SECONDS = 5.0
_MAX_UID_LENGTH = 256


class NodeCalls:
    def __init__(self, service: Service, store: Store, chunks: Chunks, archives: Archives) -> None:
        self._service = service
        self._store = store
        self._chunks = chunks
        self._archives = archives
        self._runs: dict[tuple[int, str, str], RunFiles] = {}
        self._forget_at = 0.0
        self._spans = TransferSpans(service.tracer)
        self._places = ChunkPlaces()  # Runs stand in for users, so that a sweep on many nodes may use them all.

    async def answer(self, cluster: str, call: CallStoreRequest) -> CallStoreResponse:
        run, since, fetched = None, time.time(), ""
        try:
            run = await self._find_run(call.job_id, call.uid[:_MAX_UID_LENGTH], cluster)
            before = served_user.set(run.owner)  # Its costly work takes its owner's turns.
            try:
                fetched = await self._source(run, call)
                answer = await self._answer(run, call)
            finally:
                served_user.reset(before)
        except (InputError, RefusedError, CallError, UnavailableError) as error:
            answer = CallStoreResponse(problem=str(error), refused=not isinstance(error, UnavailableError))
        if run and run.traceparent:
            self._spans.note(run, call, since, fetched, len(answer.data or call.write.data), answer.problem)
        return answer

    async def _source(self, run: RunFiles, call: CallStoreRequest) -> str:
        """Return which of a run's files a call reads, if it reads any. Refuse one for files that it may not read."""
        kind = call.WhichOneof("call")
        if kind not in ("list_input", "read_digest"):
            return ""
        _require_open(run)
        if kind == "list_input":
            return "inputs"
        digest = checked_digest(call.read_digest)
        if source := await self._store.ledger.read_briefly(_source_of, run, digest, call.holder_id):
            return source
        what = "the inputs" if call.holder_id else "the upload and the checkpoint"
        raise NotFoundError("NO_SUCH_CHUNK", f"{what} of job {run.job_id} have no chunk {digest[:12]}")

    async def _find_run(self, job_id: int, uid: str, cluster: str) -> RunFiles:
        if time.monotonic() >= self._forget_at:
            self._runs, self._forget_at = {}, time.monotonic() + _REMEMBER_SECONDS
        key = job_id, uid, cluster
        run = self._runs.get(key) or await self._store.ledger.read_briefly(
            job_files.of_run, self._store.templates, *key
        )
        if run is None:
            raise NotFoundError("NO_SUCH_RUN", f'the ledger has no such run of job {job_id} in the cluster "{cluster}"')
        self._runs[key] = run
        return run

    async def _answer(self, run: RunFiles, call: CallStoreRequest) -> CallStoreResponse:
        kind, ledger = call.WhichOneof("call"), self._store.ledger
        if kind == "describe":
            if call.describe.limits_only:
                return CallStoreResponse(limits=self._archives.limits)
            return await self._describe(run)
        if kind == "list_input":
            found, start = await ledger.read(inputs.parts, run.job_id, call.list_input.name, call.list_input.start)
            parts = (InputPart(folder=each.folder, job_id=each.job_id, digest=each.digest) for each in found)
            return CallStoreResponse(parts=parts, next_start=start)
        if kind == "read_digest":
            async with self._places.take(call.uid):
                data = await self._chunks.read(run.owner, call.read_digest)
            count_bytes(self._service, "read", "nodes", data)
            return CallStoreResponse(data=data)
        if kind is None:
            raise InputError("this Submit does not know the call; upgrade it")
        if not (run.settings.keep or run.settings.checkpoint):
            raise InputError(f"job {run.job_id} stores no files")
        if kind == "find":
            return CallStoreResponse(missing_digests=await self._chunks.missing(run.owner, call.find.digests))
        if kind == "write":
            async with self._places.take(call.uid):
                await self._chunks.write(run.owner, call.write.digest, data := call.write.data)
            count_bytes(self._service, "written", "nodes", data)
        else:
            await self._record(run, call.record)
        return CallStoreResponse()

    async def _describe(self, run: RunFiles) -> CallStoreResponse:
        _require_open(run)
        answer = CallStoreResponse(upload=run.settings.upload, limits=self._archives.limits)
        if run.settings.inputs:
            answer.inputs.extend(await self._store.ledger.read_briefly(inputs.of_job, run.job_id))
        if run.settings.checkpoint and run.number > 1:
            found = await self._store.ledger.read_briefly(checkpoints.before_run, run.job_id, run.number)
            answer.checkpoint = found.digest
            if (last := found.last_started) > found.run:
                start = f"from that of run {found.run}" if found.run else "with none"
                answer.notice = (
                    f"the store has no checkpoint from run {last}, so this run starts {start}. "
                    f'"berth get {run.job_id}" shows how run {last} ended.'
                )
        return answer

    async def _record(self, run: RunFiles, stored: RunArchives) -> None:
        if (stored.results and not run.settings.keep) or (stored.checkpoint and not run.settings.checkpoint):
            raise InputError(f"job {run.job_id} does not ask for those files to be stored")
        for role, digest in ((Role.CHECKPOINT, stored.checkpoint), (Role.RESULTS, stored.results)):
            if digest:
                await self._archives.accept(run.owner, digest, functools.partial(_keep, run, role))


def _require_open(run: RunFiles) -> None:
    if run.has_ended:  # Its job may have gone on elsewhere.
        raise RefusedError("RUN_ENDED", f"run {run.number} of job {run.job_id} has ended, and can only store files")


def _keep(run: RunFiles, role: Role, transaction: Transaction, archive_id: int) -> None:
    references.record(transaction, run.job_id, run.number, role, archive_id)


def _source_of(transaction: Transaction, run: RunFiles, digest: str, holder_id: int) -> str | None:
    if holder_id:
        return "inputs" if inputs.reaches(transaction, run.job_id, holder_id, digest) else None
    if references.reaches(transaction, run.top_id, [Role.UPLOAD], digest, run.settings.upload):
        return "upload"
    roles = [Role.CHECKPOINT, Role.OUTDATED]
    return "checkpoint" if references.reaches(transaction, run.job_id, roles, digest, before_run=run.number) else None
