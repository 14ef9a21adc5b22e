"""The Admin service's calls."""

import asyncio
import logging
import time

import grpc
from pydantic import TypeAdapter, ValidationError

from berth_api.v1 import admin_pb2 as pb
from berth_api.v1.cluster_agent_pb2 import DescribeClusterRequest
from berth_api.v1.status_pb2 import GetStatusRequest, ServiceStatus
from berth_api.v1.status_pb2_grpc import StatusServiceStub
from berth_core.error_text import describe as quoted
from berth_core.errors import AlreadyExistsError, InputError, RefusedError
from berth_core.syntax.labels import check_label_key, check_label_value
from berth_ledger import audit, clusters, idempotency, identity, invitations
from berth_ledger.audit import Author
from berth_ledger.db.database import Transaction
from berth_ledger.jobs import audit_entries, runs
from berth_runtime.config.base import Name
from berth_runtime.doctor.peers import channel_to, expected_peers
from berth_runtime.errors import describe
from berth_runtime.rpc.identity import require_admin
from berth_runtime.rpc.join_tokens import JoinToken, new_secret, secret_digest
from berth_runtime.rpc.tls import public_identity
from berth_runtime.server.grpc_server import Context
from berth_runtime.server.status import status_of
from berth_runtime.service import Service
from berth_submit import invited
from berth_submit.agents import Agents
from berth_submit.api.hosts import release_host
from berth_submit.authors import administrator, at_agent
from berth_submit.intake.validation import MAX_REQUEST_ID_LENGTH
from berth_submit.reply_size import fitting
from berth_submit.store import Store
from berth_submit.views import page_size, plain_text, write_time

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 4.0
_ADOPTION_SECONDS = 20.0
_LOOK_SECONDS = 0.2
_DAY = 86_400
_MAX_INVITATION_DAYS = 365
_MAX_LABELS = 64
_MAX_JOBS_NAMED = 1000  # In an audit entry.


