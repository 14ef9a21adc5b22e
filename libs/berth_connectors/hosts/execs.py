"""Commands in the runs of hosts. The agent names a session on the host's stream, and the worker dials back for it."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from typing import NamedTuple

from berth_api.v1.exec_pb2 import ExecRequest
from berth_api.v1.offers_pb2 import JoinResponse
from berth_api.v1.run_exec_pb2 import TakeExecRequest, TakeExecResponse
from berth_connectors.exec.session import Session
from berth_connectors.hosts.credentials import Credentials
from berth_connectors.hosts.link import Link
from berth_core.errors import NotFoundError, RefusedError, UnavailableError
from berth_runtime.server.interceptor import Context
from berth_runtime.tasks import until_first_ends

_DIAL_SECONDS = 15.0


class _Call(NamedTuple):
    answers: AsyncIterator[TakeExecRequest]
    context: Context
    finished: asyncio.Event


class HostExecs:
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._awaited: dict[str, tuple[str, asyncio.Future[_Call]]] = {}  # Each with its host.

    async def TakeExec(self, requests: AsyncIterator[TakeExecRequest], context: Context) -> None:
        call = _Call(aiter(requests), context, asyncio.Event())
        first = await anext(call.answers, TakeExecRequest())
        host, awaited = self._awaited.get(first.exec_id, ("", None))
        if awaited is None or awaited.done():
            raise NotFoundError("NO_SUCH_EXEC", "its client has left")
        self._credentials.require_host(host)
        awaited.set_result(call)
        await call.finished.wait()

    async def exec(self, link: Link, uid: str, session: Session) -> int:
        exec_id = secrets.token_hex(16)
        awaited: asyncio.Future[_Call] = asyncio.get_running_loop().create_future()
        self._awaited[exec_id] = link.name, awaited
        exit_code = 0

        async def converse() -> None:
            nonlocal exit_code
            exit_code = await _converse(awaited.result(), link.name, uid, session)

        async def until_dropped() -> None:  # The command has a connection of its own, which a revoked host could keep.
            await link.closed.wait()
            raise UnavailableError(f'the connection to the host "{link.name}" was lost')

        try:
            link.send(JoinResponse(exec_ids=[exec_id]))
            if not (await asyncio.wait([awaited], timeout=_DIAL_SECONDS))[0]:
                raise UnavailableError(f'the host "{link.name}" did not answer within {_DIAL_SECONDS:g} s')
            await until_first_ends(converse(), until_dropped())
            return exit_code
        finally:
            self._awaited.pop(exec_id, None)
            if awaited.done():
                awaited.result().finished.set()


async def _converse(call: _Call, host: str, uid: str, session: Session) -> int:
    async def speak() -> None:
        await call.context.write(TakeExecResponse(uid=uid, request=ExecRequest(start=session.start)))
        async for request in session.requests:
            await call.context.write(TakeExecResponse(request=request))

    speaking = asyncio.create_task(speak())
    try:
        async for answer in call.answers:
            if answer.reason:
                raise RefusedError(answer.reason, answer.problem)
            if answer.problem:  # No refusal, since the command may have run.
                raise UnavailableError(answer.problem)
            if answer.response.HasField("exit_code"):
                return answer.response.exit_code
            await session.send(answer.response)
        raise UnavailableError(f'the connection to the host "{host}" was lost')
    finally:
        speaking.cancel()
        await asyncio.gather(speaking, return_exceptions=True)
