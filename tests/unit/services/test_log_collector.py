"""From a node's real files, through a real ledger, to a real store and back."""

import asyncio
import random

import grpc
import pytest

from berth_api.v1.cluster_agent_pb2 import CollectLogsResponse, ReadRunLogRequest, ReadRunLogResponse
from berth_connectors.local import libc
from berth_connectors.local.outputs import Outputs
from berth_core.model import EndReason, Phase, RunStatus
from berth_ledger import stored_logs
from berth_ledger.db.schema import RUNS_PER_JOB
from berth_ledger.jobs import runs
from berth_runtime.blobs.folder import FolderBlobs
from berth_runtime.blobs.interface import StoreFullError
from berth_runtime.config.schema import Retention
from berth_submit.housekeeping import prune
from berth_submit.log_relay import LogRelay, LogRelays
from berth_submit.log_sources import from_agent, from_store
from berth_submit.logs.collector import Collector
from berth_submit.logs.keeper import clean
from berth_submit.logs.tail import find_tail, measure

MIB = 2**20
TABLES = ("unstored_logs", "stored_logs", "log_blobs")


class Agent:
    def __init__(self, folder):
        self.outputs, self.calls, self.bytes_sent = Outputs(folder, 10_000), 0, 0

    async def CollectLogs(self, request, timeout):
        self.calls += 1
        most = request.query.most_bytes
        return CollectLogsResponse(
            logs=[self.outputs.look_at(uid, most, is_growing=False) for uid in request.query.uids]
        )

    def ReadRunLog(self, request):
        self.calls += 1
        return Call(self, request.uid, request.offset)


class Call:
    def __init__(self, agent, uid, offset):
        self._agent, self._uid, self._offset = agent, uid, offset

    def cancel(self):
        pass

    async def read(self):
        data, self._offset = self._agent.outputs.read(self._uid, self._offset)
        self._agent.bytes_sent += len(data)
        return ReadRunLogResponse(data=data) if data else grpc.aio.EOF


class Site:
    def __init__(self, books, folder):
        self.books, self.folder = books, folder
        self.agent, self.blobs = Agent(folder / "output"), FolderBlobs(folder / "store", 0)

    def path(self, job_id):
        return self.folder / "output" / f"u{job_id}" / "log"

    def finish(self, logs, retries=0, owner="team"):
        """End a run for each log. None stands for one that its node has pruned."""
        ids = self.books.submit(len(logs), retries, owner=owner)
        uids = [f"u{job_id}" for job_id in ids]
        self.books.write(runs.record, runs.Reserved("main", 1, "east", 10, ids, ["n"] * len(ids), uids))
        for job_id, log in zip(ids, logs, strict=True):
            if log is not None:
                self.path(job_id).parent.mkdir(parents=True)
                self.path(job_id).write_bytes(log)
        status = RunStatus(Phase.ENDED, EndReason.FAILED, started_at=1.0)
        self.books.write(runs.apply_reports, "east", [(status, ids, uids)])
        return ids

    def collect(self):
        async def until_done():
            task = asyncio.create_task(Collector("east", lambda: self.agent, self.books.ledger, self.blobs).run())
            while await self.books.ledger.read(stored_logs.unstored, "east", ["n"]) and not task.done():
                await asyncio.sleep(0.01)
            task.result() if task.done() else task.cancel()

        self.books.run(asyncio.wait_for(until_done(), 60))

    def stored(self, job_id):
        log = self.books.read(stored_logs.find, job_id * RUNS_PER_JOB + 1)
        return log and from_store(self.blobs, log)

    def read(self, source, offset=0):
        pieces = []

        async def send(data, _):
            pieces.append(data)

        self.books.run(LogRelay(LogRelays()).copy_backlog(source, offset, send))
        return b"".join(pieces)

    def clean(self, capacity=2**40):
        self.books.run(clean(self.books.ledger, self.blobs, capacity))

    def files(self):
        return list(self.folder.glob("store/logs/*/*"))

    def rows(self):
        return self.books.read(lambda each: sum(each.value(f"SELECT count(*) FROM {name}") for name in TABLES))


@pytest.fixture
def site(books, tmp_path):
    books.write(stored_logs.set_source, "east", True)
    return Site(books, tmp_path)


def test_many_logs_share_a_few_calls_and_blobs_and_a_pruned_one_is_not_stored_as_empty(site):
    chance = random.Random(1)
    sizes = [chance.choice([0, 1, 100, 5000, 30_000]) for _ in range(300)] + [MIB, MIB + 1, 4 * MIB, 4 * MIB + 1]
    logs = [chance.randbytes(size) for size in sizes]
    *ids, pruned = site.finish([*logs, None])
    site.collect()
    assert site.agent.calls < 15
    assert len(site.files()) < 10
    assert [site.read(site.stored(job_id)) for job_id in ids] == logs
    assert site.stored(pruned) is None


