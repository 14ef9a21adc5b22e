"""Keeps a cluster's two lanes open: enrols, dials again, and renews the certificate."""

import asyncio
import itertools
import logging
import os
import random
import time
from collections.abc import Callable
from datetime import UTC, datetime

import grpc
import msgspec

from berth_agent.joining.dialling import dial, explain, is_refusal
from berth_agent.joining.lane import ANSWER_SECONDS, Connect, OpenLane
from berth_agent.joining.membership import Identity, Membership, identity_from, make_key, public_part
from berth_api.v1 import tunnel_pb2 as pb
from berth_api.v1.tunnel_pb2_grpc import TunnelServiceStub
from berth_core.errors import InputError, UnavailableError
from berth_runtime.doctor.report import Check, fault, fine
from berth_runtime.rpc.channel_options import bearing
from berth_runtime.rpc.join_tokens import JoinToken, read_join_token
from berth_runtime.service import Join, Service
from berth_runtime.tasks import until_first_ends

log = logging.getLogger(__name__)

_LANES = {pb.LANE_PLACEMENT: "placement", pb.LANE_BULK: "bulk"}
_EXPECTED = (grpc.aio.AioRpcError, UnavailableError, InputError, TimeoutError)
_LOOK_SECONDS = 0.5
_REPEAT_WARNING_SECONDS = 600
_ROUTES_SECONDS = 3.0


def pause_after(failures: int, *, refused: bool) -> float:
    """Return the seconds until the next dial. They are random, since a Submit that dies cuts many agents at once."""
    first, longest = (2.0, 120.0) if refused else (0.2, 5.0)
    return min(first * 2.0 ** min(failures, 10), longest) * random.uniform(0.25, 1)


