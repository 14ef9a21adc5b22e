"""The public calls for uploads and results."""

from berth_api.v1 import files_pb2 as pb
from berth_core.errors import InputError, NotFoundError
from berth_ledger.db.database import Transaction
from berth_ledger.files import archives, quota, references
from berth_ledger.files.references import Role
from berth_ledger.jobs import job_files
from berth_runtime.rpc.identity import caller
from berth_runtime.server.grpc_server import Context
from berth_runtime.service import Service
from berth_runtime.turns import paced
from berth_submit.api.authorization import require_own
from berth_submit.authors import author, note_acting
from berth_submit.files.archives import Archives
from berth_submit.files.chunks import Chunks, checked_digest
from berth_submit.files.deletion import delete_files
from berth_submit.files.traffic import count_bytes
from berth_submit.store import Store, parse_id
from berth_submit.views import read_page_token

CHUNK_CALLS = ("WriteChunk", "ReadChunk")
_MAX_DELETED = 1000


class FileServicer:
    def __init__(self, service: Service, store: Store, chunks: Chunks, archives: Archives) -> None:
        self._service = service
        self._store = store
        self._chunks = chunks
        self._archives = archives

    async def FindChunks(self, request: pb.FindChunksRequest, context: Context) -> pb.FindChunksResponse:
        missing = await self._chunks.missing(caller.get().user, request.digests)
        return pb.FindChunksResponse(missing_digests=missing, limits=self._archives.limits)

    async def WriteChunk(self, request: pb.WriteChunkRequest, context: Context) -> pb.WriteChunkResponse:
        digest, data = request.digest, request.data
        del request  # It holds a copy of the data.
        await note_acting(self._store.ledger, "files.upload")
        await self._chunks.write(caller.get().user, digest, data)
        count_bytes(self._service, "written", "clients", data)
        return pb.WriteChunkResponse()

    async def FinishUpload(self, request: pb.FinishUploadRequest, context: Context) -> pb.FinishUploadResponse:
        await note_acting(self._store.ledger, "files.upload")
        await self._archives.accept(caller.get().user, request.digest, archives.promise)
        return pb.FinishUploadResponse()

    async def ListResults(self, request: pb.ListResultsRequest, context: Context) -> pb.ListResultsResponse:
        job_id, start = parse_id(request.id), read_page_token(request.page_token)
        await require_own(self._store, [job_id], "download its results")
        await note_acting(self._store.ledger, "files.download", job_id)

        def respond(transaction: Transaction) -> pb.ListResultsResponse:
            found, more = job_files.results(transaction, self._store.templates, job_id, start)
            token = str(start + len(found)) if more else ""
            return pb.ListResultsResponse(results=map(describe_results, paced(found)), next_page_token=token)

        return await self._store.ledger.read(respond)

    async def ReadChunk(self, request: pb.ReadChunkRequest, context: Context) -> pb.ReadChunkResponse:
        job_id, digest = parse_id(request.job_id), checked_digest(request.digest)
        owners = await require_own(self._store, [job_id], "download its results")
        if not await self._store.ledger.read_briefly(references.reaches, job_id, [Role.RESULTS], digest):
            raise NotFoundError(
                "NO_SUCH_CHUNK",
                f"the results of job {job_id} have no chunk {digest[:12]}. "
                "They may have expired, or a later run may have replaced them. Ask for them again.",
            )
        await note_acting(self._store.ledger, "files.download", job_id)
        data = await self._chunks.read(owners[job_id], digest)
        count_bytes(self._service, "read", "clients", data)
        return pb.ReadChunkResponse(data=data)

    async def GetStoreUsage(self, request: pb.GetStoreUsageRequest, context: Context) -> pb.GetStoreUsageResponse:
        owner, most = caller.get().user, self._service.config.store.quota_per_user
        await note_acting(self._store.ledger, "job.list")

        def respond(transaction: Transaction) -> pb.GetStoreUsageResponse:
            jobs = (
                pb.JobFiles(id=str(job_id), name=name, ended=bool(ended), size=size)
                for job_id, name, ended, size in job_files.largest(transaction, owner)
            )
            return pb.GetStoreUsageResponse(used=quota.used_by(transaction, owner), quota=most, jobs=jobs)

        return await self._store.ledger.read(respond)

    async def DeleteFiles(self, request: pb.DeleteFilesRequest, context: Context) -> pb.DeleteFilesResponse:
        if len(request.ids) > _MAX_DELETED:
            raise InputError(f"the call names {len(request.ids):,} jobs; name up to {_MAX_DELETED:,} at once")
        job_ids = list(map(parse_id, request.ids))
        by = author(request.reason)
        await require_own(self._store, job_ids, "delete its files")
        await delete_files(self._store.ledger, job_ids, caller.get().user if request.unused else None, by)
        return pb.DeleteFilesResponse()


def describe_results(found: job_files.Results) -> pb.JobResults:
    results = pb.JobResults(
        job_id=str(found.job_id), index=found.member_index, run=found.run or 0, problem=_problem(found)
    )
    if found.digest and found.file_count:
        results.digest, results.size, results.file_count = found.digest, found.size or 0, found.file_count
    return results


def _problem(found: job_files.Results) -> str:
    if not found.keeps:
        return 'it keeps no files; name them with "--keep" when you submit a job'
    if found.digest and found.file_count:
        if found.run == found.runs:
            return "" if found.finished else f"these are the results of run {found.run}, and the job has not ended"
        later = f"run {found.runs} stored none" if found.finished else "the job has not ended"
        return f"these are the results of run {found.run}, and {later}"
    if not found.finished:
        return "it has not ended yet, and its files are stored when a run ends"
    if not found.runs:
        return "it never ran"
    if found.run is None:
        return 'its results were not stored; "berth get" says how it ended'
    if found.digest is None:
        return "its results have expired or were deleted; store.resultSeconds sets how long they stay"
    return "no file matched the patterns to keep"
