"""Reads one run's log: from the store if it has it, and otherwise from the run's agent."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

import grpc

from berth_api.v1.cluster_agent_pb2 import CollectLogsRequest, ReadRunLogRequest
from berth_api.v1.run_logs_pb2 import LogQuery
from berth_core.errors import NotFoundError, RefusedError, UnavailableError
from berth_ledger import stored_logs
from berth_ledger.db.database import Ledger
from berth_ledger.jobs.reads.queries import RunRow
from berth_ledger.stored_logs import StoredLog
from berth_runtime.blobs.interface import Blobs
from berth_runtime.errors import describe
from berth_submit.agents import Agents
from berth_submit.log_relay import LogRelay, Send
from berth_submit.log_sources import HEAD_BYTES, from_agent, from_store
from berth_submit.logs.tail import Tail, find_tail, measure

if TYPE_CHECKING:
    from berth_api.v1.cluster_agent_pb2_grpc import ClusterAgentServiceAsyncStub

T = TypeVar("T")
_SIZE_SECONDS = 5.0


class UnreadableError(Exception):
    """`is_gone` says that a repeat would not help."""

    def __init__(self, problem: str, *, is_gone: bool) -> None:
        super().__init__(problem)
        self.is_gone = is_gone


class RunReader:
    """Serves one client. Its methods raise UnreadableError."""

    def __init__(
        self, ledger: Ledger, agents: Agents, blobs: Blobs, relay: LogRelay, *, waits_for_contact: bool
    ) -> None:
        self._ledger = ledger
        self._agents = agents
        self._blobs = blobs
        self._relay = relay
        self._waits_for_contact = waits_for_contact
        self._in_contact: dict[str, bool] = {}

    async def send(self, run: RunRow, offset: int, send: Send, *, follow: bool) -> None:
        follow = follow and run.ended_at is None

        async def pass_on(data: bytes, end: int) -> None:
            nonlocal offset
            offset = end
            await send(data, end)

        async def ask_agent() -> None:
            async with self._agent_of(run, follow=follow) as agent:
                await self._relay.copy(agent, _request(run, offset, follow=follow), pass_on)

        async def ask_store(log: StoredLog) -> None:
            if log.dropped and offset < HEAD_BYTES + log.dropped:  # Its node may have kept more.
                with contextlib.suppress(UnreadableError):
                    await ask_agent()
            await self._relay.copy_backlog(from_store(self._blobs, log), offset, pass_on)

        await self._either(run, ask_store, ask_agent)

    async def find_tail(self, run: RunRow, lines: int) -> tuple[Tail, int]:
        """Return the log's size too. The caller must hold the relay's `busy`."""

        async def ask_agent() -> tuple[Tail, int]:
            async with self._agent_of(run, follow=False) as agent:
                source, size = from_agent(agent, _request(run, 0, follow=False)), await _size(agent, run.uid)
                size = await measure(self._relay, source) if size is None else size
                return await find_tail(self._relay, source, size, lines), size

        async def ask_store(log: StoredLog) -> tuple[Tail, int]:
            return await find_tail(self._relay, from_store(self._blobs, log), log.size, lines), log.size

        return await self._either(run, ask_store, ask_agent)

    async def _either(
        self, run: RunRow, ask_store: Callable[[StoredLog], Awaitable[T]], ask_agent: Callable[[], Awaitable[T]]
    ) -> T:
        """Each stands in for the other. The log may be stored, and its node leave, while the agent is being read."""
        failures: list[UnreadableError] = []
        if (log := await self._stored(run)) is None:
            try:
                return await ask_agent()
            except UnreadableError as error:
                if (log := await self._stored(run)) is None:
                    raise
                failures.append(error)
        try:
            return await ask_store(log)
        except (RefusedError, UnavailableError) as error:
            failure = UnreadableError(str(error), is_gone=isinstance(error, NotFoundError))
        if not failures:
            try:
                return await ask_agent()
            except UnreadableError as error:
                failures.append(error)
        raise UnreadableError(f"{failures[0]}, and {failure}", is_gone=failures[0].is_gone and failure.is_gone)

    async def _stored(self, run: RunRow) -> StoredLog | None:
        return None if run.ended_at is None else await self._ledger.read(stored_logs.find, run.id)

    @contextlib.asynccontextmanager
    async def _agent_of(self, run: RunRow, *, follow: bool) -> AsyncIterator["ClusterAgentServiceAsyncStub"]:
        keeper = f'it is kept by cluster "{run.cluster}"'
        if run.cluster not in self._agents.clusters:
            raise UnreadableError(f"{keeper}, which is no longer in the configuration", is_gone=True)
        agent = self._agents.stub_for_logs(run.cluster)
        if not self._waits_for_contact and not follow and not await self._is_in_contact(run.cluster):
            raise UnreadableError(f"{keeper}, which is out of contact", is_gone=False)
        try:
            yield agent
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.NOT_FOUND:
                raise UnreadableError(describe(error), is_gone=True) from None
            raise UnreadableError(f"{keeper}, which cannot send it ({describe(error)})", is_gone=False) from None

    async def _is_in_contact(self, cluster: str) -> bool:
        """Ask once, and not for each member of a sweep."""
        if cluster not in self._in_contact:
            self._in_contact[cluster] = await self._agents.answers(cluster)
        return self._in_contact[cluster]


def _request(run: RunRow, offset: int, *, follow: bool) -> ReadRunLogRequest:
    must_exist = run.started_at is not None and run.ended_at is not None
    return ReadRunLogRequest(uid=run.uid, offset=offset, follow=follow, must_exist=must_exist)


async def _size(agent: "ClusterAgentServiceAsyncStub", uid: str) -> int | None:
    """None if the agent or the node does not say. Reading the log then tells the size, or the fault."""
    with contextlib.suppress(grpc.aio.AioRpcError):
        request = CollectLogsRequest(query=LogQuery(uids=[uid]), wait_seconds=_SIZE_SECONDS)
        (found,) = (await agent.CollectLogs(request, timeout=2 * _SIZE_SECONDS)).logs
        if found.HasField("size"):
            return found.size
    return None
