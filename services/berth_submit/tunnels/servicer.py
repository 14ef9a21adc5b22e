"""TunnelService. UNAVAILABLE tells an agent to try again, and any other status that this cannot help."""

import asyncio
import contextlib
import functools
import logging
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import TypeVar

import grpc
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from google.protobuf.message import DecodeError, Message

from berth_api.v1 import tunnel_pb2 as pb
from berth_core.errors import InputError, RefusedError, UnavailableError
from berth_ledger import invitations, lanes
from berth_ledger.db.database import Ledger
from berth_runtime.errors import CallError
from berth_runtime.rpc.channel_options import HEARTBEAT_SECONDS
from berth_runtime.rpc.issuing import certificate_of, issue_for_cluster
from berth_runtime.rpc.join_tokens import secret_digest
from berth_runtime.rpc.pipes import MAX_FRAME_BYTES
from berth_runtime.server.grpc_server import Context, header
from berth_runtime.service import Service
from berth_runtime.tasks import Background, until_first_ends, wait_for_event
from berth_submit.tunnels.allowances import Allowance, Openings
from berth_submit.tunnels.gateway import Gateway, Lane
from berth_submit.tunnels.roster import Roster

log = logging.getLogger(__name__)

M = TypeVar("M", bound=Message)
_LANES: dict[int, str] = {pb.LANE_PLACEMENT: "placement", pb.LANE_BULK: "bulk"}
_MAX_MESSAGE_BYTES = 4096  # Of all but a frame.
_CLOCK_SECONDS = 60.0  # The event loop's clock may drift from the calendar's.
_INVITE = 'Get a new join token from "berth clusters invite".'


@dataclass
class _Proof:
    """What a lane is held by. A renewal changes the certificate."""

    cluster: str
    challenge: bytes
    digest: bytes
    certificate: x509.Certificate


