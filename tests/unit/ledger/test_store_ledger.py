"""The store's rules, on a real ledger and a real folder, with a clock that the tests move."""

import contextlib
import functools
import hashlib
import random
import stat
from collections import Counter
from types import SimpleNamespace

import pytest

from berth_api.v1.files_pb2 import Archive, ArchiveIndex, FindChunksRequest, WriteChunkRequest
from berth_api.v1.store_relay_pb2 import CallStoreRequest, DescribeRunFiles, ListInputParts, RunArchives
from berth_connectors.files.carrier import Cargo, Carrier, StoreAccess
from berth_connectors.files.keeper import RunFiles
from berth_core.errors import NotFoundError, RefusedError, UnavailableError
from berth_core.lifecycle.dependencies import Dependency, DependencyKind
from berth_core.model import EndReason, GroupPolicy, Phase, Template
from berth_ledger.files import archives, chunks, quota, references
from berth_ledger.idempotency import Request
from berth_ledger.jobs import admission, cancels, inputs, job_files, writes
from berth_ledger.jobs.templates import TemplateCache
from berth_runtime.blobs.folder import FolderBlobs
from berth_runtime.config.schema import Retention
from berth_runtime.config.store import StoreSettings
from berth_runtime.errors import CallError
from berth_runtime.telemetry.metrics import Metrics
from berth_submit.api.files import describe_results
from berth_submit.files import archives as checking
from berth_submit.files.chunks import Chunks
from berth_submit.files.collection import collect_piece
from berth_submit.files.deletion import delete_files
from berth_submit.files.node_calls import NodeCalls
from berth_submit.files.own_store import OwnStore
from berth_submit.housekeeping import prune
from berth_submit.store import Store
from tests.support.core import make_shape

DAY = 86_400
RESULT_SECONDS = 3 * DAY


def sha(data):
    return hashlib.sha256(data).hexdigest()


def chunks_of(*pieces):
    """Return all the chunks of an archive with a file for each piece. The last is the archive's own."""
    count = len(pieces)
    index = ArchiveIndex(
        paths=[b"%d" % number for number in range(count)],
        modes=[stat.S_IFREG | 0o644] * count,
        sizes=map(len, pieces),
        modify_times=[0] * count,
        targets=[b""] * count,
        chunk_digests=map(sha, pieces),
        chunk_sizes=map(len, pieces),
    ).SerializeToString()
    return [*pieces, index, Archive(index_digests=[sha(index)]).SerializeToString()]


