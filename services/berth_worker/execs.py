"""Dials the agent for each command that a user wants to run inside one of this host's runs."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import grpc

from berth_api.v1.exec_pb2 import ExecRequest, ExecResponse
from berth_api.v1.run_exec_pb2 import TakeExecRequest, TakeExecResponse
from berth_api.v1.run_exec_pb2_grpc import HostExecServiceStub
from berth_connectors.exec.session import Session
from berth_connectors.local.runner import ProcessRunner
from berth_core.errors import RefusedError, UnavailableError
from berth_runtime.tasks import until_first_ends
from berth_worker.dialling import Dialler


async def take_exec(dialler: Dialler, runner: ProcessRunner, exec_id: str) -> None:
    async with dialler.channel() as channel:
        call = HostExecServiceStub(channel).TakeExec(metadata=dialler.metadata())

        # The command stops reading when it exits, and to cancel a read of the call itself would cancel the call.
        orders: asyncio.Queue[TakeExecResponse] = asyncio.Queue(1)

        async def requests() -> AsyncIterator[ExecRequest]:
            while True:
                yield (await orders.get()).request

        async def listen() -> None:
            async for order in call:
                await orders.put(order)
            await until_closed()

        async def send(response: ExecResponse) -> None:
            await call.write(TakeExecRequest(response=response))

        async def run() -> None:
            first = await orders.get()
            try:
                code = await runner.exec(first.uid, Session(first.request.start, requests(), send))
                await send(ExecResponse(exit_code=code))
            except (RefusedError, UnavailableError) as error:
                await call.write(TakeExecRequest(reason=getattr(error, "reason", ""), problem=str(error)))
            await until_closed()

        async def until_closed() -> None:
            await call.code()

        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await call.write(TakeExecRequest(exec_id=exec_id))
            await until_first_ends(run(), listen(), until_closed())
