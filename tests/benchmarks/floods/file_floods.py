"""A flood of job files that are past a limit, or whose callers hang up."""

import itertools
import time
from collections import deque
from collections.abc import Callable

import grpc

from berth_api.v1.job_pb2 import Manifest
from berth_api.v1.submit_pb2 import SubmitJobsRequest
from berth_api.v1.submit_pb2_grpc import SubmitServiceStub
from tests.benchmarks.figures import Figure, WrongResultError
from tests.benchmarks.floods import scene
from tests.benchmarks.floods.scene import Caller, Flood

FILE_BYTES = 15 * 2**20
ABANDONED, PATIENCE_SECONDS = 6, 0.3
TARGET_SECONDS = 2

_POD = (
    "apiVersion: v1\nkind: Pod\nspec:\n  containers:\n  - name: main\n    image: work\n"
    f"    resources: {{requests: {{cpu: {scene.WAITING_CPUS}}}}}\n"
)
_JSON_POD = '{"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [{"name": "main", "image": "work", '


def _request(text: str) -> SubmitJobsRequest:
    return SubmitJobsRequest(request_id="file", manifests=[Manifest(filename="file", content=text.encode())])


def _oversized() -> list[tuple[SubmitJobsRequest, str]]:
    """Return each file with the limit that its refusal must name."""
    return [
        (_request(_POD + "    args: [" + "a," * (FILE_BYTES // 2) + "a]"), "10,000"),
        (_request(_JSON_POD + '"args": [' + '"a",' * (FILE_BYTES // 4) + '"a"]}]}}'), "10,000"),
        (_request(_POD + "    unknown: [" + "abc," * (FILE_BYTES // 4) + "a]"), "1,048,576"),
        (_request(_POD + f"    args: [{'a' * FILE_BYTES}]"), "1,048,576"),
        (_request((_POD + "---\n") * (FILE_BYTES // (len(_POD) + 4))), "10,000"),
    ]


def _refuse(caller: Caller, _: None, going: Callable[[], bool]) -> list[Figure]:
    files, seconds = _oversized(), list[float]()
    with caller.channel() as channel:
        stub = SubmitServiceStub(channel)
        for request, limit in itertools.cycle(files):
            if not going() and len(seconds) >= len(files):
                break
            began = time.perf_counter()
            error = stub.SubmitJobs.future(request, **caller.options).exception()
            seconds.append(time.perf_counter() - began)
            if error is None or error.code() is not grpc.StatusCode.INVALID_ARGUMENT or limit not in error.details():
                raise WrongResultError(f"a file past the limit of {limit} got: {error or 'accepted'}")
    return [Figure("longest refusal", max(seconds), "s", decimals=2, under=TARGET_SECONDS)]


def _abandon(caller: Caller, going: Callable[[], bool]) -> None:
    """The file is within the limits, and takes seconds to parse. Its last line is wrong, so that none is stored."""
    job = _POD + "    args: [" + "a," * 800 + "a]\n---\n"
    request = _request(job * (FILE_BYTES // len(job)) + "]")
    with caller.channel() as channel:
        stub, calls = SubmitServiceStub(channel), deque[grpc.Future]()
        while len(calls) < ABANDONED or going():
            calls.append(stub.SubmitJobs.future(request, **caller.options))
            time.sleep(PATIENCE_SECONDS)
            if len(calls) > ABANDONED:
                oldest = calls.popleft()
                if not oldest.cancel() and oldest.code() is not grpc.StatusCode.RESOURCE_EXHAUSTED:
                    raise WrongResultError(f"a file that was to be abandoned got: {oldest.code()}")


def _abandon_beside_small_files(caller: Caller, other: Caller, going: Callable[[], bool]) -> list[Figure]:
    seconds = []
    request = SubmitJobsRequest(manifests=_request(_POD).manifests)
    with other.channel() as channel:
        stub = SubmitServiceStub(channel)

        def time_a_small_file() -> bool:
            began = time.perf_counter()
            if len(stub.SubmitJobs(request, **other.options).ids) != 1:
                raise WrongResultError("a file with one job did not give one id")
            seconds.append(time.perf_counter() - began)
            return going()

        _abandon(caller, time_a_small_file)
    return [Figure("another user's small file, slowest", max(seconds) * 1000, "ms")]


OVERSIZED = Flood("oversized files", "oversizer", _refuse)
ABANDONED_FILES = Flood("abandoned files", "abandoner", _abandon_beside_small_files, other_user="filer")