class World:
    def __init__(self, books, folder, most="1Gi"):
        self.books, self.run, self.ledger, self.ahead = books, books.run, books.ledger, 0
        begin = self.ledger.transaction

        @contextlib.contextmanager
        def later(*, writing):
            with begin(writing=writing) as transaction:
                transaction.now += self.ahead
                yield transaction

        self.ledger.transaction = later
        settings = StoreSettings(quotaPerUser=most)
        service = SimpleNamespace(
            config=SimpleNamespace(store=settings), counters=Counter(), metrics=Metrics(), tracer=None
        )
        self.blobs = FolderBlobs(folder / "store", 0)
        self.chunks = Chunks(service, self.ledger, OwnStore(self.blobs, self.ledger, settings))
        self.archives = checking.Archives(settings, self.ledger, self.chunks)
        self.nodes = NodeCalls(service, Store(self.ledger, None, TemplateCache()), self.chunks, self.archives)

    def send(self, *pieces, owner="ana"):
        """Return the archive's digest."""
        for data in chunks_of(*pieces):
            if self.run(self.chunks.missing(owner, [sha(data)])):
                self.run(self.chunks.write(owner, sha(data), data))
        return sha(data)

    def finish(self, digest, owner="ana"):
        self.run(self.archives.accept(owner, digest, archives.promise))
        return digest

    def upload(self, *pieces, owner="ana"):
        return self.finish(self.send(*pieces, owner=owner), owner)

    def submit(self, upload="", owner="ana", size=0, keep="*", inputs=None, kind=DependencyKind.SUCCESS):
        notes = f'"berth/upload": "{upload}", "berth/keep": "{keep}", "berth/checkpoint": "true"'
        notes += ', "berth/has-inputs": "true"' * bool(inputs)
        template = Template(f'{{"metadata": {{"annotations": {{{notes}}}}}}}'.encode(), make_shape(cpu=1))
        groups, uploads = {0: GroupPolicy(size, size)} if size else {}, {0: {upload}} if upload else {}
        submission = writes.Submission(Request(owner), ["job"], [template], groups, uploads=uploads)
        if named := {name: Dependency(kind, [job_id]) for name, job_id in (inputs or {}).items()}:
            submission = submission._replace(dependencies={0: list(named.values())})
            return self.books.write(admission.submit, submission, {0: named})[0]
        return self.books.write(writes.submit, submission)[0]

    def succeed(self, job_id, *pieces):
        digest = self.store(run := self.start(job_id), "results", *pieces)
        self.end(run)
        return digest

    def start(self, job_id):
        uid = f"{job_id}-{self.books.job(job_id).row.runs + 1}"
        assert self.books.record(job_id, uid).started
        return job_id, uid

    def end(self, run, reason=EndReason.COMPLETED):
        self.books.report(*run, Phase.ENDED, reason)

    def call(self, run, cluster="east", **call):
        return self.run(self.nodes.answer(cluster, CallStoreRequest(job_id=run[0], uid=run[1], **call)))

    def store(self, run, role, *pieces):
        for data in chunks_of(*pieces):
            if self.call(run, find=FindChunksRequest(digests=[sha(data)])).missing_digests:
                assert not self.call(run, write=WriteChunkRequest(digest=sha(data), data=data)).problem
        assert not self.call(run, record=RunArchives(**{role: sha(data)})).problem
        return sha(data)

    def results(self, job_id, start=0):
        return list(map(describe_results, self.books.read(job_files.results, TemplateCache(), job_id, start)[0]))

    def collect_piece(self):
        return self.run(collect_piece(self.ledger, self.blobs, RESULT_SECONDS))

    def collect(self, after=0):
        self.ahead += after
        while self.collect_piece():
            pass

    def delete(self, *job_ids, unused_of=None):
        self.run(delete_files(self.ledger, job_ids, unused_of))

    def prune(self):
        self.run(prune(self.ledger, Retention(jobSeconds=1e-6)))

    def rows(self, sql):
        return self.books.read(lambda transaction: transaction.query(sql))

    def files(self):
        return list(self.blobs.folder.glob("chunks/*/*"))

    def has(self, data, owner="ana"):
        return any(sha(data) in path.name for path in self.files()) and self.run(self.chunks.read(owner, sha(data)))

    def used(self, owner="ana"):
        return self.books.read(quota.used_by, owner)


@pytest.fixture
def world(books, tmp_path):
    return World(books, tmp_path)


@pytest.fixture
def small_pieces(monkeypatch):
    for module in (archives, chunks, references, job_files, checking):
        monkeypatch.setattr(module, "ROWS_PER_PIECE", 3)


def test_an_upload_stays_for_a_day_and_then_as_long_as_a_job_names_it(world):
    named, unnamed = world.upload(b"named", b"both"), world.upload(b"unnamed", b"both")
    world.send(b"never finished")
    world.collect(after=DAY - 60)
    job = world.submit(named)
    assert world.has(b"unnamed")
    assert world.has(b"never finished")
    world.end(world.start(job), EndReason.FAILED)
    world.collect(after=30 * DAY)
    assert world.has(b"named")
    assert world.has(b"both")
    assert len(world.files()) == 4
    with pytest.raises(NotFoundError, match="has no upload"):
        world.submit(unnamed)
    world.prune()
    world.collect()
    assert (world.files(), world.used()) == ([], 0)


def test_a_promised_chunk_outlasts_the_archive_that_had_it(world):
    run = world.start(world.submit())
    world.store(run, "checkpoint", b"shared", b"first")
    digest = world.send(b"shared")
    world.store(run, "checkpoint", b"second")
    world.collect(after=DAY - 60)
    assert not world.has(b"first")
    world.finish(digest)
    assert world.has(b"shared")


