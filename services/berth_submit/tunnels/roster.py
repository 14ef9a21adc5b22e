"""Submit's copy of what the ledger says of invited clusters, which it also passes on to the Samplers."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable

import grpc

from berth_api.v1.tunnel_pb2 import SetRoutesRequest
from berth_api.v1.tunnel_pb2_grpc import RouteServiceStub
from berth_core.errors import UnavailableError
from berth_ledger import lanes
from berth_ledger.db.database import Ledger
from berth_runtime.service import Service

_MAX_WAITING = 256
_READ_SECONDS = 5.0
_PUSH_SECONDS = 2.0
_UPGRADE_SECONDS = 10.0


class Roster:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.now = lanes.Snapshot(-math.inf, SetRoutesRequest())
        self.certificates: dict[bytes, tuple[str, bytes]] = {}  # The cluster and the chain, by digest.
        self._renewed = asyncio.Event()
        self._ask: Callable[[], None] = lambda: None
        self._waiting = 0

    @contextlib.asynccontextmanager
    async def following(self, ledger: Ledger) -> AsyncIterator[None]:
        async with lanes.following(ledger, self._use) as self._ask:
            yield

    def _use(self, snapshot: lanes.Snapshot) -> None:
        if snapshot.clusters != self.now.clusters:
            from berth_runtime.rpc.issuing import certificate_digest

            known = {chain: digest for digest, (_, chain) in self.certificates.items()}
            self.certificates = {
                known.get(chain) or certificate_digest(chain): (each.cluster, chain)
                for each in snapshot.clusters
                for chain in each.certificates
            }
        self.now = snapshot
        self._service.agents.set_routes(snapshot.routes.routes)
        self._renewed.set()
        self._renewed = asyncio.Event()

    async def after(self, moment: float) -> lanes.Snapshot:
        """Wait for a snapshot that was begun later than this."""
        while self.now.began <= moment:
            await self._renewed.wait()
        return self.now

    async def catch_up(self) -> None:
        """Wait for what another Submit may just have written. However many wait, they share one read."""
        if self._waiting >= _MAX_WAITING:
            raise UnavailableError("too many unknown agents wait to be checked. Try again shortly.")
        self._waiting += 1
        try:
            self._ask()
            async with asyncio.timeout(_READ_SECONDS):
                await self.after(time.monotonic())
        except TimeoutError:
            raise UnavailableError("agents cannot be checked while the ledger is out of reach") from None
        finally:
            self._waiting -= 1

    async def tell_samplers(self) -> None:
        await self._service.discovery.samplers.for_each(self._tell)

    async def _tell(self, address: str) -> None:
        """Every snapshot is sent, changed or not, for the sake of a copy that has started anew."""
        told = -math.inf
        while True:
            snapshot = await self.after(told)
            told = snapshot.began
            if not snapshot.secret_digests:
                continue
            try:
                stub = RouteServiceStub(self._service.channels.to(address))
                await stub.SetRoutes(snapshot.routes, timeout=_PUSH_SECONDS, wait_for_ready=True)
            except grpc.aio.AioRpcError as error:  # The queues already say when a Sampler is out of contact.
                if error.code() is grpc.StatusCode.UNIMPLEMENTED:
                    await asyncio.sleep(_UPGRADE_SECONDS)
