"""Runs users' commands inside runs, and stops an interactive run that nobody attends."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator

import grpc

from berth_agent.runs import Runs
from berth_api.v1.exec_pb2 import ExecResponse
from berth_api.v1.run_exec_pb2 import ExecInRunRequest, ExecInRunResponse
from berth_connectors.exec import interactive
from berth_connectors.exec.session import NOT_RUNNING, Session, not_running
from berth_connectors.interface import Connector
from berth_core.errors import RefusedError, UnavailableError
from berth_core.model import Phase
from berth_runtime.config.schema import ClusterSettings
from berth_runtime.server.grpc_server import Context
from berth_runtime.tasks import Background, wait_for_event

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 60.0
_ROUND_SECONDS = 1.0


class ExecServicer:
    def __init__(self, settings: ClusterSettings, runs: Runs, connector: Connector, background: Background) -> None:
        self._settings = settings
        self._runs = runs
        self._connector = connector
        self._background = background
        self._attached: set[str] = set()
        self._abandoned = asyncio.Event()

    async def ExecInRun(self, requests: AsyncIterator[ExecInRunRequest], context: Context) -> None:
        with contextlib.suppress(grpc.aio.InternalError):  # The caller has left in the middle of a write.
            await context.write(ExecInRunResponse())
            try:
                last = ExecInRunResponse(response=ExecResponse(exit_code=await self._run(requests, context)))
            except (RefusedError, UnavailableError) as error:
                last = ExecInRunResponse(reason=getattr(error, "reason", ""), problem=str(error))
            await context.write(last)

    async def _run(self, requests: AsyncIterator[ExecInRunRequest], context: Context) -> int:
        async def send(response: ExecResponse) -> None:
            await context.write(ExecInRunResponse(response=response))

        if not self._settings.allow_exec:
            problem = f'cluster "{self._settings.name}" has turned that off. An operator can set allowExec there.'
            raise RefusedError("EXEC_IS_OFF", problem)
        messages = aiter(requests)
        first = await anext(messages, ExecInRunRequest())
        if self._runs.phase_of(first.uid) is not Phase.RUNNING:
            raise not_running()
        session = Session(first.request.start, (each.request async for each in messages), send)
        run = self._attach if session.start.attach else self._connector.exec
        return await run(first.uid, session)

    async def stop_unattended(self) -> None:
        """A run that an earlier agent left gets the whole time again, since its client may still be on its way."""
        waiting_since: dict[str, float] = {}
        causes = self._runs.interactive
        while True:
            await wait_for_event(self._abandoned, _ROUND_SECONDS)
            now = time.monotonic()
            self._attached &= causes.keys()
            running = [uid for uid in causes if self._runs.phase_of(uid) is Phase.RUNNING]
            waiting_since = {uid: waiting_since.get(uid, now) for uid in running if uid not in self._attached}
            for uid, since in waiting_since.items():
                if now - since >= PATIENCE_SECONDS:
                    self._abandon(uid, f"it had no client for {PATIENCE_SECONDS:g} s")
            if unwanted := [uid for uid in running if causes[uid]]:
                await self._runs.act(self._connector.stop, unwanted)

    async def _attach(self, uid: str, session: Session) -> int:
        if uid not in self._runs.interactive:
            raise RefusedError("NOT_INTERACTIVE", "it is not interactive. Name a command to run.")
        if uid in self._attached or self._runs.interactive[uid]:
            raise RefusedError("ALREADY_ATTACHED", "its own command has been begun. Name another to run.")
        self._attached.add(uid)
        try:
            exit_code = await self._connector.exec(uid, interactive.beginning(session))
        except (RefusedError, UnavailableError) as error:
            self._abandon(uid, f"its client could not reach it: {error}")
            raise
        except BaseException:
            self._abandon(uid, "its client went away")
            raise
        self._background.start(self._finish(uid, exit_code))
        return exit_code

    async def _finish(self, uid: str, exit_code: int) -> None:
        problem = "no answer"
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                while problem := await self._try_to_finish(uid, exit_code):
                    await asyncio.sleep(_ROUND_SECONDS)
        except TimeoutError:
            self._abandon(uid, f"its command exited with {exit_code}, but its node could not be told ({problem})")

    async def _try_to_finish(self, uid: str, exit_code: int) -> str:
        """Return what went wrong. The end that this brings about may cut it short, which the next try shows."""
        try:
            status = await self._connector.exec(uid, interactive.finishing(exit_code))
        except (RefusedError, UnavailableError) as error:
            return "" if getattr(error, "reason", "") == NOT_RUNNING else str(error)
        return f"exit code {status}" if status else ""

    def _abandon(self, uid: str, cause: str) -> None:
        if self._runs.interactive.get(uid) == "":
            log.info("stopping the interactive run %s: %s", uid, cause)
            self._runs.interactive[uid] = f"the interactive job was stopped, as {cause}"
            self._abandoned.set()
