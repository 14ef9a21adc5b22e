"""Short stories that bring a planted bug out. On a healthy fleet each breaks no rule, and leaves nothing behind.

None waits for a length of time, and none knows whether its bug is there: it waits for either outcome.
"""

import asyncio
import itertools
import re
import time

from berth_api.v1 import admin_pb2, job_pb2, submit_pb2
from berth_api.v1.admin_pb2_grpc import AdminServiceStub
from tests.faults import books, history
from tests.faults.load import file_work, lending
from tests.faults.load.traffic import state_of
from tests.faults.load.workload import GIB, order
from tests.faults.rig.configuration import NODE
from tests.faults.rig.fleet import until
from tests.faults.rules.device_rules import GPU, SHARE
from tests.faults.rules.facts import FINAL

PATIENCE_SECONDS = 60
_BRIEF = 0.05


class Stage:
    """One user, and a fleet whose default pool has one node."""

    def __init__(self, fleet, traffic):
        self.fleet, self.traffic = fleet, traffic
        self.place = {"cluster": fleet.clusters[0], "node": "node-0"}
        self.evidence = {"cordons": [], "give_ups": []}  # For the history.
        self._names = map("job-{}".format, itertools.count(1))
        self.entries = {}  # What the history notes of each job, by id.

    async def submit(self, size=None, after=None, hold=False, at_most_once=False, **script):
        """`after` is a kind of condition and a job's id. Without `seconds`, the job runs until it is stopped."""
        name = next(self._names)
        job = order(name, size={"cpu": 500, "memory": GIB} | (size or {}), **script)
        job.message.hold = hold
        job.entry["at_most_once"] = job.message.template.at_most_once = at_most_once
        if after:
            kind, awaited = after
            job.entry["after"] = [(kind, [self.entries[awaited]["name"]])]
            job.message.dependencies.add(kind=f"DEPENDENCY_KIND_{kind.upper()}", jobs=[awaited])
        (job_id,) = await self.traffic.submit(name, [job])
        self.entries[job_id] = job.entry
        return job_id

    async def start(self, size=None, **script):
        job_id = await self.submit(size, **script)
        await self.wait(job_id, _has_started)
        return job_id

    async def read(self, job_id):
        request = submit_pb2.ListJobsRequest(filter=job_pb2.JobFilter(ids=[job_id]))
        return (await self.traffic.call("ListJobs", request)).jobs[0]

    async def wait(self, job_id, *outcomes):
        while True:
            job = await self.read(job_id)
            if any(outcome(job) for outcome in outcomes):
                return
            await asyncio.sleep(0.03)

    async def wait_for_start_or_refusal(self, job_id):
        request = submit_pb2.ExplainJobRequest(id=job_id)
        while not (
            _has_started(await self.read(job_id)) or (await self.traffic.call("ExplainJob", request)).rejections
        ):
            await asyncio.sleep(0.03)

    async def stop(self, *ids):
        await self.traffic.cancel(list(ids))
        await self.traffic.read_until_final(list(ids))

    async def administer(self, method, request):
        (submit,) = self.fleet.copies_of("submit")
        async with self.fleet.channel(submit.front.address, [("grpc.enable_http_proxy", 0)]) as channel:
            call = getattr(AdminServiceStub(channel), method)
            await call(request, metadata=[("authorization", f"Bearer {self.fleet.token}")])

    def journal(self):
        return history.journal(self.fleet, self.fleet.clusters[0])


def _has_started(job):
    return any(run.HasField("start_time") for run in job.runs)


def _has_ended(job):
    return state_of(job) in FINAL


def _waits(job):
    return job.waiting


async def the_reply_to_a_start_is_withheld(stage):
    (commit,) = stage.fleet.copies_of("commit")
    entries = len(stage.journal())

    def commit_has_reacted():
        # The holder of the cluster's lease may be the first to ask for the start.
        gave_up = re.search(r"(work failed|runs of cluster cluster-0): no answer in time", stage.fleet.log(commit))
        return len(stage.journal()) > entries + 1 or gave_up

    with stage.fleet.traps.holding("after-start"):
        job = await stage.submit()
        assert await until(lambda: stage.fleet.traps.reached("after-start") and commit_has_reacted(), PATIENCE_SECONDS)
    await stage.stop(job)


async def submit_is_killed_short_of_the_write(stage):
    (submit,) = stage.fleet.copies_of("submit")
    with stage.fleet.traps.holding("before-submit"):
        sending = asyncio.create_task(stage.submit(seconds=_BRIEF))
        assert await until(lambda: stage.fleet.traps.reached("before-submit"), PATIENCE_SECONDS)
        await stage.traffic.call("ListJobs", submit_pb2.ListJobsRequest())  # An answer that was sent is here by now.
        submit.process.kill()
        submit.process.wait(PATIENCE_SECONDS)
    await stage.traffic.read_until_final([await sending])


