"""Admits a command into a running job, and passes its streams between the client and the run's agent."""

import asyncio
import logging
import re
from collections import Counter

import grpc
from google.protobuf.message import DecodeError

from berth_api.v1.exec_pb2 import ExecRequest, ExecStart, TerminalSize
from berth_api.v1.run_exec_pb2 import ExecInRunRequest
from berth_api.v1.run_exec_pb2_grpc import RunExecServiceStub
from berth_core.errors import InputError, RefusedError, UnavailableError
from berth_core.model import JobState
from berth_ledger.jobs import audit_entries
from berth_ledger.jobs.reads.queries import RunRow
from berth_runtime.errors import CallError, describe
from berth_runtime.rpc.identity import caller
from berth_runtime.server.grpc_server import Context
from berth_runtime.tasks import until_first_ends
from berth_runtime.telemetry.logs import about
from berth_submit.agents import Agents
from berth_submit.api.authorization import require_own
from berth_submit.authors import at_agent, author
from berth_submit.store import Store, parse_id

log = logging.getLogger(__name__)

MAX_SESSIONS_PER_USER = 32
_MAX_BYTES = 2**16  # Of a command, and of a piece of input.
_MAX_SIDE = 2**16 - 1
_TERM = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+-]{0,63}")


class ExecServicer:
    def __init__(self, store: Store, agents: Agents) -> None:
        self._store = store
        self._agents = agents
        self._sessions: Counter[str] = Counter()

    async def Exec(self, request: ExecRequest, context: Context) -> None:
        start, who, by = _checked(request), caller.get(), author(request.start.reason)
        start.ClearField("reason")  # The agent has no need of it.
        if self._sessions[who.limited_as] >= MAX_SESSIONS_PER_USER:
            message = (
                f"{who.limited_as} has {MAX_SESSIONS_PER_USER} commands open in jobs, which is the limit. End some."
            )
            raise CallError(grpc.StatusCode.RESOURCE_EXHAUSTED, "TOO_MANY_EXECS", message)
        self._sessions[who.limited_as] += 1
        try:
            job_id = parse_id(start.id)
            owner = (await require_own(self._store, [job_id], "run a command in it"))[job_id]
            run = await self._live_run(job_id)
            # The arguments may hold secrets.
            program = repr(start.command[0][:200]) if start.command else "the job's own command"
            log.info("%s runs %s in job %d, with token %s", who.name, program, job_id, who.token, extra=about(job_id))
            if not await self._agents.answers(run.cluster):
                raise UnavailableError(f'job {job_id} is in cluster "{run.cluster}", which is out of contact')
            after = {}  # Beginning one's own interactive job is part of running it.
            if start.command or audit_entries.is_due(by, owner):
                word = re.split(r"[\s=]", start.command[0])[0][:200] if start.command else ""
                after = {"program": word, "node": f"{run.cluster}/{run.node}"}
            async with at_agent(self._store.ledger, by, "job.exec", f"{owner}/{job_id}", {}, after, _never_began):
                await self._relay(job_id, run, start, context)
        finally:
            self._sessions -= Counter([who.limited_as])

    async def _live_run(self, job_id: int) -> RunRow:
        job = await self._store.job(job_id)
        if job.members is not None:
            example = f'such as {job.members.group.first_member}; "berth list --group {job_id}" shows them'
            raise RefusedError("IS_A_GROUP", f"{job_id} is a group. Name one of its members, {example}.")
        if job.row.state != JobState.RUNNING:
            state = JobState(job.row.state).name.lower()
            if job.row.finished_at is not None:
                raise RefusedError("NOT_RUNNING", f"job {job_id} has ended ({state}), so nothing can run in it.")
            advice = f'Wait until it runs; "berth why {job_id}" says what it waits for.'
            raise RefusedError("NOT_RUNNING", f"job {job_id} is {state}, and not running yet. {advice}")
        return job.runs[-1]

    async def _relay(self, job_id: int, run: RunRow, start: ExecStart, context: Context) -> None:
        call = RunExecServiceStub(self._agents.channel(run.cluster, for_logs=True)).ExecInRun()

        async def speak() -> None:
            message: ExecInRunRequest | None = ExecInRunRequest(uid=run.uid, request=ExecRequest(start=start))
            try:
                while message is not None:
                    await call.write(message)
                    message = await _next_request(context)
            except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
                pass  # The call has ended, and `listen` has yet to hear how.
            await asyncio.Event().wait()

        async def listen() -> None:
            async for answer in answers:
                if answer.problem:
                    raise _explained(job_id, run.cluster, answer.reason, answer.problem)
                await context.write(answer.response)
                if answer.response.HasField("exit_code"):
                    return

        try:
            await anext(answers := aiter(call), None)
            await until_first_ends(speak(), listen())
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.UNIMPLEMENTED:
                problem = f'the agent of cluster "{run.cluster}" is too old. Upgrade it.'
                raise _explained(job_id, run.cluster, "NEEDS_UPGRADE", problem) from None
            raise _explained(job_id, run.cluster, "", describe(error)) from None
        except grpc.aio.InternalError:
            pass  # The client has left in the middle of a write.
        finally:
            call.cancel()


def _never_began(error: Exception) -> bool:
    """Bad input and the end of the job can both come after the command has run."""
    return isinstance(error, RefusedError) and error.reason not in ("", "NOT_RUNNING")


def _checked(request: ExecRequest) -> ExecStart:
    start = request.start
    if not request.HasField("start") or bool(start.command) == start.attach:
        raise InputError("the first request must have start, with either a command or attach.")
    if start.ByteSize() > _MAX_BYTES:
        raise InputError(f"the command takes over {_MAX_BYTES:,} bytes. Send a long script as input.")
    if any("\0" in word for word in start.command) or start.command[:1] == [""]:
        raise InputError("the command holds a NUL character, or its program's name is empty. Mend it.")
    _check_size(start.terminal)
    start.term = start.term if _TERM.fullmatch(start.term) else "xterm"
    return start


def _check_size(size: TerminalSize) -> None:
    if max(size.columns, size.rows) > _MAX_SIDE:
        raise InputError(f"a terminal has up to {_MAX_SIDE:,} columns and rows. Give a smaller size.")


async def _next_request(context: Context) -> ExecInRunRequest | None:
    """The server parses only a call's first request."""
    if not isinstance(data := await context.read(), bytes):
        return None
    try:
        request = ExecRequest.FromString(data)
    except DecodeError:
        raise InputError("a request is not a message of this call's type. Check the client.") from None
    request.DiscardUnknownFields()
    if request.HasField("start") or len(request.stdin) > _MAX_BYTES:
        raise InputError(f"after the start, send only sizes, and input in pieces of up to {_MAX_BYTES:,} bytes.")
    _check_size(request.resize)
    return ExecInRunRequest(request=request)


def _explained(job_id: int, cluster: str, reason: str, problem: str) -> Exception:
    if reason:
        return RefusedError(reason, f"no command can run in job {job_id}: {problem}")
    return UnavailableError(f'the command in job {job_id} of cluster "{cluster}" broke off: {problem}')