class AdminServicer:
    def __init__(self, service: Service, store: Store) -> None:
        self._service = service
        self._ledger = store.ledger
        self._agents = Agents(service)

    async def SetCordon(self, request: pb.SetCordonRequest, context: Context) -> pb.SetCordonResponse:
        by = administrator("cordon clusters and nodes", request.reason)
        cluster, node = _names(request)
        if not await self._ledger.read(clusters.has_cordon, cluster, node):
            await self._agents.require(cluster, node)
        await self._ledger.write(_set_cordon, by, cluster, node, request.cordoned)
        return pb.SetCordonResponse()

    async def ListCordons(self, request: pb.ListCordonsRequest, context: Context) -> pb.ListCordonsResponse:
        require_admin("list the cordons")
        cluster, _, node = plain_text(request.page_token, "the page token", 1000).partition("/")
        size = page_size(request.page_size)
        found = await self._ledger.read(clusters.cordons_after, cluster, node, size + 1)
        page = fitting(pb.Cordon(cluster=each[0], node=each[1]) for each in found[:size])
        following = f"{page[-1].cluster}/{page[-1].node}" if len(page) < len(found) else ""
        return pb.ListCordonsResponse(cordons=page, next_page_token=following)

    async def GiveUp(self, request: pb.GiveUpRequest, context: Context) -> pb.GiveUpResponse:
        by = administrator("give up clusters and nodes", request.reason)
        cluster, node = _names(request)
        if not await self._ledger.read(runs.open_on, cluster, node):
            await self._agents.require(cluster, node)
        if not node and not request.force and (await self._agents.cluster(cluster)).ready:
            raise RefusedError(
                "CLUSTER_IN_CONTACT",
                f'nothing was given up: cluster "{cluster}" is in contact, and its jobs would run twice for a while. '
                "Cordon it and cancel its jobs instead, or force this.",
            )
        request_id = plain_text(request.request_id, "the request id", MAX_REQUEST_ID_LENGTH)
        key = idempotency.Request(by.name, request_id, f"give up {cluster}/{node}{' to fail' * request.fail}".encode())
        count = await self._ledger.write(_give_up, by, key, cluster, node, request.fail)
        log.warning("%s gave up %d runs in %s", by.name, count, f"{cluster}/{node}" if node else cluster)
        if node:
            await release_host(self._service, cluster, node)
        return pb.GiveUpResponse(run_count=count)

    async def AdoptCluster(self, request: pb.AdoptClusterRequest, context: Context) -> pb.AdoptClusterResponse:
        by = administrator("adopt clusters", request.reason)
        cluster = plain_text(request.cluster, "the cluster's name", 253)
        await self._agents.require(cluster, "")
        ledger_id = await self._ledger.read(identity.ledger_id)
        before = {"ledger": (await self._agents.describe(cluster, DescribeClusterRequest())).ledger_id[:64]}
        async with at_agent(
            self._ledger, by, "cluster.adopt", cluster, before, {"ledger": ledger_id, "adopted": "true"}
        ):
            await self._adopt(cluster, by.name, ledger_id)
        return pb.AdoptClusterResponse()

    async def _adopt(self, cluster: str, user: str, ledger_id: str) -> None:
        deadline = time.monotonic() + _ADOPTION_SECONDS
        await self._ledger.write(identity.begin_adoption, cluster, user, _ADOPTION_SECONDS)
        try:
            while (answer := await self._agents.describe(cluster, DescribeClusterRequest())).ledger_id != ledger_id:
                found = answer.summary.cluster
                if found.ready and not answer.ledger_id:  # An agent from before identities.
                    break
                if time.monotonic() > deadline:
                    cause = found.message or "no Commit of this ledger has reached its agent"
                    message = (
                        f'the cluster "{cluster}" was not adopted: {cause}. Check "berth doctor", and repeat this.'
                    )
                    raise RefusedError("NOT_ADOPTED", message)
                await asyncio.sleep(_LOOK_SECONDS)
        finally:
            await self._ledger.write(identity.end_adoption, cluster)

    async def InviteCluster(self, request: pb.InviteClusterRequest, context: Context) -> pb.InviteClusterResponse:
        by, config = administrator("invite clusters", request.reason), self._service.config
        cluster, seconds = request.cluster, request.lifetime_seconds if request.HasField("lifetime_seconds") else _DAY
        _check_invitation(request, seconds, config.pool_names)
        if invited.is_configured(self._service, cluster):
            message = f'cluster "{cluster}" is in the configuration. Remove it there first, or choose another name.'
            raise AlreadyExistsError("CLUSTER_CONFIGURED", message)
        server_name, authorities = "", ""
        if tls := self._service.tls:
            server_name, authorities = public_identity(tls.current)
        token = JoinToken(cluster, new_secret(), authorities.encode(), server_name)

        def invite(transaction: Transaction) -> float:
            before, labels = _invitation(transaction, cluster), dict(request.labels)
            end = invitations.invite(
                transaction,
                cluster,
                secret_digest(token.secret),
                labels=labels,
                pool=request.pool,
                by=by.name,
                seconds=seconds,
            )
            after = _invitation(transaction, cluster) | {"expires": audit.time_text(end)}
            audit.note(transaction, by, "cluster.invite", cluster, before, after)
            return end

        expires_at = await self._ledger.write(invite)
        log.info('%s invited the cluster "%s"', by.name, cluster)
        # So that the caller's next command finds it.
        deadline = time.monotonic() + _ANSWER_SECONDS / 2
        while cluster not in self._agents.clusters and time.monotonic() < deadline:
            await asyncio.sleep(_LOOK_SECONDS / 10)
        return pb.InviteClusterResponse(join_token=token.encode(), expire_time=write_time(expires_at))

    async def RevokeCluster(self, request: pb.RevokeClusterRequest, context: Context) -> pb.RevokeClusterResponse:
        by = administrator("revoke clusters", request.reason)
        cluster = plain_text(request.cluster, "the cluster's name", 253)
        # One that is both must still be revocable, or its certificate would stay good.
        if invited.is_configured(self._service, cluster) and not await self._ledger.read(invitations.find, [cluster]):
            message = f'cluster "{cluster}" was not invited, but is in the configuration. Remove it there.'
            raise RefusedError("CLUSTER_CONFIGURED", message)
        await self._ledger.write(_revoke, by, cluster)
        log.warning('%s revoked the cluster "%s"', by.name, cluster)
        return pb.RevokeClusterResponse(run_count=(await self._ledger.read(clusters.count_open_runs)).get(cluster, 0))

    async def ListServices(self, request: pb.ListServicesRequest, context: Context) -> pb.ListServicesResponse:
        require_admin("list the services")
        expected = expected_peers(self._service.discovery)
        found = await asyncio.gather(*map(self._ask, expected))
        silent = {each.cluster: each for each in found if each.cluster and not each.version}
        for name, absence in (await invited.absences(self._service, self._ledger, silent)).items():
            silent[name].message = absence.problem
        return pb.ListServicesResponse(services=[status_of(self._service), *found])

    async def _ask(self, expected: ServiceStatus) -> ServiceStatus:
        stub = StatusServiceStub(channel_to(expected, self._service.channels, self._service.agents))
        try:
            status = (await stub.GetStatus(GetStatusRequest(), timeout=_ANSWER_SECONDS)).status
        except grpc.aio.AioRpcError as error:
            expected.message = describe(error)
            return expected
        status.address = expected.address
        return status