class TunnelServicer:
    """Each call checks its bearer before it reads a message, and parses its own messages."""

    def __init__(self, service: Service, ledger: Ledger, roster: Roster) -> None:
        self._service = service
        self._ledger = ledger
        self._roster = roster
        self._gateway = Gateway(service.config.services.gateway_listen, service.discovery.samplers)
        self._background = Background()
        self._openings = Openings()
        self._enrolments = Allowance("enrols", 1.0, 10)
        self._dials = Allowance("dials", 0.25, 40)
        self._renewals = Allowance("renews its certificate", 10.0, 10)

    async def close(self) -> None:
        self._gateway.close()
        await self._background.finish(2)

    async def Enrol(self, _: object, context: Context) -> pb.EnrolResponse:
        digest = secret_digest(_bearer(context))
        if digest not in self._roster.now.secret_digests:
            await self._roster.catch_up()
        if digest not in self._roster.now.secret_digests:
            problem = f"the join token is from another mesh, or a later invitation has replaced it. {_INVITE}"
            raise CallError(grpc.StatusCode.UNAUTHENTICATED, "JOIN_TOKEN_UNKNOWN", problem)
        async with self._openings.place(digest):
            request = await _read(context, pb.EnrolRequest)
        if request is None:
            raise InputError("the call has no request. Send one message.")
        self._enrolments.take(digest)
        chain = issue_for_cluster(request.cluster, request.public_key)
        async with _refusals_final():
            chain = await self._ledger.write(invitations.enrol, digest, request.cluster, chain)
        log.info("cluster %s has enrolled", request.cluster)
        return pb.EnrolResponse(certificate=chain)

    async def KeepLane(self, _: object, context: Context) -> None:
        digest, cluster, certificate = await self._find_certificate(_bearer(context))
        proof = _Proof(cluster, secrets.token_bytes(32), digest, certificate)
        hello = await self._challenge(context, proof)
        self._dials.take(cluster)
        address, session = await self._gateway.open(), secrets.token_hex(16)
        lane = Lane(cluster, hello.lane)
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(lambda: self._background.start(self._ledger.write(lanes.release, session)))
            await stack.enter_async_context(_refusals_final())
            await self._ledger.write(lanes.take, digest, lane.kind, address, hello.incarnation, session)
            taken_at = time.monotonic()
            stack.enter_context(self._gateway.leading_to(lane))
            log.info("cluster %s has opened its %s lane", cluster, _LANES[lane.kind])
            stack.callback(log.info, "the %s lane of cluster %s has closed", _LANES[lane.kind], cluster)
            await until_first_ends(
                self._speak(context, lane),
                self._welcome_again(lane),
                self._renew_when_asked(context, lane, proof),
                self._watch(lane, proof, session, taken_at),
                _until_expired(proof),
            )

    async def Carry(self, _: object, context: Context) -> None:
        if (connection := self._gateway.redeem(_bearer(context))) is None:
            problem = "the ticket is used, too old or from another Submit. Carry each once, on its lane's connection."
            raise CallError(grpc.StatusCode.UNAUTHENTICATED, "TICKET_UNKNOWN", problem)

        async def receive() -> bytes:
            frame = await _read(context, pb.CarryRequest, MAX_FRAME_BYTES + 16)
            return frame.data if frame else b""

        async def until_ended() -> None:
            await connection.ended.wait()

        carrying = connection.carry(receive, lambda data: context.write(pb.CarryResponse(data=data)))
        try:
            await until_first_ends(carrying, until_ended())
        finally:
            connection.end()

    async def _find_certificate(self, bearer: str) -> tuple[bytes, str, x509.Certificate]:
        digest = b""
        with contextlib.suppress(ValueError):
            digest = bytes.fromhex(bearer)
        if len(digest) == hashes.SHA256.digest_size and digest not in self._roster.certificates:
            await self._roster.catch_up()
        if digest not in self._roster.certificates:
            problem = f"the certificate has been revoked or replaced, or is from another mesh. {_INVITE}"
            raise CallError(grpc.StatusCode.UNAUTHENTICATED, "CERTIFICATE_UNKNOWN", problem)
        cluster, chain = self._roster.certificates[digest]
        certificate = certificate_of(chain)
        _seconds_left(cluster, certificate)
        return digest, cluster, certificate

    async def _challenge(self, context: Context, proof: _Proof) -> pb.LaneHello:
        async with self._openings.place(proof.digest):
            await context.write(pb.KeepLaneResponse(challenge=proof.challenge))
            first = await _read(context, pb.KeepLaneRequest)
        if first is None or first.hello.lane not in _LANES:
            raise InputError("a lane begins with a hello that names one of the mesh's lanes. Upgrade the scheduler.")
        _check_signature(first.hello, proof.challenge, proof.certificate)
        _check_cluster(first.hello.cluster, proof.cluster)
        return first.hello

    @functools.cached_property
    def _settings(self) -> str:
        return self._service.config.for_joined_agents()

    def _welcome(self, cluster: str) -> pb.KeepLaneResponse:
        welcome = pb.LaneWelcome(settings=self._settings)
        for each in self._roster.now.clusters:
            if each.cluster == cluster:
                welcome.labels.update(each.labels)
                welcome.pool = each.pool
        if held := self._service.tls:
            welcome.authorities = held.current.authority
        else:
            welcome.caller_token = self._service.agents.tunnels.caller_token(cluster)
        return pb.KeepLaneResponse(welcome=welcome)

    async def _speak(self, context: Context, lane: Lane) -> None:
        """The one writer of a lane's stream."""
        await context.write(self._welcome(lane.cluster))
        while True:
            message = pb.KeepLaneResponse()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS if lane.kind == pb.LANE_BULK else None):
                    message = await lane.outbox.get()
            await context.write(message)

    async def _welcome_again(self, lane: Lane) -> None:
        """The agent admits callers by the mesh's authorities, which come with the credentials."""
        changed = asyncio.Event()
        with contextlib.ExitStack() as stack:
            if self._service.tls:
                stack.callback(self._service.tls.on_change(lambda _: changed.set()))
            while True:
                await wait_for_event(changed, None)
                await lane.outbox.put(self._welcome(lane.cluster))

    async def _renew_when_asked(self, context: Context, lane: Lane, proof: _Proof) -> None:
        while request := await _read(context, pb.KeepLaneRequest):
            if request.HasField("hello"):
                await self._take_renewed(lane, proof, request.hello)
            elif request.HasField("renewal_key"):  # Anything else is a heartbeat, or from a newer agent.
                self._renewals.take(lane.cluster)
                chain = issue_for_cluster(lane.cluster, request.renewal_key)
                try:
                    await self._ledger.write(invitations.renew, proof.digest, chain)
                except RefusedError as error:  # The agent may hold a newer one, and its next hello will tell.
                    raise UnavailableError(str(error)) from None
                await lane.outbox.put(pb.KeepLaneResponse(certificate=chain))

    async def _take_renewed(self, lane: Lane, proof: _Proof, hello: pb.LaneHello) -> None:
        self._dials.take(lane.cluster)
        digest, cluster, certificate = await self._find_certificate(hello.certificate_digest.hex())
        _check_signature(hello, proof.challenge, certificate)
        _check_cluster(lane.cluster, cluster)
        proof.digest, proof.certificate = digest, certificate
        if lane.kind == pb.LANE_PLACEMENT:
            await self._ledger.write(invitations.confirm, digest)
        await lane.outbox.put(self._welcome(cluster))

    async def _watch(self, lane: Lane, proof: _Proof, session: str, since: float) -> None:
        """End the lane once the ledger no longer has it."""
        while True:
            snapshot = await self._roster.after(since)
            since = snapshot.began
            if session not in snapshot.sessions or proof.digest not in self._roster.certificates:
                break
        if any(each.cluster == lane.cluster and each.certificates for each in snapshot.clusters):
            raise UnavailableError("a newer connection or certificate has taken this lane's place")
        problem = f'cluster "{lane.cluster}" has been revoked. {_INVITE}'
        raise CallError(grpc.StatusCode.PERMISSION_DENIED, "CLUSTER_REVOKED", problem)


