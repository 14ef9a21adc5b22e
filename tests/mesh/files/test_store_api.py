"""FileService, and nodes' calls, against a running Submit with each kind of store."""

import asyncio
import hashlib
import os
import queue
import stat

import grpc
import pytest

import berth
from berth_api.v1 import files_pb2 as pb
from berth_api.v1.files_pb2_grpc import FileServiceStub
from berth_api.v1.job_pb2 import JobSpec, JobTemplate
from berth_api.v1.submit_pb2 import SubmitJobsRequest
from berth_api.v1.submit_pb2_grpc import SubmitServiceStub
from tests.support.mesh import Mesh
from tests.support.s3 import shared_s3

MIB = 2**20
LIMITS = {"quotaPerUser": "8Mi", "maxArchiveSize": "6Mi", "maxArchiveEntries": 1000}


@pytest.fixture(scope="module", params=["folder", "s3"])
def module_mesh(request, tmp_path_factory):
    place = shared_s3().new_store() if request.param == "s3" else {"folder": "store"}
    with Mesh(tmp_path_factory.mktemp("mesh"), {"store": LIMITS | place}) as mesh:
        yield mesh


def sha(data):
    return hashlib.sha256(data).hexdigest()


class User:
    def __init__(self, mesh, channel, name):
        self.name = name
        self._stubs = FileServiceStub(channel), SubmitServiceStub(channel)
        self._metadata = ("authorization", f"Bearer {mesh.token}"), ("berth-as", name)

    def call(self, method, **fields):
        request = (SubmitJobsRequest if method == "SubmitJobs" else getattr(pb, f"{method}Request"))(**fields)
        return getattr(self._stubs[method == "SubmitJobs"], method)(request, metadata=self._metadata, timeout=60)

    def write(self, data):
        self.call("WriteChunk", digest=sha(data), data=data)
        return sha(data)

    def missing(self, *digests):
        return list(self.call("FindChunks", digests=digests).missing_digests)

    def finish(self, *indexes):
        digests = [self.write(index.SerializeToString()) for index in indexes]
        digest = self.write(pb.Archive(index_digests=digests).SerializeToString())
        self.call("FinishUpload", digest=digest)
        return digest

    def upload(self, *pieces):
        for piece in pieces:
            if self.missing(sha(piece)):
                self.write(piece)
        return self.finish(index_of(*pieces))

    def submit(self, *command, **fields):
        return self.call("SubmitJobs", jobs=[JobSpec(template=JobTemplate(command=command, **fields))]).ids[0]


def index_of(*pieces, path=b"data", mode=stat.S_IFREG | 0o644, target=b"", **changes):
    columns = {
        "paths": [path],
        "modes": [mode],
        "sizes": [sum(map(len, pieces))],
        "modify_times": [0],
        "targets": [target],
        "chunk_digests": list(map(sha, pieces)),
        "chunk_sizes": list(map(len, pieces)),
    }
    return pb.ArchiveIndex(**columns | changes)


def refusal(call, *arguments, **fields):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **fields)
    return caught.value.code().name, caught.value.details()