def test_a_deletion_that_is_late_cannot_hit_the_same_chunk_written_anew(world):
    world.send(b"data")
    world.ahead += 2 * DAY
    world.books.write(chunks.remove_unused)
    condemned = world.books.write(chunks.condemn_blobs)
    world.upload(b"data")
    world.run(world.blobs.delete(condemned))
    assert len(condemned) == 3
    assert world.has(b"data")


def test_a_blob_whose_writer_died_is_deleted_and_the_writer_cannot_come_back_to_it(world):
    write = "ana", sha(b"data"), 4, "chunks/00/blob", 2**30
    assert world.books.write(chunks.begin_write, *write)
    world.run(world.blobs.put("chunks/00/blob", b"data"))
    world.collect(after=60)
    assert world.files()
    world.ahead += DAY
    world.books.write(chunks.condemn_blobs)
    with pytest.raises(UnavailableError):
        world.books.write(chunks.end_write, *write)
    world.collect()
    assert (world.files(), world.used()) == ([], 0)


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_bytes(b"rot")])
def test_one_more_upload_mends_all_that_the_store_has_lost(world, harm):
    run = world.start(world.submit(world.upload(b"one", b"two")))
    used = world.used()
    for path in world.files():
        harm(path)
    answer = world.call(run, read_digest=sha(b"one"))
    assert answer.refused
    assert "lost or damaged" in answer.problem
    world.upload(b"one", b"two")
    world.collect()
    assert [world.call(run, read_digest=sha(data)).data for data in (b"one", b"two")] == [b"one", b"two"]
    assert (len(world.files()), world.used()) == (4, used)


def test_a_store_that_was_only_away_loses_nothing(world):
    world.upload(b"data")
    away = (world.blobs.folder / "chunks").rename(world.blobs.folder.with_name("away"))
    with pytest.raises(CallError, match="lost or damaged"):
        world.run(world.chunks.read("ana", sha(b"data")))
    world.collect()
    away.rename(world.blobs.folder / "chunks")
    assert world.has(b"data")


def test_a_node_reaches_only_the_files_of_its_own_run(world):
    sweep = world.submit(world.upload(b"code"), size=2)
    world.submit(world.upload(b"other code"))
    run, sibling = world.start(sweep + 1), world.start(sweep + 2)
    world.store(sibling, "checkpoint", b"sibling's")
    world.store(run, "results", b"results")
    assert world.call(run, read_digest=sha(b"code")).data == b"code"
    for data in (b"other code", b"sibling's", b"results"):
        assert world.call(run, read_digest=sha(data)).refused
    for named, cluster in ((run, "west"), ((run[0], sibling[1]), "east"), ((2**63 - 1, run[1]), "east")):
        assert "no such run" in world.call(named, cluster, read_digest=sha(b"code")).problem
    assert world.call(run).refused
    keeps_none = world.start(world.submit(keep=""))
    assert world.call(keeps_none, record=RunArchives(results=world.upload(b"code"))).refused


def test_an_earlier_run_may_record_late_but_never_over_a_later_one(world):
    job = world.submit()
    runs = []
    for _ in range(2):
        runs.append(world.start(job))
        world.end(runs[-1], EndReason.PREEMPTED)
    first, second, third = *runs, world.start(job)
    oldest = world.store(first, "checkpoint", b"1")
    assert world.call(third, describe=DescribeRunFiles()).checkpoint == oldest
    newer = world.store(second, "checkpoint", b"2")
    world.collect()
    assert world.call(third, describe=DescribeRunFiles()).checkpoint == newer
    assert world.call(third, read_digest=sha(b"1")).data == b"1"  # It may have begun to fetch that one.
    checkpoint, results = world.store(third, "checkpoint", b"3"), world.store(third, "results", b"r3")
    world.end(third, EndReason.PREEMPTED)
    world.store(second, "checkpoint", b"late state")
    world.store(second, "results", b"late")
    world.collect()
    assert world.call(world.start(job), describe=DescribeRunFiles()).checkpoint == checkpoint
    assert world.results(job)[0].digest == results
    assert len(world.files()) == 6


