"""Floods of calls that read or change many jobs."""

import time
from collections import deque
from collections.abc import Callable

from berth_api.v1 import submit_pb2 as pb
from berth_api.v1.job_pb2 import JobFilter
from berth_api.v1.sharing_pb2 import GetUsageRequest
from berth_api.v1.sharing_pb2_grpc import SharingServiceStub
from berth_api.v1.submit_pb2_grpc import SubmitServiceStub
from tests.benchmarks.figures import Figure, WrongResultError
from tests.benchmarks.floods import scene
from tests.benchmarks.floods.scene import Caller, Flood

USAGE_CALLS = 200
SECONDS_PER_BURST = 0.25  # Keeps under the default limit of 1,000 calls a second.
TERMS, CANCELLED = 8000, 10_000
LIST_CALLS = 8


def _ask_usage(caller: Caller, _: None, going: Callable[[], bool]) -> list[Figure]:
    with caller.channel() as channel:
        stub, began, answered = SharingServiceStub(channel), time.perf_counter(), 0
        while True:
            due = time.perf_counter() + SECONDS_PER_BURST
            calls = [stub.GetUsage.future(GetUsageRequest(), **caller.options) for _ in range(USAGE_CALLS)]
            last = not going()
            for call in calls:
                if (queued := call.result().reports[0].usage.queued) != scene.QUEUED:
                    raise WrongResultError(f"usage counted {queued:,} queued jobs, and not {scene.QUEUED:,}")
            answered += len(calls)
            if last:
                return [Figure("answered", answered / (time.perf_counter() - began), "per s")]
            time.sleep(max(due - time.perf_counter(), 0))


def _cancel(caller: Caller, _: None, going: Callable[[], bool]) -> list[Figure]:
    """Each job has a label of its own, and passes every term, so that no shortcut saves a test."""
    jobs = [scene.job(scene.WAITING_CPUS, run=str(number)) for number in range(CANCELLED)]
    selector = ",".join(f"!k{number}" for number in range(TERMS))
    with caller.channel() as channel:
        stub, seconds = SubmitServiceStub(channel), []
        while True:
            ids = stub.SubmitJobs(pb.SubmitJobsRequest(jobs=jobs), **caller.options).ids
            request, began = pb.CancelJobsRequest(filter=JobFilter(label_selector=selector)), time.perf_counter()
            call = stub.CancelJobs.future(request, **caller.options)
            last = not going()
            if (answer := call.result()).ids != ids or answer.count != CANCELLED:
                raise WrongResultError(f"a cancel of {CANCELLED:,} jobs answered with {answer.count:,}")
            seconds.append(time.perf_counter() - began)
            if last:
                return [Figure(f"longest cancel of {CANCELLED:,}", max(seconds), "s", decimals=2)]


def _list(caller: Caller, _: None, going: Callable[[], bool]) -> list[Figure]:
    request = pb.ListJobsRequest(filter=JobFilter(user=scene.QUEUE_OWNER), page_size=5000)
    with caller.channel() as channel:
        stub, began, listed = SubmitServiceStub(channel), time.perf_counter(), 0
        calls = deque(stub.ListJobs.future(request, **caller.options) for _ in range(LIST_CALLS))
        while going() or not listed:
            if (found := len(calls.popleft().result().jobs)) != request.page_size:
                raise WrongResultError(f"a page of {request.page_size:,} jobs had {found:,}")
            listed += found
            calls.append(stub.ListJobs.future(request, **caller.options))
        return [Figure("jobs listed", listed / (time.perf_counter() - began), "per s")]


USAGE = Flood("usage calls", scene.QUEUE_OWNER, _ask_usage)
CANCELS = Flood("cancels by a long selector", "canceller", _cancel)
LISTS = Flood("long lists", "lister", _list)
