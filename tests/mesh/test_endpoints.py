"""What each service offers to a caller with no credential, or with the wrong one."""

import json

import grpc
import pytest
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from berth import JobSpec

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


def test_every_call_refuses_a_missing_a_wrong_and_the_other_kind_of_token(endpoint, module_mesh):
    channel, service = endpoint
    other = (module_mesh.state_dir / ("service-token" if service.endswith("SubmitService") else "token")).read_text()
    methods = (
        descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel)).FindServiceByName(service).methods
    )
    assert methods
    for method in methods:
        for token in (None, "", "guess", other.strip()):
            metadata = [] if token is None else [("authorization", f"Bearer {token}")]
            call = channel.stream_stream(f"/{service}/{method.name}")(iter([b""]), metadata=metadata, timeout=30)
            with pytest.raises(grpc.RpcError) as refusal:
                next(call)
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED, method.name


def test_tracing_is_off_without_the_otel_variables(mesh):
    client = mesh.client()
    assert client.get(client.submit(JobSpec(["true"]))).trace_id is None