def test_a_run_that_has_ended_reads_nothing_and_no_run_reads_what_a_later_one_stores(world):
    job = world.submit(world.upload(b"code"))
    world.end(ended := world.start(job), EndReason.PREEMPTED)
    assert "has ended" in world.call(ended, describe=DescribeRunFiles()).problem
    described = world.call(ended, describe=DescribeRunFiles(limits_only=True))
    assert (described.upload, described.limits.ByteSize() > 0) == ("", True)
    assert "has ended" in world.call(ended, read_digest=sha(b"code")).problem

    second = world.start(job)
    assert world.call(second, read_digest=sha(b"code")).data == b"code"  # Submit now remembers it as open.
    world.end(second, EndReason.PREEMPTED)
    world.store(world.start(job), "checkpoint", b"later")
    assert world.call(second, read_digest=sha(b"later")).refused


def test_a_run_that_was_given_up_before_its_fetch_does_not_start_without_its_files(world, tmp_path):
    job, uid = world.start(world.submit(world.upload(b"code")))
    world.end((job, uid), EndReason.GIVEN_UP)
    carrier = Carrier(tmp_path, StoreAccess(functools.partial(world.nodes.answer, "east")), tmp_path, lambda _: None)
    cargo = Cargo(RunFiles(job, str(tmp_path / uid / "work")), fetches=True)
    end = world.run(carrier.fetch(uid, cargo, lambda _: None))
    assert end.reason is EndReason.START_FAILED
    assert f"run 1 of job {job} has ended" in end.message


def test_a_run_cannot_read_another_jobs_archive_by_recording_it_as_its_checkpoint(world):
    theirs, run = world.upload(b"private"), world.start(world.submit())
    world.call(run, record=RunArchives(checkpoint=theirs))
    assert world.call(run, read_digest=sha(b"private")).refused


def test_results_say_why_there_are_none(world):
    def problem(job):
        return world.results(job)[0].problem

    assert "--keep" in problem(world.submit(keep=""))
    world.books.write(cancels.cancel, [job := world.submit()], "ana", "")
    assert problem(job) == "it never ran"
    run = world.start(job := world.submit())
    assert "not ended" in problem(job)
    world.end(run, EndReason.RESULTS_NOT_STORED)
    assert "not stored" in problem(job)
    world.store(run, "results")
    assert "no file matched" in problem(job)
    digest = world.store(run, "results", b"late")
    assert [(each.digest, each.size, each.file_count, each.problem) for each in world.results(job)] == [
        (digest, 4, 1, "")
    ]
    world.books.write(writes.retry, Request("ana"), job, False)
    world.store(run := world.start(job), "results")
    world.end(run)
    assert (world.results(job)[0].digest, problem(job)) == (
        digest,
        "these are the results of run 1, and run 2 stored none",
    )
    world.collect(after=RESULT_SECONDS + 1)
    assert "expired" in problem(job)
    assert not world.files()


def test_retention_counts_from_the_end_of_a_job(world):
    world.store(run := world.start(job := world.submit()), "checkpoint", b"state")
    world.end(run, EndReason.PREEMPTED)
    world.collect(after=2 * RESULT_SECONDS)
    world.ahead += DAY
    world.end(world.start(job), EndReason.FAILED)
    world.collect(after=RESULT_SECONDS - 60)
    assert world.has(b"state")
    world.collect(after=120)
    assert not world.files()


def test_a_long_sweep_keeps_its_first_results_until_after_its_own_end(world):
    sweep = world.submit(size=2)
    world.store(run := world.start(sweep + 1), "results", b"first")
    world.end(run)
    world.collect(after=2 * RESULT_SECONDS)
    world.end(world.start(sweep + 2))
    world.collect(after=RESULT_SECONDS - 60)
    assert world.has(b"first")
    world.collect(after=120)
    assert not world.files()