def _check_signature(hello: pb.LaneHello, challenge: bytes, certificate: x509.Certificate) -> None:
    key = certificate.public_key()
    assert isinstance(key, ec.EllipticCurvePublicKey)
    try:
        key.verify(hello.signature, b"berth lane " + challenge, ec.ECDSA(hashes.SHA256()))
    except InvalidSignature:
        problem = "the agent's key is not its certificate's. Restore its state folder, or revoke and invite it."
        raise CallError(grpc.StatusCode.UNAUTHENTICATED, "BAD_SIGNATURE", problem) from None


def _check_cluster(claimed: str, certified: str) -> None:
    if claimed != certified:
        problem = f'the certificate is for cluster "{certified}". Give each cluster its own invitation.'
        raise CallError(grpc.StatusCode.PERMISSION_DENIED, "CERTIFICATE_FOR_ANOTHER", problem)


def _bearer(context: Context) -> str:
    scheme, _, token = header(context, "authorization").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


async def _read(context: Context, kind: type[M], limit: int = _MAX_MESSAGE_BYTES) -> M | None:
    """Return None at the end of the stream."""
    data = await context.read()
    if not isinstance(data, bytes):
        return None
    if len(data) <= limit:
        with contextlib.suppress(DecodeError):
            return kind.FromString(data)
    raise InputError(f"that is not a {kind.__name__} of up to {limit:,} bytes. Check the client.")


@contextlib.asynccontextmanager
async def _refusals_final() -> AsyncIterator[None]:
    try:
        yield
    except RefusedError as error:
        raise CallError(grpc.StatusCode.PERMISSION_DENIED, error.reason, str(error)) from None


def _seconds_left(cluster: str, certificate: x509.Certificate) -> float:
    """Refuse a certificate that has none."""
    end = certificate.not_valid_after_utc
    if (left := end.timestamp() - time.time()) <= 0:
        problem = (
            f'the certificate of cluster "{cluster}" expired on {end:%Y-%m-%d}. '
            f'Run "berth clusters revoke {cluster}", and then "berth clusters invite {cluster}" for a new join token.'
        )
        raise CallError(grpc.StatusCode.UNAUTHENTICATED, "CERTIFICATE_EXPIRED", problem)
    return left


async def _until_expired(proof: _Proof) -> None:
    while True:
        await asyncio.sleep(min(_seconds_left(proof.cluster, proof.certificate), _CLOCK_SECONDS))