def test_a_cluster_costs_no_row_until_it_has_logs_and_is_then_caught_up(books, tmp_path):
    site = Site(books, tmp_path)
    (job_id,) = site.finish([b"early"])
    assert site.rows() == 0
    books.write(stored_logs.set_source, "east", True)
    site.collect()
    assert site.read(site.stored(job_id)) == b"early"


@pytest.mark.parametrize("books", ["sqlite"], indirect=True)
def test_a_long_log_has_the_same_offsets_and_tails_on_its_node_and_in_the_store(site):
    chance = random.Random(2)
    block = b"".join(b"%d %s\n" % (n, b"x" * chance.randrange(200_000)) for n in range(100))
    log = (block * 12)[: 66 * MIB + 77]
    (job_id,) = site.finish([log])
    with open(site.path(job_id), "r+b") as file:
        libc.punch_hole(file.fileno(), 16 * MIB, 2 * MIB)
    site.collect()
    assert sum(path.stat().st_size for path in site.files()) == 64 * MIB + 77
    note = b"\n[berth: 2,097,152 bytes of this log were not kept]\n"
    node, kept = from_agent(site.agent, ReadRunLogRequest(uid=f"u{job_id}")), log[: 16 * MIB] + log[18 * MIB :]
    assert site.read(site.stored(job_id)) == log[: 16 * MIB] + note + log[18 * MIB :]
    assert site.read(site.stored(job_id), 17 * MIB + 5) == site.read(node, 17 * MIB + 5)

    relay, lines = LogRelay(LogRelays()), kept.splitlines(keepends=True)
    assert site.books.run(measure(relay, node)) == len(log)
    after_gap = log[18 * MIB :].count(b"\n")
    for count in (0, 1, after_gap, after_gap + 1, len(lines), len(lines) + 3, chance.randrange(len(lines))):
        start = sum(map(len, lines[: max(len(lines) - count, 0)]))
        expected = (start + 2 * MIB * (start > 16 * MIB), max(count - len(lines), 0))
        for source in (node, site.stored(job_id)):
            assert site.books.run(find_tail(relay, source, len(log), count)) == expected
    site.agent.bytes_sent = 0
    site.books.run(find_tail(relay, node, len(log), 2))
    assert site.agent.bytes_sent < MIB


def test_a_blob_goes_with_the_last_of_its_jobs(site):
    site.finish([b"ended", b"x" * 5 * MIB])
    (waiting,) = site.finish([b"queued again"], retries=1)
    site.collect()
    site.finish([b"never stored"])
    for expected in (1, 0):
        site.books.run(prune(site.books.ledger, Retention(jobSeconds=1e-6)))
        site.clean()
        assert len(site.files()) == expected
        if expected:
            assert site.read(site.stored(waiting)) == b"queued again"
            site.books.write(lambda each: each.execute("UPDATE jobs SET finished_at = 0"))
    assert site.rows() == 0


def test_the_oldest_logs_make_room_for_new_ones(site):
    ids = []
    for letter in (b"a", b"b", b"c"):
        ids += site.finish([letter * 100])
        site.collect()
    site.clean(capacity=250)
    assert [site.stored(job_id) is not None for job_id in ids] == [False, True, True]
    assert len(site.files()) == 2


def test_the_user_with_most_logs_makes_room_even_if_others_are_older_or_came_in_the_same_batch(site):
    modest, greedy = [], []
    for _ in range(4):
        modest += site.finish([b"m" * 10], owner="modest")
        greedy += site.finish([b"g" * 100], owner="greedy")
        site.collect()
    site.clean(capacity=250)
    assert [site.read(site.stored(job_id)) for job_id in modest] == [b"m" * 10] * 4
    assert [site.stored(job_id) is not None for job_id in greedy] == [False, False, True, True]
    site.clean(capacity=0)
    assert (site.files(), site.rows()) == ([], 0)


def test_a_node_is_awaited_from_its_runs_start_until_the_log_is_stored(site):
    def awaited():
        return [node for node in "nm" if site.books.read(stored_logs.awaited_from, "east", [node])]

    site.finish([b"log"])
    assert awaited() == ["n"]
    site.collect()
    assert awaited() == []
    site.books.record(site.books.submit()[0], "open")
    assert awaited() == ["n"]


@pytest.mark.parametrize("fault", [StoreFullError("no room"), asyncio.CancelledError()], ids=["full", "crash"])
def test_a_write_that_is_cut_short_leaves_nothing_behind_and_is_done_again(site, fault):
    (job_id,) = site.finish([log := random.Random(3).randbytes(5 * MIB)])
    put = site.blobs.put

    async def fail_once(key, data):
        await put(key, data)
        site.blobs.put = put
        raise fault

    site.blobs.put = fail_once
    collector = Collector("east", lambda: site.agent, site.books.ledger, site.blobs)
    with pytest.raises(type(fault)):
        site.books.run(collector._catch_up("n"))
    site.collect()
    assert len(site.files()) == 3
    site.books.write(lambda each: each.execute("UPDATE log_blobs SET check_at = check_at - 3600"))
    site.clean()
    assert len(site.files()) == 2
    assert site.read(site.stored(job_id)) == log
