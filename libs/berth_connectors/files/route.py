"""How a node reaches the store."""

from collections.abc import Awaitable, Callable

from berth_api.v1.store_relay_pb2 import CallStoreRequest, CallStoreResponse
from berth_core.errors import UnavailableError

# Makes one call, and raises UnavailableError if it gets no answer in time. The answer may hold a problem.
StoreRoute = Callable[[CallStoreRequest], Awaitable[CallStoreResponse]]


async def no_store(request: CallStoreRequest) -> CallStoreResponse:
    raise UnavailableError("no Submit service is in contact")
