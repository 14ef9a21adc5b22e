"""The Admin service's calls."""

import asyncio
import logging
import time

import grpc

from berth_api.v1 import admin_pb2 as pb
from berth_api.v1.cluster_agent_pb2 import DescribeClusterRequest
from berth_api.v1.status_pb2 import GetStatusRequest, ServiceStatus
from berth_api.v1.status_pb2_grpc import StatusServiceStub
from berth_ledger import clusters, idempotency, identity
from berth_ledger.jobs import runs
from berth_runtime.doctor.peers import channel_to, expected_peers
from berth_runtime.errors import CallError, describe
from berth_runtime.rpc.identity import require_admin
from berth_runtime.server.grpc_server import Context
from berth_runtime.server.status import status_of
from berth_runtime.service import Service
from berth_submit.agents import Agents
from berth_submit.api.hosts import release_host
from berth_submit.intake.validation import MAX_REQUEST_ID_LENGTH
from berth_submit.store import Store
from berth_submit.views import plain_text

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 4.0
_ADOPTION_SECONDS = 20.0
_LOOK_SECONDS = 0.2


class AdminServicer:
    def __init__(self, service: Service, store: Store) -> None:
        self._service = service
        self._ledger = store.ledger
        self._agents = Agents(service)

    async def SetCordon(self, request: pb.SetCordonRequest, context: Context) -> pb.SetCordonResponse:
        require_admin("cordon clusters and nodes")
        cluster, node = _names(request)
        if not await self._ledger.read(clusters.has_cordon, cluster, node):
            await self._agents.require(cluster, node)
        await self._ledger.write(clusters.set_cordon, cluster, node, request.cordoned)
        return pb.SetCordonResponse()

    async def GiveUp(self, request: pb.GiveUpRequest, context: Context) -> pb.GiveUpResponse:
        user = require_admin("give up clusters and nodes").user
        cluster, node = _names(request)
        if not await self._ledger.read(runs.open_on, cluster, node):
            await self._agents.require(cluster, node)
        if not node and not request.force and (await self._agents.cluster(cluster)).ready:
            raise CallError(
                grpc.StatusCode.FAILED_PRECONDITION,
                "CLUSTER_IN_CONTACT",
                f'nothing was given up: cluster "{cluster}" is in contact, and its jobs would run twice for a while. '
                "Cordon it and cancel its jobs instead, or force this.",
            )
        request_id = plain_text(request.request_id, "the request id", MAX_REQUEST_ID_LENGTH)
        key = idempotency.Request(user, request_id, f"give up {cluster}/{node}{' to fail' * request.fail}".encode())
        count = await self._ledger.write(runs.give_up, key, cluster, node, request.fail)
        log.warning("%s gave up %d runs in %s", user, count, f"{cluster}/{node}" if node else cluster)
        if node:
            await release_host(self._service, cluster, node)
        return pb.GiveUpResponse(run_count=count)

    async def AdoptCluster(self, request: pb.AdoptClusterRequest, context: Context) -> pb.AdoptClusterResponse:
        user = require_admin("adopt clusters").user
        cluster = plain_text(request.cluster, "the cluster's name", 253)
        await self._agents.require(cluster, "")
        deadline = time.monotonic() + _ADOPTION_SECONDS
        await self._ledger.write(identity.begin_adoption, cluster, user, _ADOPTION_SECONDS)
        try:
            ledger_id = await self._ledger.read(identity.ledger_id)
            while (answer := await self._agents.describe(cluster, DescribeClusterRequest())).ledger_id != ledger_id:
                found = answer.summary.cluster
                if found.ready and not answer.ledger_id:  # An agent from before identities.
                    break
                if time.monotonic() > deadline:
                    cause = found.message or "no Commit of this ledger has reached its agent"
                    message = (
                        f'the cluster "{cluster}" was not adopted: {cause}. Check "berth doctor", and repeat this.'
                    )
                    raise CallError(grpc.StatusCode.FAILED_PRECONDITION, "NOT_ADOPTED", message)
                await asyncio.sleep(_LOOK_SECONDS)
        finally:
            await self._ledger.write(identity.end_adoption, cluster)
        return pb.AdoptClusterResponse()

    async def ListServices(self, request: pb.ListServicesRequest, context: Context) -> pb.ListServicesResponse:
        require_admin("list the services")
        expected = expected_peers(self._service.discovery)
        return pb.ListServicesResponse(
            services=[status_of(self._service), *await asyncio.gather(*map(self._ask, expected))]
        )

    async def _ask(self, expected: ServiceStatus) -> ServiceStatus:
        stub = StatusServiceStub(channel_to(expected, self._service.channels, self._service.agents))
        try:
            status = (await stub.GetStatus(GetStatusRequest(), timeout=_ANSWER_SECONDS)).status
        except grpc.aio.AioRpcError as error:
            expected.message = describe(error)
            return expected
        status.address = expected.address
        return status


def _names(request: pb.SetCordonRequest | pb.GiveUpRequest) -> tuple[str, str]:
    return plain_text(request.cluster, "the cluster's name", 253), plain_text(request.node, "the node's name", 253)
