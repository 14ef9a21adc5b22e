"""Processes are killed, and the store goes away, while a job's files are on their way.

The mesh has a real worker, two copies of Submit, PostgreSQL and S3. A valve in front of S3 holds each transfer halfway.
"""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import berth
from tests.support.copies import Copies
from tests.support.file_service import read_files, write_files
from tests.support.mesh import wait_until
from tests.support.postgres import shared_postgres
from tests.support.s3 import shared_s3
from tests.support.simulated import reach
from tests.support.stored_logs import text, wait_for_store
from tests.support.valve import Valve
from tests.support.workers import Worker, hosts, hosts_cluster

SIZE = 16 * 2**20
HELD_AFTER = 9 * 2**20  # Four chunks of 2 MiB travel at once, so at least one has passed whole.
# Each leg of a round trip: the way that its bytes take through the valve, and Submit's counter of them.
LEGS = {
    "upload": ("requests", "store_bytes_written_by_clients"),
    "fetch": ("replies", "store_bytes_read_by_nodes"),
    "store": ("requests", "store_bytes_written_by_nodes"),
    "download": ("replies", "store_bytes_read_by_clients"),
}
ON_THE_NODE = ("fetch", "store")


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory):
    s3 = shared_s3()
    with Valve(int(s3.endpoint.rpartition(":")[2])) as valve:
        store = s3.new_store() | {"endpoint": f"http://127.0.0.1:{valve.port}"}
        config = {"clusters": [hosts_cluster()], "ledger": shared_postgres().new_database(), "store": store}
        with Copies(tmp_path_factory.mktemp("mesh"), config, {"submit": 2}) as mesh:
            mesh.valve, mesh.worker = valve, Worker(mesh, "one").joined()
            yield mesh


class Trip:
    """A user submits a job with an upload, waits for it and downloads all that its folder then holds."""

    def __init__(self, mesh, client, folder):
        self.mesh, self.client, self.folder, self.job_id = mesh, client, folder, None
        self._files = {"data": os.urandom(SIZE), "notes/read me": b"small"}
        self._thread = ThreadPoolExecutor(1)

    def halfway(self, *legs):
        """Start, and yield each of the legs while it is held with some of its bytes moved. The others pass."""
        for leg, (way, counter) in LEGS.items():
            self._before = self._counts(counter)
            self.mesh.valve.hold(way, HELD_AFTER)
            if leg == "upload":
                self._done = self._thread.submit(self._travel)
            wait_until(lambda: self.mesh.valve.is_holding or self._done.done())
            assert not self._done.done(), f"it ended before its {leg}: {self._done.result()}"
            if leg in legs:
                wait_until(lambda: self.carriers(leg))  # noqa: B023
                yield leg
        self.mesh.valve.open()

    def carriers(self, leg):
        """Return the copies of Submit that have moved a part of the leg."""
        counts = self._counts(LEGS[leg][1])
        return [name for name, count in counts.items() if count > self._before.get(name, 0)]

    def check_whole(self, ends=("completed",)):
        job = self._done.result(90)
        assert (job.state, *(run.end_reason for run in job.runs)) == ("succeeded", *ends)
        assert (self.folder / "tally").read_text() == "ran\n" * len(ends)
        expected = {"out": b"%d" % len(ends) + self._files["data"], "notes/read me": b"small"}
        assert read_files(self.folder / "to") == expected
        assert text(self.client, job.id, run=len(ends)) == b"said\n"

    def _counts(self, counter):
        alive = [name for name in self.mesh.copies["submit"] if name in self.mesh.pids()]
        return {name: self.mesh.status(name).counters.get(counter, 0) for name in alive}

    def _travel(self):
        # One byte in front changes every chunk, so the store has none of the result.
        script = f"echo ran >> {self.folder}/tally; printf $BERTH_RUN_NUMBER | cat - data > out; rm data; echo said"
        upload = write_files(self.folder / "from", self._files)
        self.job_id = self.client.submit(berth.JobSpec(["sh", "-c", script], upload=upload, keep=["**"]))
        if (job := self.client.wait(self.job_id, timeout=120)).state == "succeeded":
            self.client.download(job.id, to=self.folder / "to")
        return job


@pytest.fixture
def trip(mesh, tmp_path):
    with berth.Client(",".join(mesh.addresses[name] for name in mesh.copies["submit"]), token=mesh.token) as client:
        yield Trip(mesh, client, tmp_path)
    mesh.valve.open()
    mesh.restore()
    if mesh.worker.process.poll() is not None:
        mesh.worker.start()


def restart(mesh, *names):
    mesh.restore()  # So that none is killed while it is still starting.
    services = [name for name in names if name != "worker"]
    for name in services:
        mesh.kill(name)
    if "worker" in names:
        mesh.worker.kill()
        mesh.worker.start()
    for name in services:
        mesh.launch(name)


@pytest.mark.parametrize("names", ["sampler-0 decision-0 commit-0", "agent-metal", "worker"])
def test_files_arrive_whole_though_processes_are_killed_on_the_way_in_and_on_the_way_out(mesh, trip, names):
    for _ in trip.halfway(*ON_THE_NODE):
        restart(mesh, *names.split())
    trip.check_whole()


def test_the_other_copy_of_submit_takes_over_each_leg(mesh, trip):
    for leg in trip.halfway(*LEGS):
        victim = trip.carriers(leg)[0]
        mesh.restore()
        mesh.kill(victim)
    trip.check_whole()


def test_results_arrive_whole_though_everything_is_killed_at_once(mesh, trip):
    for _ in trip.halfway("store"):
        restart(mesh, *mesh.addresses, "worker")
    trip.check_whole()


def test_a_job_says_that_the_store_is_away_and_goes_on_when_it_is_back(mesh, trip):
    for leg in trip.halfway(*ON_THE_NODE):
        mesh.valve.cut()
        why = wait_until(lambda: "cannot be reached" in (why := trip.client.explain(trip.job_id)).summary and why)
        assert {"fetch": "being fetched", "store": "being stored"}[leg] in why.summary
        with pytest.raises(berth.NotFoundError, match="has not ended yet"):
            trip.client.download(trip.job_id, to=trip.folder / "early")
    trip.check_whole()


def test_half_stored_results_of_a_host_that_is_given_up_are_no_success(mesh, trip):
    next(trip.halfway("store"))
    mesh.worker.kill()
    mesh.valve.open()
    wait_until(lambda: not hosts(trip.client)["one"].connected)
    assert trip.client.get(trip.job_id).state in ("placed", "running")  # A short command's start is told late.
    mesh.cli("nodes", "give-up", "metal/one")
    reach(trip.client, trip.job_id, "queued")
    with pytest.raises(berth.NotFoundError, match="has no results"):
        trip.client.download(trip.job_id, to=trip.folder / "early")
    mesh.worker.start()
    trip.check_whole(ends=("given_up", "completed"))


def test_logs_are_read_from_the_bucket_by_either_copy(mesh):
    job = mesh.client().wait(mesh.client().submit(berth.JobSpec(["seq", "3"])), timeout=60)
    wait_for_store(mesh, job.id)
    (output,) = mesh.worker.folder.glob(f"**/output/{job.runs[0].uid}")
    shutil.rmtree(output)
    for name in mesh.copies["submit"]:
        assert text(mesh.client(name), job.id) == b"1\n2\n3\n"
        assert text(mesh.client(name), job.id, tail=1) == b"3\n"
