"""Keeps a stream open to each agent, down which its nodes' calls to the store come."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable

import grpc

from berth_api.v1.store_relay_pb2 import CallStoreRequest, CallStoreResponse, RelayStoreRequest, RelayStoreResponse
from berth_api.v1.store_relay_pb2_grpc import StoreRelayServiceStub
from berth_core.errors import InputError, RefusedError, UnavailableError
from berth_ledger import identity
from berth_ledger.db.database import Ledger
from berth_runtime.disk import is_disk_full
from berth_runtime.rpc.agents import AgentChannels
from berth_runtime.tasks import Background, keep_running

log = logging.getLogger(__name__)

Answerer = Callable[[str, CallStoreRequest], Awaitable[CallStoreResponse]]

_CALLS_AT_ONCE = 64  # For each cluster. An agent sends more only once it has given up on some.
_REDIAL_SECONDS = 0.2
_UNABLE_SECONDS = 10.0  # An agent that is older, or whose cluster takes no files, has no such stream.
_BROKEN = (grpc.aio.AioRpcError, asyncio.InvalidStateError)


async def relay_store(agents: AgentChannels, ledger: Ledger, answer: Answerer) -> None:
    async def relay(cluster: str, channel: grpc.aio.Channel) -> None:
        places, has_written = asyncio.Semaphore(_CALLS_AT_ONCE), asyncio.Event()

        def noting(cluster: str, call: CallStoreRequest) -> Awaitable[CallStoreResponse]:
            if call.HasField("write"):
                has_written.set()
            return answer(cluster, call)

        async def dial(channel: grpc.aio.Channel) -> None:
            while True:  # The services that place jobs already say when an agent is out of contact.
                able = await serve_agent(cluster, channel, lambda: ledger.read(identity.ledger_id), noting, places)
                await asyncio.sleep(_REDIAL_SECONDS if able else _UNABLE_SECONDS)

        async with asyncio.TaskGroup() as streams:
            what = f"the store's stream to {cluster}"
            streams.create_task(keep_running(what, functools.partial(dial, channel)))
            await has_written.wait()
            for spare in agents.spares_for_files(cluster):  # The agent spreads its calls over all its streams.
                streams.create_task(keep_running(what, functools.partial(dial, spare)))

    await agents.for_each(relay, for_files=True)


async def serve_agent(
    cluster: str,
    channel: grpc.aio.Channel,
    ledger_id: Callable[[], Awaitable[str]],
    answer: Answerer,
    places: asyncio.Semaphore,
) -> bool:
    """Answer the calls of one stream until it ends. Say whether it is worth opening again at once."""
    stream = StoreRelayServiceStub(channel).RelayStore(wait_for_ready=True)
    calls, writing = Background(), asyncio.Lock()

    async def serve(asked: RelayStoreResponse) -> None:
        reply = RelayStoreRequest(id=asked.id, answer=await _answer_or_problem(answer, cluster, asked.call))
        with contextlib.suppress(*_BROKEN):
            async with writing:
                await stream.write(reply)

    try:
        with contextlib.suppress(*_BROKEN):
            async for asked in stream:
                if not asked.id:
                    await stream.write(RelayStoreRequest(ledger_id=await ledger_id()))
                    continue
                await places.acquire()
                calls.start(serve(asked)).add_done_callback(lambda _: places.release())
        return await stream.code() not in (grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.UNAUTHENTICATED)
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        return True  # gRPC's way to say that the stream was cancelled.
    finally:
        stream.cancel()
        await calls.finish(0)


async def _answer_or_problem(answer: Answerer, cluster: str, call: CallStoreRequest) -> CallStoreResponse:
    try:
        return await answer(cluster, call)
    except (InputError, RefusedError, UnavailableError) as error:
        return CallStoreResponse(problem=str(error), refused=not isinstance(error, UnavailableError))
    except Exception as error:
        log.exception("a call to the store for job %d failed", call.job_id)
        if is_disk_full(error):
            return CallStoreResponse(problem="Submit's disk is full. Free some space on it.")
        return CallStoreResponse(problem="Berth met a fault of its own. Submit's log has it.")
