"""Dials the agent for each command that a user wants to run inside one of this host's runs."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import grpc

from berth_api.v1.exec_pb2 import ExecRequest, ExecResponse
from berth_api.v1.run_exec_pb2 import TakeExecRequest
from berth_api.v1.run_exec_pb2_grpc import HostExecServiceStub
from berth_connectors.exec.session import Session
from berth_connectors.local.runner import ProcessRunner
from berth_core.errors import RefusedError, UnavailableError
from berth_runtime.tasks import until_first_ends
from berth_worker.dialling import Dialler


async def take_exec(dialler: Dialler, runner: ProcessRunner, exec_id: str) -> None:
    async with dialler.channel() as channel:
        call = HostExecServiceStub(channel).TakeExec(metadata=dialler.metadata())

        async def requests() -> AsyncIterator[ExecRequest]:
            async for order in orders:
                yield order.request

        async def send(response: ExecResponse) -> None:
            await call.write(TakeExecRequest(response=response))

        async def run() -> None:
            first = await anext(orders)
            try:
                code = await runner.exec(first.uid, Session(first.request.start, requests(), send))
                await send(ExecResponse(exit_code=code))
            except (RefusedError, UnavailableError) as error:
                await call.write(TakeExecRequest(reason=getattr(error, "reason", "EXEC_FAILED"), problem=str(error)))
            await until_closed()

        async def until_closed() -> None:
            await call.code()

        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError, StopAsyncIteration):
            await call.write(TakeExecRequest(exec_id=exec_id))
            orders = aiter(call)
            await until_first_ends(run(), until_closed())
