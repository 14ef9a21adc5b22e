"""The worker's way to the store, through its agent."""

from collections.abc import Callable
from typing import Any

import grpc

from berth_api.v1 import store_relay_pb2 as pb
from berth_api.v1.store_relay_pb2_grpc import HostStoreServiceStub
from berth_core.errors import InputError, UnavailableError
from berth_runtime.errors import describe
from berth_worker.dialling import Dialler

_CALL_SECONDS = 120.0
# A connection of its own, so that no offer or report waits behind a chunk.
_OPTIONS = [("grpc.use_local_subchannel_pool", 1)]


class StoreCalls:
    """It dials when a job first needs it."""

    def __init__(self, dialler: Dialler) -> None:
        self._dialler = dialler
        self._channels: dict[tuple[str, bytes], grpc.aio.Channel] = {}  # An agent's address and authority can change.

    async def close(self) -> None:
        for channel in self._channels.values():
            await channel.close()

    async def call(self, request: pb.CallStoreRequest) -> pb.CallStoreResponse:
        answer: pb.CallStoreResponse = await self._ask(lambda stub: stub.CallStore, request)
        return answer

    async def meet(self, uid: str) -> int:
        answer: pb.MeetGangResponse = await self._ask(lambda stub: stub.MeetGang, pb.MeetGangRequest(uid=uid))
        return answer.missing_count

    async def _ask(self, method: Callable[[Any], Any], request: object) -> Any:
        try:
            if (key := (self._dialler.address(), self._dialler.authorities())) not in self._channels:
                self._channels[key] = self._dialler.channel(_OPTIONS)
            call = method(HostStoreServiceStub(self._channels[key]))
            return await call(request, metadata=self._dialler.metadata(), timeout=_CALL_SECONDS)
        except (grpc.aio.AioRpcError, InputError) as error:
            raise UnavailableError(f"the worker's agent did not pass the call on ({describe(error)})") from None
