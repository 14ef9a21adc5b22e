"""Checks other processes: whether each answers, is the one expected, and agrees on the version and the time."""

import time
from collections.abc import Awaitable
from importlib.metadata import version

import grpc

from berth_api.v1.status_pb2 import ExamineRequest, ExamineResponse, ServiceStatus
from berth_api.v1.status_pb2_grpc import StatusServiceStub
from berth_runtime.doctor.report import CHECK_SECONDS, Check, about, fault, fine, together, warning
from berth_runtime.errors import describe
from berth_runtime.rpc.agents import AgentChannels
from berth_runtime.rpc.channels import Channels
from berth_runtime.rpc.discovery import Discovery

PEER_SECONDS = CHECK_SECONDS + 1
_CLOCK_SECONDS = 5


def subject_of(process: ServiceStatus) -> str:
    return " ".join(filter(None, (process.service, process.cluster, process.address)))


def expected_peers(discovery: Discovery) -> list[ServiceStatus]:
    copies = [ServiceStatus(service=name, address=each) for name, now in discovery.copies.items() for each in now]
    return copies + [ServiceStatus(service="agent", cluster=name, address=each) for name, each in discovery.agents.now]


def channel_to(peer: ServiceStatus, channels: Channels, agents: AgentChannels) -> grpc.aio.Channel:
    """An agent is reached as its callers reach it, and a copy of any other service by its address."""
    return agents.channel(peer.cluster) or channels.to(peer.address)


async def check_peers(channels: Channels, agents: AgentChannels, discovery: Discovery) -> list[Check]:
    lacking = [
        fault("contact", f"services.{name} leads to no address. Mend the entry, or the DNS name in it.")
        for name, now in discovery.copies.items()
        if not now and name != "rebalancer"
    ]
    peers = expected_peers(discovery)
    return lacking + await together(check_peer(channel_to(each, channels, agents), each) for each in peers)


async def check_peer(channel: grpc.aio.Channel, expected: ServiceStatus) -> list[Check]:
    call = StatusServiceStub(channel).Examine(ExamineRequest(), timeout=PEER_SECONDS)
    try:
        checks = await judge_answer(expected, call)
    except grpc.aio.AioRpcError as error:
        checks = [fault("contact", _advice(expected, error))]
    return about(subject_of(expected), checks)


async def judge_answer(expected: ServiceStatus, call: Awaitable[ExamineResponse]) -> list[Check]:
    sent = time.time()
    answer = await call
    received, found = time.time(), answer.status
    if (found.service, found.cluster) != (expected.service, expected.cluster):
        who = f'the agent of cluster "{found.cluster}"' if found.cluster else found.service
        return [fault("identity", f"what answers here is {who}. Mend the address, or the cluster's name.")]
    checks = [fine("contact", f"it answers, with Berth {found.version}")]
    if found.version != (own := version("berth-scheduler")):
        message = f"it has Berth {found.version}, and its caller has {own}. Upgrade the older one."
        checks.append(warning("version", message))
    # It read its clock at some moment during the call, so only what lies outside of that is surely an offset.
    its_time = answer.time.ToNanoseconds() / 1e9
    if abs(offset := its_time - min(max(its_time, sent), received)) > _CLOCK_SECONDS:
        message = f"its clock is {abs(offset):,.0f} s {'ahead of' if offset > 0 else 'behind'} its caller's."
        checks.append(fault("clock", f"{message} Set both machines' clocks by NTP."))
    return [*checks, *answer.checks]


def _advice(expected: ServiceStatus, error: grpc.aio.AioRpcError) -> str:
    details = (error.details() or "").lower()
    if error.code() is grpc.StatusCode.UNAUTHENTICATED:
        return "it refuses the service token. Give every service the same BERTH_SERVICE_TOKEN."
    if error.code() is grpc.StatusCode.UNIMPLEMENTED:
        return "what answers here is not a Berth service. Mend the address."
    if any(sign in details for sign in ("certificate", "hostname verification")):
        return 'its certificate is not accepted. Give it current files from this mesh\'s "berth certs".'
    if "timed out" not in details and any(
        sign in details for sign in ("handshake", "socket closed", "reset", "end of")
    ):
        return "it hung up. Give both sides a tls section from the same authority, or neither."
    return f'{describe(error)}. Start it with "berth serve {expected.service}", or check its log and the network.'
