"""What each service offers to a caller with no credential, or with the wrong one."""

import contextlib
import json

import grpc
import pytest
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from berth import JobSpec
from tests.support.users import bearer, channel_to, make_token, revoke_token

SERVICES = {
    "submit": "SubmitService",
    "sampler": "SamplerService",
    "decision": "DecisionService",
    "commit": "CommitService",
    "agent": "ClusterAgentService",
}


@pytest.fixture(params=SERVICES)
def endpoint(request, module_mesh):
    addresses = json.loads((module_mesh.state_dir / "mesh.yaml").read_text())["services"]
    address = addresses["agents"]["local"] if request.param == "agent" else addresses[request.param]
    with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        yield channel, f"berth.v1.{SERVICES[request.param]}"


def test_health_and_reflection_are_open(endpoint):
    channel, service = endpoint
    answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), timeout=30)
    assert answer.status == health_pb2.HealthCheckResponse.SERVING
    assert service in ProtoReflectionDescriptorDatabase(channel).get_services()


@pytest.fixture(scope="module")
def tokens(module_mesh):
    made = {name: make_token(module_mesh, "tester", name) for name in ("plain", "revoked")}
    made["expired"] = make_token(module_mesh, "tester", "expired", admin=True, lifetime_seconds=0.001)
    made["admin"] = make_token(module_mesh, "tester", "admin", admin=True)
    revoke_token(module_mesh, "tester", "revoked")
    return made


def every_method(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    pool = descriptor_pool.DescriptorPool(database)
    services = [name for name in database.get_services() if not name.startswith(("grpc.health.", "grpc.reflection."))]
    return [f"/{name}/{method.name}" for name in services for method in pool.FindServiceByName(name).methods]


def code_of(channel, method, token):
    call = channel.stream_stream(method)(iter([b""]), metadata=[] if token is None else bearer(token), timeout=30)
    with contextlib.suppress(grpc.RpcError):
        list(call)
    return call.code()


def test_every_call_refuses_every_token_that_is_not_good_there(endpoint, module_mesh, tokens):
    channel, service = endpoint
    bad = {"none": None, "empty": "", "wrong": "guess", "well formed": "berth_" + "x" * 43}
    bad |= {kind: tokens[kind] for kind in ("expired", "revoked")}
    if service.endswith("SubmitService"):
        bad["a service's"] = (module_mesh.state_dir / "service-token").read_text().strip()
    else:
        bad |= {"the folder's": module_mesh.token, "a user's": tokens["plain"], "an admin's": tokens["admin"]}
    methods = every_method(channel)
    assert {method.split("/")[1] for method in methods} >= {service, "berth.v1.StatusService"}
    for method in set(methods) - {"/berth.v1.SignInService/GetSignIn"}:  # It tells where to get a token.
        for kind, token in bad.items():
            assert code_of(channel, method, token) == grpc.StatusCode.UNAUTHENTICATED, (method, kind)


def test_every_administrators_call_refuses_a_plain_user(module_mesh, tokens):
    with channel_to(module_mesh.address) as channel:
        methods = [each for each in every_method(channel) if "AdminService" in each or each.endswith("CreateToken")]
        assert len(methods) >= 4
        for method in methods:
            assert code_of(channel, method, tokens["plain"]) == grpc.StatusCode.PERMISSION_DENIED, method
            assert code_of(channel, method, tokens["admin"]) != grpc.StatusCode.PERMISSION_DENIED, method


def test_tracing_is_off_without_the_otel_variables(mesh):
    client = mesh.client()
    assert client.get(client.submit(JobSpec(["true"]))).trace_id is None
