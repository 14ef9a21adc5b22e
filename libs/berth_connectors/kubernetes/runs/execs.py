"""Runs a user's command in the main container of a pod."""

import asyncio
import functools

from berth_api.v1.exec_pb2 import ExecResponse
from berth_connectors.exec.in_container import exec_in_container
from berth_connectors.exec.session import Session, not_running
from berth_connectors.kubernetes.client.api import Api, DeniedError
from berth_connectors.kubernetes.client.exec import STDERR, Exec, NotRunError, exec_in
from berth_connectors.kubernetes.pods.added_containers import own_containers
from berth_connectors.kubernetes.runs.run import Run
from berth_core.errors import RefusedError
from berth_core.model import Phase

_LOOK_AGAIN_SECONDS = 0.2


async def exec_in_pod(api: Api, run: Run | None, session: Session) -> int:
    if run is None:
        raise not_running()
    return await exec_in_container(functools.partial(_exec, api, run), session)


async def _exec(api: Api, run: Run, session: Session) -> int:
    container = await _running_container(run)
    start, tty = session.start, session.has_terminal
    try:
        async with exec_in(api, run.pod, container, start.command, stdin=start.stdin, tty=tty) as command:
            feeding = asyncio.create_task(_feed(command, session))
            try:
                async for stream, data in command.output():
                    await session.send(ExecResponse(stderr=data) if stream == STDERR else ExecResponse(stdout=data))
            finally:
                feeding.cancel()
                await asyncio.gather(feeding, return_exceptions=True)
    except DeniedError as error:
        raise RefusedError("MISSING_RIGHT", str(error)) from None
    except NotRunError as error:
        await session.say(str(error))
        return 127 if "not found" in str(error) or "no such file" in str(error) else 126
    assert command.exit_code is not None
    return command.exit_code


async def _running_container(run: Run) -> str:
    """A pod counts as running once any of its containers is."""
    name = own_containers(run.pod)[0]
    while run.status.phase is Phase.RUNNING:
        state = next((each.state for each in run.pod.status.container_statuses if each.name == name), None)
        if state and state.running:
            return name
        if state and state.terminated:
            break
        await asyncio.sleep(_LOOK_AGAIN_SECONDS)
    raise not_running()


async def _feed(command: Exec, session: Session) -> None:
    if session.has_terminal:
        await command.resize(session.start.terminal.columns, session.start.terminal.rows)
    async for request in session.requests:
        if request.HasField("resize"):
            await command.resize(request.resize.columns, request.resize.rows)
        elif request.close_stdin:
            await (command.write(b"\x04") if session.has_terminal else command.close_stdin())
        else:
            await command.write(request.stdin)
