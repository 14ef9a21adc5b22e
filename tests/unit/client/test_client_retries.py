"""The client against a stand-in server that fails on cue."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import berth
from berth_api.v1 import job_pb2, submit_pb2, submit_pb2_grpc

JOB = berth.JobSpec(["true"])


class Flaky(submit_pb2_grpc.SubmitServiceServicer):
    def __init__(self):
        self.failures = 0
        self.code = grpc.StatusCode.UNAVAILABLE
        self.request_ids = []

    def SubmitJobs(self, request, context):
        self.request_ids.append(request.request_id)
        if len(self.request_ids) <= self.failures:
            context.abort(self.code, "not now")
        return submit_pb2.SubmitJobsResponse(ids=["1"])

    def GetJob(self, request, context):
        return submit_pb2.GetJobResponse(job=job_pb2.Job(id="1", state=99, runs=[job_pb2.Run(end_reason=99)]))

    def ListJobs(self, request, context):
        pages = {"": ([], "more"), "more": ([job_pb2.Job(id="1")], "")}
        jobs, token = pages[request.page_token]
        return submit_pb2.ListJobsResponse(jobs=jobs, next_page_token=token)

    def WatchJobs(self, request, context):
        start = int(request.cursor or 0)
        events = [job_pb2.JobEvent(job_id=str(number)) for number in (start + 1, start + 2)]
        yield submit_pb2.WatchJobsResponse(events=events, cursor=str(start + 2))


@pytest.fixture
def flaky():
    servicer, server = Flaky(), grpc.server(ThreadPoolExecutor(2))
    submit_pb2_grpc.add_SubmitServiceServicer_to_server(servicer, server)
    servicer.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield servicer
    server.stop(None).wait()


@pytest.fixture
def client(flaky):
    with berth.Client(flaky.address, token="t") as client:
        yield client


@pytest.fixture(params=["blocking", "asyncio"])
def submit(request, flaky):
    def blocking(**options):
        with berth.Client(flaky.address, token="t", **options) as client:
            return client.submit(JOB)

    async def awaiting(**options):
        async with berth.AsyncClient(flaky.address, token="t", **options) as client:
            return await client.submit(JOB)

    return blocking if request.param == "blocking" else lambda **options: asyncio.run(awaiting(**options))


def test_a_submit_is_repeated_under_one_request_id(flaky, submit):
    flaky.failures = 3
    assert submit() == "1"
    assert len(flaky.request_ids) == 4
    assert set(flaky.request_ids) == {flaky.request_ids[0]} != {""}


def test_an_unknown_outcome_gives_the_request_id(flaky, submit):
    flaky.failures = 10**6
    with pytest.raises(berth.SubmitUnknownError, match="may or may not") as caught:
        submit(retry_seconds=0.1)
    assert caught.value.request_id == flaky.request_ids[0]
    assert caught.value.request_id in str(caught.value)


def test_a_refusal_is_not_repeated(flaky, submit):
    flaky.failures, flaky.code = 1, grpc.StatusCode.INVALID_ARGUMENT
    with pytest.raises(berth.InvalidRequestError, match=r"^not now$"):
        submit()
    assert len(flaky.request_ids) == 1


def test_with_no_mesh_nothing_is_in_doubt(tmp_path):
    with pytest.raises(berth.UnavailableError, match="berth up") as caught:
        berth.Client(state_dir=tmp_path, retry_seconds=10_000).submit(JOB)
    assert (type(caught.value), caught.value.reason) == (berth.UnavailableError, "NO_MESH")


def test_the_address_that_a_dead_mesh_left_is_not_trusted(flaky, tmp_path):
    for name, text in {"address": flaky.address, "token": "secret", "supervisor.lock": ""}.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(berth.UnavailableError, match="berth up"):
        berth.Client(state_dir=tmp_path).submit(JOB)
    assert flaky.request_ids == []


def test_values_from_a_newer_server_read_as_unknown(client):
    job = client.get("1")
    assert (job.state, job.runs[0].end_reason) == (berth.JobState.UNKNOWN, berth.EndReason.UNKNOWN)


def test_an_empty_page_is_not_the_end(client):
    assert [job.id for job in client.list()] == ["1"]


def test_a_watch_outlives_its_stream_and_no_cursor_skips_an_event(client):
    events = client.watch()
    taken = [next(events) for _ in range(4)]
    assert [(event.job_id, event.cursor) for event in taken] == [("1", ""), ("2", "2"), ("3", "2"), ("4", "4")]


def test_mistakes_in_arguments_are_named(client):
    with pytest.raises(TypeError, match="list of words"):
        client.submit(berth.JobSpec("echo hi"))
    with pytest.raises(TypeError, match="unknown filter 'state'"):
        client.list(state="queued")


def test_every_public_name_resolves():
    assert [getattr(berth, name).__name__ for name in berth.__all__] == berth.__all__
