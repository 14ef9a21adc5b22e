"""The clients of a chaos run. They use the public API, and write down what they ask and are told."""

import asyncio
import itertools
import random
import time
from collections import Counter

import grpc

from berth_api.v1 import job_pb2, sharing_pb2, submit_pb2
from berth_api.v1.accounting_pb2_grpc import AccountingServiceStub
from berth_api.v1.files_pb2_grpc import FileServiceStub
from berth_api.v1.moves_pb2_grpc import MovesServiceStub
from berth_api.v1.sharing_pb2_grpc import SharingServiceStub
from berth_api.v1.submit_pb2_grpc import SubmitServiceStub
from tests.faults.load import contest, file_work, host_work, lending, pod_work, second_thoughts, workload
from tests.faults.load.mover import Mover
from tests.faults.load.workload import HOARDER, NoAnswerError
from tests.faults.rules.facts import FINAL

UNFINISHED = [getattr(job_pb2, f"JOB_STATE_{name}") for name in ("QUEUED", "COMMITTING", "PLACED", "RUNNING")]
_STUBS = (AccountingServiceStub, SubmitServiceStub, SharingServiceStub, MovesServiceStub, FileServiceStub)
_CALL_SECONDS = 3
_MAX_CALLS = 400  # For one request.
_MAX_OPEN_SUBMITS = 12  # With more, repeats of calls that have timed out crowd out every other write.
_MAX_OPEN_PIPELINES = 4
_THIN_RATE = 30  # Jobs a second.
_BACKLOG_SHARE, _BACKLOG_BOUNDS = 0.08, (150, 4000)  # Of all the jobs to send.
_PIPELINE_SECONDS = 3  # Between two of them.
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.max_receive_message_length", 2**28),
]


def state_of(job):
    return job_pb2.JobState.Name(job.state).removeprefix("JOB_STATE_").lower()