class Tunnel:
    """Only the placement lane enrols, renews and passes welcomes on. Two Submits may differ while they are updated."""

    def __init__(
        self,
        service: Service,
        join: Join,
        membership: Membership,
        incarnation: int,
        connect: Connect,
        on_welcome: Callable[[pb.LaneWelcome], None],
        on_identity: Callable[[], None],
    ) -> None:
        self._cluster = service.cluster
        self._may_be_plain = service.config.allow_unencrypted_off_loopback
        self._join = join
        self._membership = membership
        self._incarnation = incarnation
        self._connect = connect
        self._on_welcome = on_welcome
        self._on_identity = on_identity
        self._problems = dict.fromkeys(_LANES, "it is being dialled")  # Of the lanes that are not open.
        self._said: dict[str, float] = {}
        self._refused_tokens: set[JoinToken] = set()
        self._bulk: OpenLane | None = None
        # What a renewal is replacing. A lane that dialled with the new one now would cut the other.
        self._outgoing: Identity | None = None
        self._enrolled = asyncio.Event()
        if self._new_token() is None and membership.record.identity is None:
            raise InputError(self._why_no_token())

    async def run(self) -> None:
        """Raises InputError if a first join is refused."""
        await until_first_ends(*map(self._keep, _LANES))

    async def check(self) -> list[Check]:
        checks = [fault("tunnel", f"its {_LANES[lane]} lane is down: {why}.") for lane, why in self._problems.items()]
        return checks or [fine("tunnel", "both of its lanes are open")]

    async def _keep(self, lane: pb.Lane.ValueType) -> None:
        addresses = itertools.cycle(random.sample(self._join.addresses, len(self._join.addresses)))
        failures = refusals = 0
        while True:
            if lane != pb.LANE_PLACEMENT and self._membership.record.identity is None:
                await self._enrolled.wait()
            address = next(addresses)
            if lane == pb.LANE_PLACEMENT and (token := self._new_token()):
                await self._enrol(address, token)
            refused, identity = False, self._membership.record.identity
            try:
                if identity:
                    await self._hold(lane, address)
            except Exception as error:
                if isinstance(error, UnusableWelcomeError):
                    raise
                if lane not in self._problems:
                    failures = refusals = 0
                refused = is_refusal(error) and not (lane == pb.LANE_PLACEMENT and self._new_token())
                self._report(lane, address, error)
            if identity is self._membership.record.identity:
                await self._pause(pause_after(refusals if refused else failures, refused=refused), lane)
            failures, refusals = failures + 1, refusals + refused

    async def _pause(self, seconds: float, lane: pb.Lane.ValueType) -> None:
        """Ends early for a new token or certificate, or when the other lane gets through."""

        def news() -> object:
            token = lane == pb.LANE_PLACEMENT and self._new_token()
            return token, self._membership.record.identity, len(self._problems) < len(_LANES)

        before, end = news(), time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0 and news() == before:
            await asyncio.sleep(min(left, _LOOK_SECONDS))

    def _new_token(self) -> JoinToken | None:
        record = self._membership.record
        token = record.next_token
        if file := self._join.token_file:
            try:
                token = read_join_token(file)
            except InputError as error:
                if record.identity and os.path.exists(file):
                    self._warn(f"{error} Going on with the certificate that it has.")
        return None if token == record.token or token in self._refused_tokens else token

    def _why_no_token(self) -> str:
        if self._join.token_file:
            read_join_token(self._join.token_file)
        return (
            f'cluster "{self._cluster}" has not joined from this state folder. Pass --join-token-file, '
            f'with a file that holds what "berth clusters invite {self._cluster}" prints.'
        )

    async def _enrol(self, address: str, token: JoinToken) -> None:
        membership = self._membership
        try:
            key = membership.record.next_key or make_key()
            membership.update(next_token=token, next_key=key)
            async with dial(self._join, address, token, b"", may_be_plain=self._may_be_plain) as channel:
                request = pb.EnrolRequest(cluster=self._cluster, public_key=public_part(key))
                answer = await TunnelServiceStub(channel).Enrol(
                    request, metadata=bearing(token.secret), timeout=ANSWER_SECONDS
                )
            identity = identity_from(key, answer.certificate)
            # The last welcome's authorities may be out of date, and the token's are not.
            welcome = membership.record.welcome
            if welcome and welcome.authorities and not token.server_name:
                welcome = None
            elif welcome and welcome.authorities and token.authorities:
                welcome = msgspec.structs.replace(welcome, authorities=token.authorities)
            membership.update(
                token=token, identity=identity, previous=None, welcome=welcome, next_token=None, next_key=b""
            )
        except _EXPECTED as error:
            if not is_refusal(error):
                self._warn(f"cannot join the mesh at {address}: {explain(error)}. Trying again.")
            elif membership.record.identity is None:
                raise InputError(f"the mesh at {address} refused to let this agent join: {explain(error)}.") from None
            else:
                self._refused_tokens.add(token)
                self._warn(f"the new join token was refused: {explain(error)}. Going on with the old certificate.")
            return
        log.info('has joined the mesh at %s as cluster "%s"', address, self._cluster)
        self._on_identity()
        self._enrolled.set()

    async def _hold(self, lane: pb.Lane.ValueType, address: str) -> None:
        record = self._membership.record
        assert record.token
        assert record.identity
        authorities = record.welcome.authorities if record.welcome else b""
        async with dial(self._join, address, record.token, authorities, may_be_plain=self._may_be_plain) as channel:
            hello = pb.LaneHello(cluster=self._cluster, lane=lane, incarnation=self._incarnation)
            opened = OpenLane(channel, hello, self._outgoing or record.identity, self._connect)
            try:
                welcome = await opened.greet()
            except grpc.aio.AioRpcError as error:
                is_unknown = error.code() is grpc.StatusCode.UNAUTHENTICATED
                if not (is_unknown and record.previous and lane == pb.LANE_PLACEMENT):
                    raise
                opened = OpenLane(channel, hello, record.previous, self._connect)
                welcome = await opened.greet()
                log.warning("the mesh knows only the certificate before this agent's last, so it goes back to that one")
                self._membership.update(identity=record.previous, previous=None)
                self._on_identity()
            del self._problems[lane]
            self._said.clear()
            log.info("the %s lane to %s is open", _LANES[lane], address)
            if lane == pb.LANE_PLACEMENT:
                self._on_welcome(welcome)
                await until_first_ends(opened.listen(self._on_welcome), self._renew(opened))
            else:
                self._bulk = opened
                try:
                    await opened.listen(lambda _: None)
                finally:
                    self._bulk = None

    async def _renew(self, lane: OpenLane) -> None:
        while identity := self._membership.record.identity:
            if (left := identity.seconds_to_renewal(time.time())) > 0:
                await asyncio.sleep(min(left, 60))  # The loop's clock stops while a machine sleeps.
                continue
            # The old certificate stays good until the new one is shown, so a crash before it is stored loses nothing.
            key = make_key()
            chain = await lane.ask_for_certificate(public_part(key))
            try:
                self._membership.update(identity=(renewed := identity_from(key, chain)), previous=identity)
            except InputError as error:
                self._warn(f"cannot renew the certificate, which expires on {_date(identity.expires_at)}: {error}")
                await asyncio.sleep(60)
                continue
            self._outgoing = identity
            try:
                # The services must hear of the new issuer before they meet it.
                await asyncio.sleep(min(_ROUTES_SECONDS, (renewed.renew_at - renewed.received_at) / 2))
            finally:
                self._outgoing = None
                self._on_identity()
            for each in filter(None, (self._bulk, lane)):
                await each.show(renewed)
            log.info("has renewed its certificate, until %s", _date(renewed.expires_at))

    def _report(self, lane: pb.Lane.ValueType, address: str, error: Exception) -> None:
        why = "it does not answer" if isinstance(error, TimeoutError) else explain(error)
        was_open = lane not in self._problems
        self._problems[lane] = why
        identity = self._membership.record.identity
        if not isinstance(error, _EXPECTED):
            log.error("the %s lane failed", _LANES[lane], exc_info=error)
        elif is_refusal(error):
            if identity and identity.expires_at < time.time():
                why = (
                    f'its certificate expired on {_date(identity.expires_at)}. Run "berth clusters revoke '
                    f'{self._cluster}" and "berth clusters invite {self._cluster}"'
                )
            where = self._join.token_file or "--join-token-file"
            self._warn(f"the mesh refuses this agent: {why}. Its runs go on. A new join token goes in {where}.")
        elif was_open:
            log.warning("the %s lane to %s has closed: %s. Dialling again.", _LANES[lane], address, why)
        else:
            self._warn(f"cannot reach the mesh at {address}: {why}. Trying again.")

    def _warn(self, message: str) -> None:
        now = time.monotonic()
        self._said = {text: at for text, at in self._said.items() if now - at < _REPEAT_WARNING_SECONDS}
        if message not in self._said:
            self._said[message] = now
            log.warning("%s", message)


class UnusableWelcomeError(InputError):
    """For `on_welcome` to raise when the agent cannot start at all."""


def _date(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"
