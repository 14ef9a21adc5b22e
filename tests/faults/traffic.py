"""The clients of a chaos run. They use the public API, and write down what they ask and are told."""

import asyncio
import random
import time
from collections import Counter

import grpc

from berth_api.v1 import job_pb2, submit_pb2
from berth_api.v1.submit_pb2_grpc import SubmitServiceStub

FINAL = ("succeeded", "failed", "cancelled")
_CALL_SECONDS = 3
_MAX_CALLS = 400  # For one request.
_MAX_OPEN_SUBMITS = 48
_SIZES = [
    {"cpu": "500m", "memory": "1Gi"},
    {"cpu": "1", "memory": "1Gi"},
    {"cpu": "1", "memory": "6Gi"},
    {"cpu": "3", "memory": "2Gi"},
    {"cpu": "2", "memory": "2Gi", "nvidia.com/gpu": "2"},
]
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.max_receive_message_length", 2**28),
]


def state_of(job):
    return job_pb2.JobState.Name(job.state).removeprefix("JOB_STATE_").lower()


def job_spec(name, *, size=_SIZES[1], seconds=None, exit_code=0, retries=0, stop_seconds=0, members=0, priority=50):
    """Without `seconds`, the job runs until it is cancelled."""
    script = {"duration": seconds, "exit-code": exit_code, "stop-seconds": stop_seconds}
    annotations = {f"simulated.berth/{key}": str(value) for key, value in script.items() if value}
    template = job_pb2.JobTemplate(
        command=["work"], requests=size, annotations=annotations, retries=retries, priority=priority
    )
    group = job_pb2.GroupSpec(completions=members, parallelism=(members + 1) // 2) if members else None
    return job_pb2.JobSpec(name=name, template=template, group=group)


class NoAnswerError(Exception):
    pass


class Traffic:
    def __init__(self, fleet, seed=0):
        self.submits, self.cancels, self.reads = [], [], []
        self.errors = Counter()
        self.sent = 0
        self._fleet = fleet
        self._seed = seed
        self._random = random.Random(f"{seed}/calls")
        self._open_submits = 0

    async def __aenter__(self):
        addresses = [member.front.address for member in self._fleet.copies_of("submit")]
        self._channels = [grpc.aio.insecure_channel(address, _OPTIONS) for address in addresses]
        self._stubs = [SubmitServiceStub(channel) for channel in self._channels]
        self._metadata = (("authorization", f"Bearer {self._fleet.token}"),)
        return self

    async def __aexit__(self, *_):
        for channel in self._channels:
            await channel.close()

    async def call(self, method, request, seconds=_CALL_SECONDS):
        """Repeat a call, on any copy of Submit, until it is answered."""
        for attempt in range(_MAX_CALLS):
            try:
                stub = self._random.choice(self._stubs)
                return await getattr(stub, method)(request, timeout=seconds, metadata=self._metadata)
            except grpc.aio.AioRpcError as error:
                self.errors[error.code().name] += 1
                if error.code() is grpc.StatusCode.NOT_FOUND:
                    break
                await asyncio.sleep(min(0.05 * 2**attempt, 1))
        raise NoAnswerError(f"{method} kept failing")

    async def submit(self, request_id, specs, times=1):
        entries = [{"name": s.name, "retries": s.template.retries, "members": s.group.completions} for s in specs]
        answers = []
        self.submits.append({"request": request_id, "jobs": entries, "answers": answers})
        request = submit_pb2.SubmitJobsRequest(request_id=request_id, jobs=specs)
        for _ in range(times):
            answers.append(list((await self.call("SubmitJobs", request)).ids))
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
            number = 0
            while (left := seconds_left()) or self.sent < jobs:
                if self._open_submits >= _MAX_OPEN_SUBMITS:
                    await asyncio.sleep(0.05)
                    continue
                number += 1
                specs, doomed = _draw_request(plan, f"r{number}")
                count = sum(spec.group.completions or 1 for spec in specs)
                rate = max((jobs - self.sent) / max(left, 3), 30)
                self.sent += count
                self._open_submits += 1
                times, wait = 1 + (plan.random() < 0.1), plan.choice([0, 0.02, 0.1, 0.5, 1.5])
                clients.create_task(self._act(f"r{number}", specs, times, doomed, wait))
                await asyncio.sleep(count / rate)

    async def _act(self, request_id, specs, times, doomed, wait):
        try:
            try:
                ids = await self.submit(request_id, specs, times)
            finally:
                self._open_submits -= 1
            if doomed := [ids[position] for position in doomed]:
                await asyncio.sleep(wait)
                await self.cancel(doomed)
                await self.read_until_final(doomed)
        except NoAnswerError as error:
            self._fleet.troubles.append(f"request {request_id}: {error}")


def _draw_request(plan, request_id):
    """Return some jobs, and the positions of those to cancel."""
    specs, doomed = [], []
    for position in range(plan.choice([1, 4, 16, 32])):
        script = {"size": plan.choice(_SIZES), "seconds": plan.choice([0.05, 0.3, 1])}
        if plan.random() < 0.1:
            script |= {"exit_code": 1, "retries": plan.choice([0, 1, 2])}
        if plan.random() < 0.02:
            script["members"] = plan.choice([3, 10])
        if plan.random() < 0.12:
            doomed.append(position)
            script["priority"] = 90  # Or nearly every cancel would find its job still queued.
            script |= plan.choice([{}, {"seconds": None}, {"seconds": None, "stop_seconds": 0.5}])
        specs.append(job_spec(f"{request_id}-j{position}", **script))
    return specs, doomed