class Traffic:
    def __init__(self, fleet, seed=0):
        self.submits, self.cancels, self.reads = [], [], []
        self.quotas, self.loans, self.downloads = {}, [], {}
        self.errors = Counter()
        self.sent = 0
        self.last_sent = time.monotonic()
        self.mover = Mover(self, seed)
        self._fleet = fleet
        self._seed = seed
        self._random = random.Random(f"{seed}/calls")
        self._open_submits = 0
        self._unanswered = 0  # Jobs in the open submissions.
        self._left_queue = 0  # As many of the sent jobs as are known not to wait.

    async def __aenter__(self):
        addresses = [member.front.address for member in self._fleet.copies_of("submit")]
        self._channels = [self._fleet.channel(address, _OPTIONS) for address in addresses]
        self._stubs = [[stub(channel) for stub in _STUBS] for channel in self._channels]
        self._metadata = (("authorization", f"Bearer {self._fleet.token}"),)
        return self

    async def __aexit__(self, *_):
        for channel in self._channels:
            await channel.close()

    async def call(self, method, request, seconds=_CALL_SECONDS, user=None):
        """Repeat a call, on any copy of Submit, until it is answered. A stream's answer is a list."""
        metadata = (*self._metadata, ("berth-as", user)) if user else self._metadata
        patience = 1
        for attempt in range(_MAX_CALLS):
            try:
                stub = next(each for each in self._random.choice(self._stubs) if hasattr(each, method))
                call = getattr(stub, method)(request, timeout=patience * seconds, metadata=metadata)
                return [each async for each in call] if isinstance(call, grpc.aio.UnaryStreamCall) else await call
            except grpc.aio.AioRpcError as error:
                self.errors[f"{method}, {error.code().name}"] += 1
                if error.code() in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.INVALID_ARGUMENT):
                    raise NoAnswerError(f"{method} was refused: {error.details()}") from None
                if (
                    error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
                ):  # A write goes on, and its repeat adds to the jam.
                    patience = min(patience + 1, 4)
                await asyncio.sleep(min(0.05 * 2**attempt, 1))
        raise NoAnswerError(f"{method} kept failing")

    async def set_limits(self, scale=1):
        nodes = round(scale * self._fleet.node_count)
        self.quotas, shares = workload.quotas(nodes), workload.shares(nodes)
        for kind, limits in ((sharing_pb2.LIMIT_KIND_QUOTA, self.quotas), (sharing_pb2.LIMIT_KIND_SHARE, shares)):
            for user, amounts in limits.items():
                subject = sharing_pb2.Subject(user=user, whole_pool=not user)
                request = sharing_pb2.SetLimitRequest(
                    kind=kind, subject=subject, amounts=workload.quantities(amounts), reason="chaos"
                )
                await self.call("SetLimit", request)

    async def submit(self, request_id, orders, times=1, user="team-a"):
        answers = []
        entries = [order.entry for order in orders]
        noted = {"request": request_id, "user": user, "jobs": entries, "answers": answers}
        self.submits.append(noted)
        request = submit_pb2.SubmitJobsRequest(request_id=request_id)
        for _, message in orders:
            (request.jobs if isinstance(message, job_pb2.JobSpec) else request.manifests).append(message)
        for _ in range(times):
            answers.append(list((await self.call("SubmitJobs", request, user=user)).ids))
            noted.setdefault("acknowledged", time.time())
        return answers[0]

    async def cancel(self, ids):
        self.cancels += ids
        await self.call("CancelJobs", submit_pb2.CancelJobsRequest(filter=job_pb2.JobFilter(ids=ids)))

    async def read_until_final(self, ids):
        """Return their states. The sooner a client sees `cancelled`, the more the checker can hold against a run."""
        states = {}
        for attempt in range(_MAX_CALLS):
            jobs = await self._list(ids)
            now = time.time()
            ended = {job.id: state_of(job) for job in jobs if state_of(job) in FINAL}
            self.reads += [{"id": job_id, "state": state, "time": now} for job_id, state in ended.items()]
            states |= ended
            if not (ids := [job.id for job in jobs if job.id not in ended]):
                break
            await asyncio.sleep(min(0.1 * 1.5**attempt, 1))
        return states

    async def polls(self, seconds):
        deadline = time.monotonic() + seconds
        yield
        while time.monotonic() < deadline:
            await asyncio.sleep(0.25)
            yield

    async def watch(self, ids, condition, seconds):
        """Return the jobs once they meet the condition, or once the time is up."""
        async for _ in self.polls(seconds):
            if condition(jobs := await self._list(ids)):
                break
        return jobs

    async def _list(self, ids):
        return (await self.call("ListJobs", submit_pb2.ListJobsRequest(filter=job_pb2.JobFilter(ids=ids)))).jobs

    async def flow(self, jobs, seconds_left):
        """Send `jobs` or more, until `seconds_left` is 0. What the release lacks waits for the fleet's upgrade."""
        fleet, seed = self._fleet, self._seed
        async with asyncio.TaskGroup() as self._clients:
            self._start("the main flow", self._send_the_mix(jobs, seconds_left))
            self._start("the hoarder", self._hoard(seconds_left))
            for name in "vw":
                self._start("a client of the workers", self._keep_workers_busy(name, seconds_left))
            if fleet.kubernetes:
                for client in pod_work.clients(self, fleet, seed, seconds_left):
                    self._start("a client of the pods", client)
            await fleet.upgraded.wait()
            self._start("the squatter", contest.run(self, fleet, seed, seconds_left))
            self._start("the mover", self.mover.run(seconds_left))
            self._start("the pipelines", self._keep_piping(seconds_left))
            self._start("the lender", lending.run(self, fleet, seed, seconds_left))
            self._start("the changes", second_thoughts.run(self, seed, seconds_left))
            for name in "efgxyz":
                self._start("a client with files", file_work.run(self, fleet, seed, seconds_left, name))

    def _start(self, name, client):
        async def run():
            try:
                await client
            except NoAnswerError as error:
                self._fleet.troubles.append(f"{name}: {error}")

        return self._clients.create_task(run())

    @property
    def _sizes(self):
        return workload.SIZES if self._fleet.upgraded.is_set() else workload.PLAIN_SIZES

    async def _send_the_mix(self, jobs, seconds_left):
        """Keep in step with the faults, and go on thinly when ahead. Wait while the backlog is at its bound."""
        plan = random.Random(f"{self._seed}/jobs")
        bound = sorted([int(jobs * _BACKLOG_SHARE), *_BACKLOG_BOUNDS])[1]
        counter = self._start("the count of the backlog", self._keep_counting(bound))
        number, count, in_all = 0, 0, seconds_left()
        while left := seconds_left():
            upgraded = self._fleet.upgraded.is_set()
            is_behind = upgraded and self.sent < min(jobs * (1 - left / in_all) + bound, jobs)
            is_due = is_behind or time.monotonic() > self.last_sent + count / _THIN_RATE
            if not is_due or self._open_submits >= _MAX_OPEN_SUBMITS or self.backlog >= bound:
                await asyncio.sleep(0.05)
                continue
            number += 1
            bulk = max(bound // 500, 1) if is_behind else 1  # Each request is a write, and writes take turns.
            user, orders, doomed = workload.draw_request(plan, f"r{number}", self._sizes, bulk)
            count = sum(order.entry["members"] or 1 for order in orders)
            self.sent, self.last_sent = self.sent + count, time.monotonic()
            self._unanswered += count
            self._open_submits += 1
            times, wait = 1 + (plan.random() < 0.1), plan.choice([0, 0.02, 0.1, 0.5, 1.5])
            self._start(f"request r{number}", self._act(f"r{number}", user, orders, count, times, doomed, wait))
            await asyncio.sleep(0.02)
        counter.cancel()

    @property
    def backlog(self):
        """The default pool's queue as last counted, and all that has been sent since."""
        return self.sent - self._left_queue

    async def _keep_counting(self, bound):
        queued = job_pb2.JobFilter(pool="default", states=[job_pb2.JOB_STATE_QUEUED])
        while True:
            stored, counts = self.sent - self._unanswered, self._fleet.upgraded.is_set()  # The release only lists.
            request = submit_pb2.ListJobsRequest(filter=queued, count=counts, page_size=1 if counts else bound)
            page = await self.call("ListJobs", request)
            counted = sum(each.count for each in page.counts if each.state == job_pb2.JOB_STATE_QUEUED)
            self._left_queue = stored - max(counted, len(page.jobs))
            await asyncio.sleep(0.5)

    async def _act(self, request_id, user, orders, count, times, doomed, wait):
        try:
            ids = await self.submit(request_id, orders, times, user)
        finally:
            self._open_submits -= 1
            self._unanswered -= count
        if doomed := [ids[position] for position in doomed]:
            await asyncio.sleep(wait)
            await self.cancel(doomed)
            await self.read_until_final(doomed)

    async def _keep_piping(self, seconds_left):
        piping = []
        for wave in itertools.count():
            if len(piping := [task for task in piping if not task.done()]) < _MAX_OPEN_PIPELINES:
                plan = random.Random(f"{self._seed}/pipelines/{wave}")
                piping.append(self._start(f"pipeline p{wave}", self._pipe(f"p{wave}", plan)))
            await asyncio.sleep(_PIPELINE_SECONDS)
            if not seconds_left():
                return

    async def _pipe(self, name, plan):
        """The sequel and the cancels find the jobs that they name waiting, running or ended."""
        pipeline = workload.Pipeline(plan, name)

        async def send(request_id, orders):
            self.sent += sum(order.entry["members"] or 1 for order in orders)
            ids = await self.submit(request_id, orders, 1 + (plan.random() < 0.1), pipeline.user)
            pipeline.ids.update(zip((order.entry["name"] for order in orders), ids, strict=True))

        await send(f"{name}-0", pipeline.opening())
        for sweep in pipeline.maimed:
            request = submit_pb2.ListJobsRequest(filter=job_pb2.JobFilter(group_id=pipeline.ids[sweep]))
            await self.cancel([(await self.call("ListJobs", request)).jobs[-1].id])
        await asyncio.sleep(plan.choice([0, 0.3, 1.5]))
        await send(f"{name}-1", pipeline.sequel())
        if doomed := [pipeline.ids[each] for each in pipeline.doomed]:
            await asyncio.sleep(plan.choice([0, 0.3]))
            await self.cancel(doomed)
            await self.read_until_final(doomed)

    async def _keep_workers_busy(self, name, seconds_left):
        plan = random.Random(f"{self._seed}/hosts/{name}")
        for wave in itertools.count():
            orders, doomed = host_work.draw_request(plan, f"{name}{wave}", self._fleet.host_journal)
            ids = await self.submit(f"{name}{wave}", orders, user=host_work.USER)
            if doomed:
                await asyncio.sleep(plan.choice([0.05, 1.5]))
                await self.cancel([ids[position] for position in doomed])
            await self.read_until_final(ids)
            if not seconds_left():
                return

    async def _hoard(self, seconds_left):
        """Keep one user at its quota, with more jobs waiting."""
        for wave in itertools.count():
            orders = workload.hoard(f"h{wave}", sizes := self._sizes)
            await self.read_until_final(await self.submit(f"h{wave}", orders, user=HOARDER))
            if not seconds_left() and sizes is workload.SIZES:  # Even a short run needs a gang with shares of GPUs.
                return