def _set_cordon(transaction: Transaction, by: Author, cluster: str, node: str, cordoned: bool) -> None:
    def look() -> audit.Values:
        return {"cordoned": str(clusters.has_cordon(transaction, cluster, node)).lower()}

    with audit.change(transaction, by, *_act("cordon" if cordoned else "uncordon", cluster, node), look):
        clusters.set_cordon(transaction, cluster, node, cordoned)


def _give_up(
    transaction: Transaction, by: Author, key: idempotency.Request, cluster: str, node: str, fail: bool
) -> int:
    if idempotency.earlier_answer(transaction, key) is None:
        lost = [run.job_id for run in runs.open_on(transaction, cluster, node)]
        after = {"open_runs": "0", "jobs": audit_entries.ranges(lost[:_MAX_JOBS_NAMED]), "fail": str(fail).lower()}
        audit.note(transaction, by, *_act("give-up", cluster, node), {"open_runs": str(len(lost))}, after)
    return runs.give_up(transaction, key, cluster, node, fail)


def _revoke(transaction: Transaction, by: Author, cluster: str) -> None:
    with audit.change(transaction, by, "cluster.revoke", cluster, lambda: _invitation(transaction, cluster)):
        invitations.revoke(transaction, cluster)


def _invitation(transaction: Transaction, cluster: str) -> dict[str, str]:
    if (found := invitations.find(transaction, [cluster]).get(cluster)) is None:
        return {}
    return {"state": found.state, "pool": found.pool} | {f"labels.{key}": each for key, each in found.labels.items()}


def _act(verb: str, cluster: str, node: str) -> tuple[str, str]:
    """Return an audit entry's action and target."""
    return (f"node.{verb}", f"{cluster}/{node}") if node else (f"cluster.{verb}", cluster)


def _names(request: pb.SetCordonRequest | pb.GiveUpRequest) -> tuple[str, str]:
    return plain_text(request.cluster, "the cluster's name", 253), plain_text(request.node, "the node's name", 253)


def _check_invitation(request: pb.InviteClusterRequest, seconds: float, pools: list[str]) -> None:
    try:
        TypeAdapter(Name).validate_python(request.cluster)
    except ValidationError:
        raise InputError(
            f'{quoted(request.cluster)} cannot be a cluster\'s name; use up to 63 letters, digits, "-", "_" and ".", '
            "with a letter or digit at each end"
        ) from None
    if request.pool and request.pool not in pools:
        raise InputError(f"there is no pool {quoted(request.pool)}; use one of: {', '.join(pools)}")
    if len(request.labels) > _MAX_LABELS:
        raise InputError(f"an invitation takes up to {_MAX_LABELS} labels; put the others in the agent's configuration")
    for key, value in request.labels.items():
        check_label_key(key)
        check_label_value(value)
    if not 0 < seconds <= _MAX_INVITATION_DAYS * _DAY:
        raise InputError(f"a join token must last more than 0 seconds, and at most {_MAX_INVITATION_DAYS} days")
