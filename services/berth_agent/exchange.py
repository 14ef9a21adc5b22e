"""One Exchange stream: calls that come as messages, each answered as soon as it is done."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from berth_api.v1.cluster_agent_pb2 import ExchangeRequest, ExchangeResponse
from berth_core.errors import InputError, UnavailableError
from berth_runtime.server.grpc_server import Context
from berth_runtime.tasks import Background

_DRAIN_SECONDS = 4.0


async def serve_exchange(
    requests: AsyncIterator[ExchangeRequest],
    context: Context,
    answer: Callable[[ExchangeRequest], Awaitable[ExchangeResponse]],
) -> None:
    calls, writing = Background(), asyncio.Lock()

    async def serve(request: ExchangeRequest) -> None:
        response = ExchangeResponse()
        try:
            with contextlib.suppress(InputError, UnavailableError):  # The caller asks again, and is then told why.
                response = await answer(request)
        finally:
            response.id = request.id
            with contextlib.suppress(Exception):  # The caller has gone, and gRPC has no public type for that.
                async with writing:
                    await context.write(response)

    await context.write(ExchangeResponse())
    try:
        async for request in requests:
            calls.start(serve(request))
    finally:
        await calls.finish(_DRAIN_SECONDS)  # An agent that is stopping finishes these, as it does its other calls.
