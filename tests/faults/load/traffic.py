"""The clients of a chaos run. They use the public API, and write down what they ask and are told."""

import asyncio
import itertools
import math
import random
import time
from collections import Counter

import grpc

from berth_api.v1 import job_pb2, sharing_pb2, submit_pb2
from berth_api.v1.accounting_pb2_grpc import AccountingServiceStub
from berth_api.v1.moves_pb2_grpc import MovesServiceStub
from berth_api.v1.sharing_pb2_grpc import SharingServiceStub
from berth_api.v1.submit_pb2_grpc import SubmitServiceStub
from tests.faults.load import host_work, workload
from tests.faults.load.mover import Mover
from tests.faults.load.workload import HOARDER, SQUATTER, NoAnswerError
from tests.faults.rules.facts import FINAL

UNFINISHED = [getattr(job_pb2, f"JOB_STATE_{name}") for name in ("QUEUED", "COMMITTING", "PLACED", "RUNNING")]
_STUBS = (AccountingServiceStub, SubmitServiceStub, SharingServiceStub, MovesServiceStub)
_CALL_SECONDS = 3
_MAX_CALLS = 400  # For one request.
_MAX_OPEN_SUBMITS = 48
_SQUAT_SECONDS = 20  # At most.
_LAST_WAVE_SECONDS = 3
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
        self.quotas = {}
        self.errors = Counter()
        self.sent = 0
        self.mover = Mover(self, seed)
        self._fleet = fleet
        self._seed = seed
        self._random = random.Random(f"{seed}/calls")
        self._open_submits = 0

    async def __aenter__(self):
        addresses = [member.front.address for member in self._fleet.copies_of("submit")]
        self._channels = [grpc.aio.insecure_channel(address, _OPTIONS) for address in addresses]
        self._stubs = [[stub(channel) for stub in _STUBS] for channel in self._channels]
        self._metadata = (("authorization", f"Bearer {self._fleet.token}"),)
        return self

    async def __aexit__(self, *_):
        for channel in self._channels:
            await channel.close()

    async def call(self, method, request, seconds=_CALL_SECONDS, user=None):
        """Repeat a call, on any copy of Submit, until it is answered."""
        metadata = (*self._metadata, ("berth-as", user)) if user else self._metadata
        for attempt in range(_MAX_CALLS):
            try:
                stub = next(each for each in self._random.choice(self._stubs) if hasattr(each, method))
                return await getattr(stub, method)(request, timeout=seconds, metadata=metadata)
            except grpc.aio.AioRpcError as error:
                self.errors[error.code().name] += 1
                if error.code() in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.INVALID_ARGUMENT):
                    raise NoAnswerError(f"{method} was refused: {error.details()}") from None
                await asyncio.sleep(min(0.05 * 2**attempt, 1))
        raise NoAnswerError(f"{method} kept failing")

    async def set_limits(self):
        self.quotas = workload.quotas(self._fleet.node_count)
        shares = workload.shares(self._fleet.node_count)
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
        """The sooner a client sees `cancelled`, the more the checker can hold against a run."""
        for attempt in range(_MAX_CALLS):
            request = submit_pb2.ListJobsRequest(filter=job_pb2.JobFilter(ids=ids))
            jobs = (await self.call("ListJobs", request)).jobs
            now = time.time()
            self.reads += [{"id": j.id, "state": state_of(j), "time": now} for j in jobs if state_of(j) in FINAL]
            if not (ids := [job.id for job in jobs if state_of(job) not in FINAL]):
                return
            await asyncio.sleep(min(0.05 * 1.5**attempt, 2))

    async def flow(self, jobs, seconds_left):
        """Spread `jobs` over the time that the faults still need, and go on thinly if they need more."""
        plan = random.Random(f"{self._seed}/jobs")
        async with asyncio.TaskGroup() as clients:
            settled = asyncio.Event()
            clients.create_task(self._squat(settled, seconds_left))
            clients.create_task(self._hoard(seconds_left))
            clients.create_task(self._keep_workers_busy(seconds_left))
            clients.create_task(self._keep_moving(seconds_left))
            await settled.wait()
            clients.create_task(self._keep_piping(clients, seconds_left))
            number = 0
            while (left := seconds_left()) or self.sent < jobs:
                if self._open_submits >= _MAX_OPEN_SUBMITS:
                    await asyncio.sleep(0.05)
                    continue
                number += 1
                user, orders, doomed = workload.draw_request(plan, f"r{number}")
                count = sum(order.entry["members"] or 1 for order in orders)
                rate = max((jobs - self.sent) / max(left, 3), 30)
                self.sent += count
                self._open_submits += 1
                times, wait = 1 + (plan.random() < 0.1), plan.choice([0, 0.02, 0.1, 0.5, 1.5])
                clients.create_task(self._act(f"r{number}", user, orders, times, doomed, wait))
                await asyncio.sleep(count / rate)

    async def _act(self, request_id, user, orders, times, doomed, wait):
        try:
            try:
                ids = await self.submit(request_id, orders, times, user)
            finally:
                self._open_submits -= 1
            if doomed := [ids[position] for position in doomed]:
                await asyncio.sleep(wait)
                await self.cancel(doomed)
                await self.read_until_final(doomed)
        except NoAnswerError as error:
            self._fleet.troubles.append(f"request {request_id}: {error}")

    async def _keep_piping(self, clients, seconds_left):
        for wave in itertools.count():
            clients.create_task(self._pipe(f"p{wave}", random.Random(f"{self._seed}/pipelines/{wave}")))
            if seconds_left() < _PIPELINE_SECONDS + _LAST_WAVE_SECONDS:
                return
            await asyncio.sleep(_PIPELINE_SECONDS)

    async def _pipe(self, name, plan):
        """The sequel and the cancels find the jobs that they name waiting, running or ended."""
        pipeline = workload.Pipeline(plan, name)

        async def send(request_id, orders):
            self.sent += sum(order.entry["members"] or 1 for order in orders)
            ids = await self.submit(request_id, orders, 1 + (plan.random() < 0.1), pipeline.user)
            pipeline.ids.update(zip((order.entry["name"] for order in orders), ids, strict=True))

        try:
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
        except NoAnswerError as error:
            self._fleet.troubles.append(f"pipeline {name}: {error}")

    async def _keep_workers_busy(self, seconds_left):
        plan = random.Random(f"{self._seed}/hosts")

        async def client(name):
            for wave in itertools.count():
                orders, doomed = host_work.draw_request(plan, f"{name}{wave}", self._fleet.host_journal)
                ids = await self.submit(f"{name}{wave}", orders, user=host_work.USER)
                if doomed:
                    await asyncio.sleep(plan.choice([0.05, 1.5]))
                    await self.cancel([ids[position] for position in doomed])
                await self.read_until_final(ids)
                if seconds_left() < _LAST_WAVE_SECONDS:
                    return

        try:
            await asyncio.gather(client("v"), client("w"))
        except NoAnswerError as error:
            self._fleet.troubles.append(f"the workers' client: {error}")

    async def _keep_moving(self, seconds_left):
        try:
            await self.mover.run(seconds_left)
        except NoAnswerError as error:
            self._fleet.troubles.append(f"the mover: {error}")

    async def _hoard(self, seconds_left):
        """Keep one user at its quota, with more jobs waiting."""
        try:
            for wave in itertools.count():
                await self.read_until_final(await self.submit(f"h{wave}", workload.hoard(f"h{wave}"), user=HOARDER))
                if seconds_left() < _LAST_WAVE_SECONDS:
                    return
        except NoAnswerError as error:
            self._fleet.troubles.append(f"the hoarder: {error}")

    async def _squat(self, settled, seconds_left):
        """Take every GPU, stay until some run is preempted, leave, and come back."""
        try:
            for wave in itertools.count():
                ids = []
                parts = workload.squatters(f"s{wave}", len(self._fleet.clusters), self._fleet.node_count)
                for number, orders in enumerate(parts):  # Sent together, the jobs could leave a gang no cluster.
                    ids += await self.submit(f"s{wave}-{number}", orders, user=SQUATTER)
                    if not wave:
                        await self._await_run(ids[-1:], lambda run: run.HasField("start_time"), math.inf)
                settled.set()
                # The first wave stays until it is preempted, however long the faults and a slow machine delay that.
                deadline = time.monotonic() + min(_SQUAT_SECONDS, seconds_left()) if wave else math.inf
                await self._await_run(ids, lambda run: run.end_reason == job_pb2.END_REASON_PREEMPTED, deadline)
                await asyncio.sleep(1)
                await self.cancel(ids)
                await self.read_until_final(ids)
                if seconds_left() < _LAST_WAVE_SECONDS:
                    return
                await asyncio.sleep(3)
        except NoAnswerError as error:
            self._fleet.troubles.append(f"the squatter: {error}")
        finally:
            settled.set()

    async def _await_run(self, ids, condition, deadline):
        """Wait for a run of these jobs, or of the members of these gangs."""
        request = submit_pb2.ListJobsRequest(filter=job_pb2.JobFilter(user=SQUATTER, states=UNFINISHED), page_size=5000)
        while time.monotonic() < deadline:
            jobs = (await self.call("ListJobs", request)).jobs
            if any(condition(run) for job in jobs if (job.group_id or job.id) in ids for run in job.runs):
                return
            await asyncio.sleep(0.2)