def test_results_that_come_late_are_not_lost_to_a_later_run_that_had_none(world):
    world.end(first := world.start(job := world.submit()), EndReason.PREEMPTED)
    world.store(second := world.start(job), "results")
    world.end(second, EndReason.FAILED)
    digest = world.store(first, "results", b"late")
    assert world.results(job)[0].digest == digest


def test_a_sweeps_results_come_in_pages(world):
    sweep = world.submit(size=2001)
    digest = world.store(world.start(sweep + 1501), "results", b"data")
    pages = [world.books.read(job_files.results, TemplateCache(), sweep, start) for start in (0, 1000, 2000, 10**17)]
    assert [(len(found), more) for found, more in pages] == [(1000, True), (1000, True), (1, False), (0, False)]
    assert [(each.index, each.digest) for each in world.results(sweep, 1000) if each.digest] == [(1500, digest)]


def test_deleting_frees_a_groups_files_at_once_but_not_what_another_job_names(world, small_pieces):
    code = world.upload(b"code")
    world.upload(b"code")
    sweep, other = world.submit(code, size=5), world.submit(code)
    before = world.used()
    for member in range(sweep + 1, sweep + 6):
        world.store(run := world.start(member), "results", b"%d" % member)
        with pytest.raises(RefusedError, match="has not ended"):
            world.delete(sweep)
        world.end(run, EndReason.FAILED)
    assert [row[::3] for row in world.books.read(job_files.largest, "ana")] == [(sweep, 9), (other, 4)]
    world.delete(sweep)
    assert world.used() == before
    with pytest.raises(RefusedError, match="upload of job 1 has been deleted"):
        world.books.write(writes.retry, Request("ana"), sweep + 1, False)
    world.end(world.start(other))
    world.delete(other)
    assert world.used() == 0


@pytest.mark.parametrize("seed", range(2))
def test_nothing_that_is_needed_is_collected_and_the_quota_equals_a_recount(world, small_pieces, seed):
    chance, owners = random.Random(seed), ("ana", "bo")
    sent, uploads, running, content = [], [], [], {}
    needed = {}  # By job and role: the owner and the archive.

    def send(owner):
        pieces = [bytes([byte]) * 900 * byte for byte in chance.sample(range(1, 9), chance.randint(1, 4))]
        digest = world.send(*pieces, owner=owner)
        content[digest] = chunks_of(*pieces)
        return owner, digest

    def check():
        stored = {(owner, digest): blob for owner, digest, blob in world.rows("SELECT owner, digest, blob FROM chunks")}
        on_disk = {str(path.relative_to(world.blobs.folder)) for path in world.files()}
        for owner, digest in (*sent, *uploads, *needed.values()):
            assert {stored[owner, sha(data)] for data in content[digest]} <= on_disk
        assert on_disk <= {*stored.values(), *(blob for (blob,) in world.rows("SELECT blob FROM loose_blobs"))}
        recount = Counter()
        for owner, size in world.rows("SELECT owner, size FROM chunks"):
            recount[owner] += max(size, 4096)
        for (owner,) in world.rows("SELECT owner FROM archives JOIN archive_chunks ON archive_id = id"):
            recount[owner] += 256
        assert recount == Counter(dict(world.rows("SELECT owner, used FROM store_users")))

    for _ in range(120):
        step = chance.choice(["send", "finish", "submit", "record", "end", "day", "sweep", *["collect"] * 3])
        if step == "send":
            sent.append(send(chance.choice(owners)))
        elif step == "finish" and sent:
            uploads.append(sent.pop(chance.randrange(len(sent))))
            world.finish(uploads[-1][1], uploads[-1][0])
        elif step == "submit" and uploads:
            owner, digest = chance.choice(uploads)
            running.append((owner, world.start(job := world.submit(digest, owner))))
            needed[job, "upload"] = owner, digest
        elif step == "record" and running:
            (owner, run), role = chance.choice(running), chance.choice(["results", "checkpoint"])
            needed[run[0], role] = send(owner)
            assert not world.call(run, record=RunArchives(**{role: needed[run[0], role][1]})).problem
        elif step == "end" and running and chance.random() < 0.5:
            world.end(run := running.pop(0)[1])
            world.prune()
            needed = {key: value for key, value in needed.items() if key[0] != run[0]}
        elif step == "day" and chance.random() < 0.3:
            world.ahead += DAY + 1
            sent, uploads = [], []
        elif step == "sweep" and chance.random() < 0.3:
            world.delete(unused_of="bo")
            sent, uploads = ([each for each in some if each[0] != "bo"] for some in (sent, uploads))
        elif step == "collect":
            world.collect_piece()
        check()
    assert len(content) > 10
    assert world.rows("SELECT value FROM counters WHERE name = 'job'")[0][0] > 1
    for _, run in running:
        world.end(run)
    world.prune()
    world.collect(after=2 * DAY)
    tables = ("chunks", "archives", "archive_chunks", "job_files", "loose_blobs")
    assert not world.files()
    assert not any(world.rows(f"SELECT 1 FROM {table}") for table in tables)
    assert [world.used(owner) for owner in owners] == [0, 0]


