"""Going past a limit gets a quick refusal, which says when to come back."""

import grpc
import pytest

from berth import GroupSpec, InvalidRequestError, JobSpec, Manifest, OverloadedError
from tests.support.mesh import wait_until
from tests.support.users import bearer, channel_to, client_with, make_token

MESH_CONFIG = {
    "limits": {"callsPerSecondPerUser": 10, "streamsPerUser": 2, "unfinishedJobsPerUser": 10, "unfinishedJobs": 15}
}
WAITING = JobSpec(["true"], node_selector="no=where")


def refusal_of(attempt):
    try:
        attempt()
    except OverloadedError as error:
        return error
    return None


def test_a_user_who_calls_too_often_is_slowed_and_nobody_else(mesh):
    hasty, patient = mesh.client(as_user="hasty", retry_seconds=0), mesh.client(as_user="hasty")
    assert not any(refusal_of(lambda: list(hasty.list())) for _ in range(100))
    error = wait_until(lambda: refusal_of(lambda: list(hasty.list())), interval=0)
    assert error.reason == "RATE_LIMITED"
    assert 0 < error.retry_after <= 0.1
    assert all(list(patient.list(user="hasty")) == [] for _ in range(5))
    assert refusal_of(mesh.client(as_user="calm", retry_seconds=0).clusters) is None


def test_a_closed_stream_frees_its_place(mesh):
    token = make_token(mesh, "watcher")
    with client_with(mesh, token, retry_seconds=0) as first, client_with(mesh, token, retry_seconds=0) as second:
        _streams = first.watch(), first.watch()
        assert refusal_of(second.watch).reason == "TOO_MANY_STREAMS"
        first.close()
        wait_until(lambda: refusal_of(second.watch) is None)


def test_unfinished_jobs_are_limited_for_each_user_and_in_all(mesh):
    first, second = mesh.client(as_user="first"), mesh.client(as_user="second")
    sweep = JobSpec(["true"], node_selector="no=where", group=GroupSpec(10, parallelism=2))
    assert refusal_of(lambda: first.submit_many([sweep, WAITING])).retry_after is None
    group = first.submit(sweep, request_id="sweep")
    error = refusal_of(lambda: first.submit(WAITING))
    assert (error.reason, error.retry_after) == ("TOO_MANY_JOBS", 60)
    assert "first has 10 unfinished jobs" in str(error)
    assert first.submit(sweep, request_id="sweep") == group
    assert "limits.unfinishedJobs " in str(refusal_of(lambda: second.submit_many([WAITING] * 6)))
    first.cancel(group)
    wait_until(lambda: refusal_of(lambda: second.submit_many([WAITING] * 6)) is None, interval=0.1)
    assert refusal_of(lambda: first.retry(group)).reason == "TOO_MANY_JOBS"


@pytest.mark.parametrize(("mebibytes", "reason"), [(17, "INVALID_INPUT"), (24, "TOO_LARGE")])
def test_a_large_request_is_refused_clearly(mesh, mebibytes, reason):
    with pytest.raises(InvalidRequestError, match="16 MiB") as refusal:
        mesh.client().submit_files(Manifest(b"#" * (mebibytes << 20)))
    assert refusal.value.reason == reason


@pytest.mark.parametrize("messages", [[], [b"\xff\xff"]])
def test_a_missing_or_garbled_request_is_refused(mesh, messages):
    with channel_to(mesh.address) as channel, pytest.raises(grpc.RpcError) as refusal:
        channel.stream_unary("/berth.v1.SubmitService/GetJob")(iter(messages), metadata=bearer(mesh.token), timeout=30)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
