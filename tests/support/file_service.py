"""FileService's calls on a dict, for tests of the client's own logic."""

from berth._files.uploading import upload
from berth_api.v1 import files_pb2 as pb
from berth_runtime.archives.unpacking import list_archive


class FileService:
    def __init__(self, max_bytes=2**30, max_entries=10_000):
        self.limits = pb.ArchiveLimits(max_bytes=max_bytes, max_entries=max_entries)
        self.chunks, self.results, self.calls = {}, [], []

    def __call__(self, method, request):
        self.calls.append(method)
        match method:
            case "FindChunks":
                return pb.FindChunksResponse(missing_digests=set(request.digests) - {*self.chunks}, limits=self.limits)
            case "WriteChunk":
                self.chunks[request.digest] = request.data
            case "ListResults":
                return pb.ListResultsResponse(results=self.results)
            case "ReadChunk":
                return pb.ReadChunkResponse(data=self.chunks[request.digest])
        return None

    def keep(self, folder, index=None):
        """Make a folder's files the results of the job, or of a member."""
        digest = upload(self, str(folder), None)
        count = len(list_archive(digest, self.chunks.get).entries)
        self.results.append(pb.JobResults(job_id="7", index=index, digest=digest, file_count=count))


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def read_files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
