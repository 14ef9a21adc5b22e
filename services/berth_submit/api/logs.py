"""Streams the output of a job, or of a group's members, from the agents of their runs."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable

import grpc

from berth_api.v1.cluster_agent_pb2 import ReadRunLogRequest
from berth_api.v1.submit_pb2 import ReadLogsRequest, ReadLogsResponse
from berth_core.errors import InputError, UnavailableError
from berth_core.lifecycle.job import BEFORE_THE_START
from berth_core.model import EndReason
from berth_ledger.events import event_log
from berth_ledger.jobs.groups import Group
from berth_ledger.jobs.queries import RunRow
from berth_runtime.errors import describe
from berth_runtime.tasks import until_first_ends
from berth_submit.agents import Agents
from berth_submit.api.authorization import require_own
from berth_submit.store import Store, parse_id, parse_number

_MEMBERS_FOLLOWED = 64
_Place = tuple[int, int]  # A run's number, and an offset in its output.
_START = (1, 0)


class _UnreadableError(Exception):
    """`is_gone` says that a repeat would not help."""

    def __init__(self, problem: str, *, is_gone: bool) -> None:
        super().__init__(problem)
        self.is_gone = is_gone


class LogReader:
    def __init__(self, store: Store, agents: Agents, request: ReadLogsRequest) -> None:
        self._store = store
        self._agents = agents
        self._request = request
        self._in_contact: dict[str, bool] = {}

    async def send(self, write: Callable[[ReadLogsResponse], Awaitable[None]]) -> None:
        job_id = parse_id(self._request.id)
        await require_own(self._store, [job_id], "read its output")
        job = await self._store.job(job_id)
        if job.members is not None:
            await self._send_group(job.members.group, write)
            return
        start = self._numbers(self._request.cursor, 2) if self._request.cursor else _START
        async with contextlib.aclosing(self._read_job(job.row.id, start[0], start[1])) as pieces:
            async for piece, (run, offset) in pieces:
                piece.cursor = f"{run}.{offset}"
                await write(piece)

    async def _send_group(self, group: Group, write: Callable[[ReadLogsResponse], Awaitable[None]]) -> None:
        """The cursor is the next member to open, and then the place in each that is open."""
        head, *rest = (self._request.cursor or "0").split(",")
        (following,) = self._numbers(head, 1)
        places = {index: (run, offset) for index, run, offset in (self._numbers(each, 3) for each in rest)}
        if len(places) > _MEMBERS_FOLLOWED or any(index >= group.policy.size for index in places):
            raise self._bad_cursor()
        resumed = sorted(places, reverse=True)
        readers = min(_MEMBERS_FOLLOWED, group.policy.size) if self._request.follow else 1
        # With more members than readers, one that waited for its gang's end would keep the later ones unread.
        gang_id = group.id if group.policy.gang and group.policy.size <= readers else None
        writing, finished = asyncio.Lock(), asyncio.Barrier(readers)

        async def read_members() -> None:
            nonlocal following
            while resumed or following < group.policy.size:
                if resumed:
                    index = resumed.pop()
                else:
                    index, following = following, following + 1
                job_id = group.first_member + index
                reading = self._read_job(job_id, *places.setdefault(index, _START), gang_id)
                async with contextlib.aclosing(reading) as pieces:
                    async for piece, place in pieces:
                        async with writing:
                            places[index], piece.index = place, index
                            others = (f"{i}.{run}.{at}" for i, (run, at) in places.items())
                            piece.cursor = ",".join([str(following), *others])
                            await write(piece)
                del places[index]
            await finished.wait()

        await until_first_ends(*(read_members() for _ in range(readers)))

    async def _read_job(
        self, job_id: int, number: int, offset: int, gang_id: int | None = None
    ) -> AsyncGenerator[tuple[ReadLogsResponse, _Place]]:
        """Yield each piece with the place after it. A member that has succeeded may run again until its gang ends."""
        if number < 1:
            raise self._bad_cursor()
        while True:
            seen = await self._store.ledger.read(event_log.latest) if self._request.follow else 0
            gang_has_ended = gang_id and (await self._store.job(gang_id)).row.finished_at is not None
            job = await self._store.job(job_id)
            for run in job.runs[number - 1 :]:
                if run.placed_at is not None or run.ended_at is not None:
                    try:
                        async with contextlib.aclosing(self._read_run(run, offset)) as pieces:
                            async for data in pieces:
                                offset += len(data)
                                yield ReadLogsResponse(data=data, run=number, job_id=str(job_id)), (number, offset)
                    except _UnreadableError as error:
                        if not self._passes_over(run, error):
                            raise UnavailableError(f"the output of job {job_id} cannot be read: {error}") from None
                        if run.end_reason not in BEFORE_THE_START:
                            place = (number, offset) if run.ended_at is None else (number + 1, 0)
                            yield _note(job_id, number, offset, str(error)), place
                if run.ended_at is None:
                    break
                number, offset = number + 1, 0
            if not self._request.follow:
                return
            if job.row.finished_at is None:
                await self._store.feed.change_to(job_id, seen)
            elif gang_id is None or gang_has_ended:
                return
            else:
                await self._store.feed.change_to(gang_id, seen)

    async def _read_run(self, run: RunRow, offset: int) -> AsyncGenerator[bytes]:
        keeper = f'it is kept by cluster "{run.cluster}"'
        if run.cluster not in self._agents.clusters:
            raise _UnreadableError(f"{keeper}, which is no longer in the configuration", is_gone=True)
        agent, follow = self._agents.stub(run.cluster), self._request.follow and run.ended_at is None
        if self._request.skip_unreadable and not follow and not await self._is_in_contact(run.cluster):
            raise _UnreadableError(f"{keeper}, which is out of contact", is_gone=False)
        call = agent.ReadRunLog(ReadRunLogRequest(uid=run.uid, offset=offset, follow=follow))
        try:
            async for response in call:
                yield response.data
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.NOT_FOUND:
                raise _UnreadableError(describe(error), is_gone=True) from None
            raise _UnreadableError(f"{keeper}, which cannot send it ({describe(error)})", is_gone=False) from None
        finally:
            call.cancel()

    async def _is_in_contact(self, cluster: str) -> bool:
        """Ask once, and not for each member of a sweep."""
        if cluster not in self._in_contact:
            self._in_contact[cluster] = await self._agents.answers(cluster)
        return self._in_contact[cluster]

    def _passes_over(self, run: RunRow, error: _UnreadableError) -> bool:
        """Whether to go on after a note. An error would hide all later runs, but it makes the client try again."""
        if run.ended_at is None:
            return self._request.skip_unreadable and not self._request.follow
        never_answers = error.is_gone or run.end_reason == EndReason.GIVEN_UP
        return self._request.skip_unreadable or never_answers or run.end_reason in BEFORE_THE_START

    def _numbers(self, text: str, count: int) -> tuple[int, ...]:
        numbers = tuple(number for part in text.split(".") if (number := parse_number(part)) is not None)
        if len(numbers) != count or text.count(".") != count - 1:
            raise self._bad_cursor()
        return numbers

    def _bad_cursor(self) -> InputError:
        cursor = self._request.cursor[:40]
        return InputError(f'"{cursor}" is not a cursor of this log. Pass one from an earlier response, or none.')


def _note(job_id: int, number: int, offset: int, problem: str) -> ReadLogsResponse:
    """The note is in `data` too, for the clients that do not know of `problem`."""
    start = "\n[berth: the rest of this run's output" if offset else "[berth: this run's output"
    data = f"{start} cannot be read: {problem}]\n".encode()
    return ReadLogsResponse(data=data, run=number, job_id=str(job_id), problem=problem)