def test_a_run_lists_a_group_in_pages_and_reads_only_its_own_inputs(world, monkeypatch):
    monkeypatch.setattr(inputs, "_MEMBERS_PER_PAGE", 2)
    other, sweep = world.submit(), world.submit(size=3)
    world.succeed(other, b"other")
    digests = [world.succeed(sweep + 1, b"zero"), world.succeed(sweep + 2), world.succeed(sweep + 3, b"two")]
    whole = world.start(world.submit(inputs={"x": sweep}))
    paired = world.start(world.submit(size=3, inputs={"x": sweep}, kind=DependencyKind.EACH) + 3)

    def page(run, start=0):
        answer = world.call(run, list_input=ListInputParts(name="x", start=start))
        return [(each.folder, each.job_id, each.digest) for each in answer.parts], answer.next_start

    def reads(run, holder_id, data):
        return world.call(run, read_digest=sha(data), holder_id=holder_id).data == data

    assert world.call(whole, describe=DescribeRunFiles()).inputs == ["x"]
    assert (page(whole), page(whole, 2)) == (([("0", sweep + 1, digests[0])], 2), ([("2", sweep + 3, digests[2])], 0))
    assert page(paired) == ([("", sweep + 3, digests[2])], 0)
    asked = [(sweep + 1, b"zero"), (sweep + 3, b"two"), (other, b"other"), (sweep + 1, b"other"), (0, b"two")]
    assert [reads(whole, *each) for each in asked] == [True, True, False, False, False]
    assert [reads(paired, *each) for each in asked] == [False, True, False, False, False]


@pytest.mark.parametrize("named", ["group", "member"])
def test_results_stay_until_the_job_that_has_them_as_an_input_ends(world, named):
    sweep = world.submit(size=1)
    world.succeed(sweep + 1, b"data")
    source = sweep + (named == "member")
    run = world.start(reader := world.submit(inputs={"x": source}))
    world.collect(after=30 * DAY)
    world.prune()
    for job_id in (sweep, sweep + 1):
        with pytest.raises(RefusedError, match=f"job {reader} "):
            world.delete(job_id)
    assert world.call(run, read_digest=sha(b"data"), holder_id=sweep + 1).data == b"data"
    world.end(run, EndReason.FAILED)
    world.collect(after=30 * DAY)
    assert not world.has(b"data")
    with pytest.raises(RefusedError, match="whose results have expired"):
        world.submit(inputs={"x": source})
    with pytest.raises(RefusedError, match='nothing was retried: the input "x" comes from'):
        world.books.write(writes.retry, Request("ana"), reader, False)
    answer = world.call(run, list_input=ListInputParts(name="x"))
    assert answer.refused
    assert f'its input "x" is gone, as the results of job {sweep + 1} have expired' in answer.problem
    world.prune()
    assert world.rows("SELECT * FROM job_inputs") == []
