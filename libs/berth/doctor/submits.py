"""Asks each copy of Submit, as a client would, to examine itself and the mesh behind it."""

import dataclasses

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from berth._dialling import dial, handshake_advice
from berth._endpoint import Endpoint
from berth_api.v1.status_pb2 import ExamineRequest, ServiceStatus
from berth_api.v1.status_pb2_grpc import StatusServiceStub
from berth_runtime.config.schema import Config
from berth_runtime.doctor.peers import PEER_SECONDS, judge_answer
from berth_runtime.doctor.report import CHECK_SECONDS, Check, about, fault, fine
from berth_runtime.errors import describe
from berth_runtime.rpc.discovery import Discovery


async def copies_of(endpoint: Endpoint) -> list[Endpoint]:
    """A DNS name may stand for several. Each must still show a certificate for the name."""
    addresses = await Discovery(Config(), None).addresses_of(endpoint.address)
    if len(addresses) < 2:
        return [endpoint]
    trust = endpoint.trust and endpoint.trust._replace(name=endpoint.trust.name or endpoint.address.rpartition(":")[0])
    return [dataclasses.replace(endpoint, address=address, trust=trust) for address in addresses]


async def check_submit(endpoint: Endpoint) -> list[Check]:
    """With no token, it can only be asked for its health."""
    async with dial(endpoint, grpc.aio.insecure_channel, grpc.aio.secure_channel) as channel:
        try:
            checks = await (_examine(channel, endpoint) if endpoint.token else _health(channel))
        except grpc.aio.AioRpcError as error:
            checks = [fault("contact", _advice(endpoint, error))]
    return about(f"submit {endpoint.address}", checks)


async def _examine(channel: grpc.aio.Channel, endpoint: Endpoint) -> list[Check]:
    call = StatusServiceStub(channel).Examine(ExamineRequest(), metadata=endpoint.metadata, timeout=PEER_SECONDS + 3)
    return await judge_answer(ServiceStatus(service="submit"), call)


async def _health(channel: grpc.aio.Channel) -> list[Check]:
    question = health_pb2.HealthCheckRequest(service="berth.v1.SubmitService")
    answer = await health_pb2_grpc.HealthStub(channel).Check(question, timeout=CHECK_SECONDS)
    if answer.status != health_pb2.HealthCheckResponse.SERVING:
        return [fault("contact", "it is stopping. Start it again.")]
    return [fine("contact", "it is serving; add it to BERTH_ADDRESS to have it examined")]


def _advice(endpoint: Endpoint, error: grpc.aio.AioRpcError) -> str:
    if error.code() in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
        return describe(error)
    advice = handshake_advice(endpoint, error.details() or "")
    return advice or f"{describe(error)}. Start Submit, or check its log, its address and the network."