async def two_shares_do_not_fit_one_gpu(stage):
    await stage.stop(await stage.start({SHARE: 700}), await stage.start({SHARE: 700}))


async def a_whole_gpu_is_taken_after_one_of_two_shares_ends(stage):
    stays, leaves = await stage.start({SHARE: 500}), await stage.start({SHARE: 500})
    await stage.stop(leaves)
    await stage.stop(stays, await stage.start({GPU: 1}))


async def every_gpu_is_asked_for_beside_a_share(stage):
    share, whole = await stage.start({SHARE: 500}), await stage.submit({GPU: 4})
    await stage.wait_for_start_or_refusal(whole)
    await stage.stop(share, whole)


async def one_of_two_jobs_is_cancelled(stage):
    doomed, bystander = await stage.start(), await stage.start()
    await stage.stop(doomed)
    if not _has_ended(await stage.read(bystander)):  # Its own cancel would account for any stop.
        await stage.stop(bystander)


async def a_share_runs_to_its_end(stage):
    await stage.wait(await stage.submit({SHARE: 250}, seconds=_BRIEF), _has_ended)


async def _follow_a_job_that_is_cancelled(stage, kind):
    first = await stage.start()
    second = await stage.submit(after=(kind, first), seconds=_BRIEF)
    await stage.wait(second, _waits, _has_ended)
    await stage.stop(first)
    await stage.wait(second, _waits, _has_ended)  # It is released in the write that ends the first.


async def a_job_waits_for_any_end(stage):
    await _follow_a_job_that_is_cancelled(stage, "any")


async def a_job_waits_for_a_success_that_never_comes(stage):
    await _follow_a_job_that_is_cancelled(stage, "success")


async def a_job_waits_for_a_failure_that_never_comes(stage):
    await _follow_a_job_that_is_cancelled(stage, "failure")


async def a_held_job_waits_for_another(stage):
    first = await stage.start()
    held = await stage.submit(after=("any", first), hold=True, seconds=_BRIEF)
    await stage.stop(first)
    await stage.wait(held, lambda job: job.held, _has_ended)
    stage.entries[held]["released"] = time.time()
    if not _has_ended(await stage.read(held)):
        await stage.traffic.call(
            "ChangeJobs", submit_pb2.ChangeJobsRequest(filter=job_pb2.JobFilter(ids=[held]), hold=False)
        )
    await stage.wait(held, _has_ended)


async def a_short_job_and_a_long_one_ask_for_held_room(stage):
    blocker, holder = await stage.start(time_limit=600), await stage.submit({"cpu": NODE["cpu"]})
    while not (hold := await lending.await_hold(stage.traffic, stage.fleet, holder, **stage.place)):
        pass
    since = time.time()
    short, long = await stage.start(time_limit=120), await stage.submit(time_limit=7200)
    await stage.wait_for_start_or_refusal(long)
    stage.traffic.loans.append(stage.place | {"holder": holder, "since": since, "until": time.time()})
    assert await books.lending_hold(stage.fleet, holder) == hold
    await stage.stop(blocker, holder, short, long)


async def a_job_comes_while_its_node_is_cordoned(stage):
    await stage.administer("SetCordon", admin_pb2.SetCordonRequest(**stage.place, cordoned=True, reason="test"))
    closed, job = time.time(), await stage.submit(seconds=_BRIEF)
    await stage.wait_for_start_or_refusal(job)
    stage.evidence["cordons"].append(stage.place | {"closed": closed, "opened": time.time()})
    await stage.administer("SetCordon", admin_pb2.SetCordonRequest(**stage.place, reason="test"))
    await stage.wait(job, _has_ended)


async def the_node_of_an_at_most_once_job_is_given_up(stage):
    job, asked = await stage.start(at_most_once=True), time.time()
    await stage.administer("GiveUp", admin_pb2.GiveUpRequest(**stage.place, request_id="give-up", reason="test"))
    back = time.time()  # Its agent was never away.
    while await books.may_be_alive(stage.fleet, stage.place["cluster"]):
        await asyncio.sleep(0.03)
    times = {"asked": asked, "answered": back, "back": back, "confirmed": time.time()}
    stage.evidence["give_ups"].append(stage.place | times | {"fail": False})
    await stage.wait(job, _has_ended, lambda job: sum(run.HasField("start_time") for run in job.runs) > 1)


async def jobs_on_workers_pass_files_on(stage):
    await file_work.run(stage.traffic, stage.fleet, seed=0, going=lambda: False, name="files")


NEED_WORKERS = {jobs_on_workers_pass_files_on}
