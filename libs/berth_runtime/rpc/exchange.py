"""The calls that every batch makes of an agent, sent on one open stream, where they cost less than half as much."""

import asyncio
import contextlib
import itertools
import math
import time
from typing import Any

import grpc

from berth_api.v1 import cluster_agent_pb2 as pb
from berth_api.v1.cluster_agent_pb2_grpc import ClusterAgentServiceStub

_REOPEN_SECONDS = 5.0  # An older agent has no such stream.
_BROKEN = (grpc.aio.AioRpcError, asyncio.InvalidStateError)


class _Stream:
    def __init__(self, call: Any) -> None:
        self.call = call
        self.is_open = False
        self.writing = asyncio.Lock()
        self.waiting: dict[int, asyncio.Future[pb.ExchangeResponse]] = {}
        self.reader = asyncio.create_task(self._read())

    async def _read(self) -> None:
        try:
            with contextlib.suppress(*_BROKEN):
                async for response in self.call:
                    self.is_open = True
                    self._answer(response.id, response)
        finally:
            self.is_open = False
            self.call.cancel()
            for number in self.waiting:
                self._answer(number, pb.ExchangeResponse())

    def _answer(self, number: int, response: pb.ExchangeResponse) -> None:
        if (answer := self.waiting.get(number)) and not answer.done():
            answer.set_result(response)


class Exchange:
    """The stream is only a short cut. What it does not answer is asked again as a call of its own, in the time that
    is left, and every error but a timeout is that call's. Each of the calls is safe to repeat.
    """

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._stub = ClusterAgentServiceStub(channel)
        self._stream: _Stream | None = None
        self._opened_at = -math.inf
        self._numbers = itertools.count(1)

    async def sample(self, request: pb.SampleRequest, timeout: float) -> pb.SampleResponse:
        response, left = await self._ask(pb.ExchangeRequest(sample=request), timeout)
        return response.sample if response.HasField("sample") else await self._stub.Sample(request, timeout=left)

    async def reserve(self, request: pb.ReserveRequest, timeout: float) -> pb.ReserveResponse:
        response, left = await self._ask(pb.ExchangeRequest(reserve=request), timeout)
        return response.reserve if response.HasField("reserve") else await self._stub.Reserve(request, timeout=left)

    async def commit(self, request: pb.CommitRequest, timeout: float) -> pb.CommitResponse:
        response, left = await self._ask(pb.ExchangeRequest(commit=request), timeout)
        return response.commit if response.HasField("commit") else await self._stub.Commit(request, timeout=left)

    async def round_trip(self, timeout: float) -> float | None:
        """Return the seconds that the agent takes to answer an empty request, if it does."""
        try:
            response, left = await self._ask(pb.ExchangeRequest(), timeout)
        except grpc.aio.AioRpcError:
            return None
        return timeout - left if response.id else None

    async def _ask(self, request: pb.ExchangeRequest, timeout: float) -> tuple[pb.ExchangeResponse, float]:
        """Return the answer, which may be empty, and the seconds that are left."""
        stream, began, response = self._stream, time.monotonic(), pb.ExchangeResponse()
        if stream is None or not stream.is_open:
            if (stream is None or stream.reader.done()) and began > self._opened_at + _REOPEN_SECONDS:
                self._stream, self._opened_at = _Stream(self._stub.Exchange()), began
            return response, timeout
        request.id = number = next(self._numbers)
        answer = stream.waiting[number] = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(timeout):
                async with stream.writing:
                    await stream.call.write(request)
                response = await answer
        except (TimeoutError, *_BROKEN) as error:
            stream.is_open = False
            stream.reader.cancel()  # An agent that has stalled need not work through what nobody waits for.
            if isinstance(error, TimeoutError):  # gRPC would still send a call that has no time left.
                empty = grpc.aio.Metadata()
                raise grpc.aio.AioRpcError(grpc.StatusCode.DEADLINE_EXCEEDED, empty, empty) from None
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise  # Otherwise it is gRPC's way to say that the stream was cancelled.
        finally:
            del stream.waiting[number]
        return response, max(timeout - (time.monotonic() - began), 0.0)
