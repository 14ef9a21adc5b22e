"""Streams the output of a job, or of a group's members, from the agents of their runs."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable

import grpc

from berth_api.v1.cluster_agent_pb2 import ReadRunLogRequest
from berth_api.v1.submit_pb2 import ReadLogsRequest, ReadLogsResponse
from berth_core.errors import InputError, UnavailableError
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


class LogReader:
    def __init__(self, store: Store, agents: Agents, request: ReadLogsRequest) -> None:
        self._store = store
        self._agents = agents
        self._request = request

    async def send(self, write: Callable[[ReadLogsResponse], Awaitable[None]]) -> None:
        job_id = parse_id(self._request.id)
        await require_own(self._store, [job_id], "read its output")
        job = await self._store.job(job_id)
        if job.members is not None:
            await self._send_group(job.members.group, write)
            return
        start = self._numbers(self._request.cursor, 2) if self._request.cursor else _START
        async with contextlib.aclosing(self._read_job(job.row.id, start[0], start[1])) as pieces:
            async for data, (run, offset) in pieces:
                await write(ReadLogsResponse(data=data, run=run, cursor=f"{run}.{offset}", job_id=str(job.row.id)))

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
                    async for data, place in pieces:
                        async with writing:
                            places[index] = place
                            cursor = ",".join([str(following), *(f"{i}.{run}.{at}" for i, (run, at) in places.items())])
                            await write(
                                ReadLogsResponse(
                                    data=data, run=place[0], cursor=cursor, job_id=str(job_id), index=index
                                )
                            )
                del places[index]
            await finished.wait()

        await until_first_ends(*(read_members() for _ in range(readers)))

    async def _read_job(
        self, job_id: int, number: int, offset: int, gang_id: int | None = None
    ) -> AsyncGenerator[tuple[bytes, _Place]]:
        """Yield each piece with the place after it. A member that has succeeded may run again until its gang ends."""
        if number < 1:
            raise self._bad_cursor()
        while True:
            seen = await self._store.ledger.read(event_log.latest) if self._request.follow else 0
            gang_has_ended = gang_id and (await self._store.job(gang_id)).row.finished_at is not None
            job = await self._store.job(job_id)
            for run in job.runs[number - 1 :]:
                if run.placed_at is not None or run.ended_at is not None:
                    async with contextlib.aclosing(self._read_run(run, offset)) as pieces:
                        async for data in pieces:
                            offset += len(data)
                            yield data, (number, offset)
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
        follow = self._request.follow and run.ended_at is None
        call = self._agents.stub(run.cluster).ReadRunLog(ReadRunLogRequest(uid=run.uid, offset=offset, follow=follow))
        try:
            async for response in call:
                yield response.data
        except grpc.aio.AioRpcError as error:
            problem = f'cluster "{run.cluster}", which keeps the log, is out of contact ({describe(error)})'
            raise UnavailableError(problem) from None
        finally:
            call.cancel()

    def _numbers(self, text: str, count: int) -> tuple[int, ...]:
        numbers = tuple(number for part in text.split(".") if (number := parse_number(part)) is not None)
        if len(numbers) != count or text.count(".") != count - 1:
            raise self._bad_cursor()
        return numbers

    def _bad_cursor(self) -> InputError:
        cursor = self._request.cursor[:40]
        return InputError(f'"{cursor}" is not a cursor of this log. Pass one from an earlier response, or none.')