@pytest.fixture
def users(mesh, request):
    """Each test has users of its own, and so quotas of its own."""
    with grpc.insecure_channel(mesh.address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        yield [User(mesh, channel, f"{name}-{sha(request.node.name.encode())[:8]}") for name in ("ana", "bo")]


def test_a_chunk_is_stored_once_and_only_under_its_own_digest(users):
    ana, _ = users
    data = os.urandom(2 * MIB)
    assert ana.missing(sha(data)) == [sha(data)]
    assert refusal(ana.call, "WriteChunk", digest=sha(data), data=data[1:])[0] == "DATA_LOSS"
    assert refusal(ana.call, "WriteChunk", digest="../" + sha(data)[3:], data=data)[0] == "INVALID_ARGUMENT"
    assert "chunks of up to 2,097,152" in refusal(ana.write, data + b"!")[1]
    assert "up to 1,000 at once" in refusal(ana.missing, *[sha(data)] * 1001)[1]
    for _ in range(5):  # Five copies would pass the quota.
        ana.write(data)
    assert ana.missing(sha(data), sha(b"other")) == [sha(b"other")]


def test_another_users_upload_is_as_if_it_did_not_exist(users):
    ana, bo = users
    digest, unknown = ana.upload(b"secret"), sha(b"nobody has this")
    assert bo.missing(digest, sha(b"secret")) == [digest, sha(b"secret")]
    for attempt in (lambda each: bo.call("FinishUpload", digest=each), lambda each: bo.submit("true", upload=each)):
        (code, text), (other_code, other_text) = refusal(attempt, digest), refusal(attempt, unknown)
        assert (code, text.replace(digest[:12], unknown[:12])) == (other_code, other_text)
    assert "lacks the chunk" in refusal(bo.finish, index_of(b"secret"))[1]
    assert "has no upload" in refusal(ana.submit, "true", upload=sha(b"secret"))[1]  # A chunk, but no upload.
    assert ana.submit("true", upload=digest)


@pytest.mark.parametrize(
    ("index", "problem"),
    [
        (index_of(b"x", path=b"../up"), "not a path within its folder"),
        (index_of(b"x", path=b"/etc/x"), "not a path within its folder"),
        (index_of(mode=stat.S_IFLNK | 0o777, target=b"../.."), "leads out of its folder"),
        (index_of(mode=stat.S_IFCHR | 0o666), "not a file, a folder or a link"),
        (index_of(b"x", sizes=[2], chunk_sizes=[2]), "not of the size that its index gives"),
        (index_of(b"x", b"x", sizes=[3], chunk_sizes=[2, 1]), "two sizes"),
        (index_of(b"x", sizes=[5]), "do not add up"),
        (index_of(b"never sent"), "lacks the chunk"),
        (index_of(b"x", sizes=[7 * MIB]), "over 6,291,456 bytes"),
        (index_of(*[b"x"] * 5000), "make them larger"),
    ],
)
def test_a_malformed_archive_is_refused_and_no_job_can_name_it(users, index, problem):
    ana, _ = users
    ana.write(b"x")
    assert problem in refusal(ana.finish, index)[1]
    digest = sha(pb.Archive(index_digests=[sha(index.SerializeToString())]).SerializeToString())
    assert "has no upload" in refusal(ana.submit, "true", upload=digest)[1]


@pytest.mark.parametrize(
    ("index", "problem"), [(pb.ArchiveIndex(), "index is too long"), (index_of(), "over 1,000 files and folders")]
)
def test_an_index_that_repeats_one_part_is_refused_early(users, index, problem):
    ana, _ = users
    index.MergeFrom(pb.ArchiveIndex(**{field.name: list(value) * 99 for field, value in index.ListFields()}))
    digest = ana.write(pb.Archive(index_digests=[ana.write(index.SerializeToString())] * 15_000).SerializeToString())
    assert problem in refusal(ana.call, "FinishUpload", digest=digest)[1]


def test_results_are_only_for_their_owner_and_only_through_their_job(mesh, users):
    ana, bo = users
    code = ana.upload(b"code")
    job = ana.submit("sh", "-c", "printf result > out", upload=code, keep=["out"])
    own = bo.submit("touch", "out", keep=["out"])
    assert [each.state for each in mesh.client().wait_many([job, own], timeout=60)] == ["succeeded"] * 2
    (results,) = ana.call("ListResults", id=job).results
    assert ana.call("ReadChunk", job_id=job, digest=sha(b"result")).data == b"result"
    assert refusal(ana.call, "ReadChunk", job_id=job, digest=sha(b"code"))[0] == "NOT_FOUND"
    assert refusal(bo.call, "ListResults", id=job)[0] == "PERMISSION_DENIED"
    assert refusal(bo.call, "DeleteFiles", ids=[own, job])[0] == "PERMISSION_DENIED"
    for digest in (results.digest, sha(b"result")):
        assert refusal(bo.call, "ReadChunk", job_id=job, digest=digest)[0] == "PERMISSION_DENIED"
        assert refusal(bo.call, "ReadChunk", job_id=own, digest=digest)[0] == "NOT_FOUND"
    assert [each.id for each in bo.call("GetStoreUsage").jobs] == [own]
    assert mesh.client().download(job, to=mesh.folder / "as-administrator").size == 6
    assert "page token" in refusal(ana.call, "ListResults", id=job, page_token="-1")[1]


def test_a_full_quota_says_what_frees_room_and_that_works(mesh, users, tmp_path):
    ana, bo = users
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "data").write_bytes(os.urandom(5 * MIB))
    client = mesh.client(as_user=ana.name)
    job = client.wait(client.submit(berth.JobSpec(["false"], upload=tmp_path / "first")), timeout=60).id
    second = berth.JobSpec(["true"], upload=tmp_path / "second")
    with pytest.raises(berth.InvalidRequestError, match=r'do not fit in the 8Mi .* "berth files delete"'):
        client.submit(second)
    bo.upload(os.urandom(2 * MIB))
    assert mesh.cli("files", "--as", ana.name).stdout.splitlines()[1].split() == [job, "false", "yes", "5", "MiB"]
    client.delete_files(unused=True)
    assert 5 * MIB < client.store_usage().used < 5.1 * MIB
    assert mesh.cli("files", "delete", job, "--as", ana.name).stdout == "freed 5 MiB; 0 B of 8 MiB used\n"
    with pytest.raises(berth.InvalidRequestError, match="has been deleted"):
        client.retry(job)
    assert client.wait(client.submit(second), timeout=60).state == "succeeded"

    async def delete_all():
        async with berth.AsyncClient(state_dir=mesh.state_dir, as_user=ana.name) as other:
            await other.delete_files(each.id for each in (await other.store_usage()).jobs)
            return await other.store_usage()

    assert asyncio.run(delete_all()) == berth.StoreUsage(used=0, quota=8 * MIB, jobs=())


def test_senders_that_stall_hold_up_no_other_call_and_no_other_user(mesh, users):
    ana, bo = users
    with grpc.insecure_channel(mesh.address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        write, never = channel.stream_unary("/berth.v1.FileService/WriteChunk"), queue.SimpleQueue()
        names = [ana.name, "slow-1", "slow-2"] * 20
        metadata = [(("authorization", f"Bearer {mesh.token}"), ("berth-as", name)) for name in names]
        stalled = [write.future(iter(never.get, None), metadata=each) for each in metadata]
        try:
            assert User(mesh, channel, bo.name).upload(os.urandom(MIB))
            assert ana.missing(sha(b"x"))
            assert not any(call.done() for call in stalled)
        finally:
            for _ in stalled:
                never.put(None)


def test_a_full_store_refuses_uploads_and_charges_nothing(make_mesh, tmp_path):
    mesh = make_mesh({"store": {"folder": str(tmp_path / "store"), "keepFree": "1Ei"}})
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "main.py").write_text("pass")
    refused = mesh.cli("run", "--upload", tmp_path / "code", "--", "true", check=False)
    assert refused.returncode
    assert "the store is full" in refused.stderr
    assert mesh.client().store_usage().used == 0
    assert mesh.cli("run", "--", "echo", "fine").stdout == "fine\n"
