"""Streams the output of a job, or of a group's members, run after run."""

import asyncio
import functools
from collections.abc import Awaitable, Callable

from berth_api.v1.job_pb2 import GridValue
from berth_api.v1.submit_pb2 import ReadLogsRequest, ReadLogsResponse
from berth_core.errors import InputError, NotFoundError, UnavailableError
from berth_core.lifecycle.job import BEFORE_THE_START
from berth_core.model import EndReason
from berth_ledger.db.schema import RUNS_PER_JOB
from berth_ledger.events import event_log
from berth_ledger.jobs import groups
from berth_ledger.jobs.groups import Group
from berth_ledger.jobs.reads.queries import RunRow, StoredJob
from berth_runtime.blobs.interface import Blobs
from berth_submit.agents import Agents
from berth_submit.api.authorization import require_own
from berth_submit.authors import note_acting
from berth_submit.log_relay import LogRelay
from berth_submit.logs.run_reader import RunReader, UnreadableError
from berth_submit.store import Store, parse_id, parse_number
from berth_submit.views import write_values

_MEMBERS_FOLLOWED = 64
_Place = tuple[int, int]  # A run's number, and an offset in its output.
_START = (1, 0)
_TAIL = (0, 0)  # Wherever the last lines turn out to begin.
_Emit = Callable[[ReadLogsResponse, _Place], Awaitable[None]]  # Takes a piece, and the place after it.


class LogReader:
    def __init__(self, store: Store, agents: Agents, blobs: Blobs, request: ReadLogsRequest) -> None:
        self._relay = LogRelay(agents.log_relays)
        self._store = store
        self._agents = agents
        self._request = request
        self._runs = RunReader(store.ledger, agents, blobs, self._relay, waits_for_contact=not request.skip_unreadable)
        self._only_run = request.run if request.HasField("run") else None
        self._start = _TAIL if request.HasField("tail") else _START

    async def send(self, write: Callable[[ReadLogsResponse], Awaitable[None]]) -> None:
        with self._agents.log_relays.piece_size.counting_stream():
            await self._send(parse_id(self._request.id), write)

    async def _send(self, job_id: int, write: Callable[[ReadLogsResponse], Awaitable[None]]) -> None:
        await require_own(self._store, [job_id], "read its output")
        await note_acting(self._store.ledger, "job.logs", job_id)
        job = await self._store.job(job_id)
        if self._only_run is not None:
            await self._require_run(job)
        members = job.members
        del job  # It may be large, and a stream may last.
        if members is not None:
            await self._send_group(members.group, write)
            return

        async def emit(piece: ReadLogsResponse, place: _Place) -> None:
            piece.cursor = f"{place[0]}.{place[1]}"
            await write(piece)

        number, offset = self._numbers(self._request.cursor, 2) if self._request.cursor else self._start
        await self._send_job(job_id, (number, offset), emit)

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

        async def emit(index: int, values: list[GridValue], piece: ReadLogsResponse, place: _Place) -> None:
            piece.values.extend(values)
            places[index], piece.index = place, index
            piece.cursor = ",".join([str(following), *(f"{i}.{run}.{at}" for i, (run, at) in places.items())])
            await write(piece)

        async def send_members() -> None:
            nonlocal following
            while resumed or following < group.policy.size:
                if resumed:
                    index = resumed.pop()
                else:
                    index, following = following, following + 1
                start = places.setdefault(index, self._start)
                member = group.first_member + index
                values = write_values(await self._store.job(member)) if group.policy.grid else []
                await self._send_job(member, start, functools.partial(emit, index, values), gang_id)
                del places[index]

        tasks = []
        try:
            for _ in range(readers):
                async with self._relay.busy:  # No more are opened for a client that has stalled.
                    tasks.append(asyncio.create_task(send_members()))
                await asyncio.sleep(0)
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _send_job(self, job_id: int, start: _Place, emit: _Emit, gang_id: int | None = None) -> None:
        """A member that has succeeded may run again until its gang ends."""
        stop = None
        if start == _TAIL == self._start:
            start, stop = await self._find_tail(job_id)
            if self._request.follow:  # After a break, the tail would be found anew, and what came between be lost.
                stop = None
                async with self._relay.busy:
                    await emit(ReadLogsResponse(run=start[0], job_id=str(job_id)), start)
        if start[0] < 1:
            raise self._bad_cursor()
        number, offset = max(start, (self._only_run or 1, 0))

        async def send(data: bytes, end: int) -> None:
            nonlocal offset
            if stop and (number, end) > stop:  # Written since the last lines were counted.
                if (number, offset) >= stop:
                    return
                data, end = data[: stop[1] - end], stop[1]
            offset = end
            await emit(ReadLogsResponse(data=data, run=number, job_id=str(job_id)), (number, offset))

        while True:
            async with self._relay.busy:
                seen = await self._store.ledger.read(event_log.latest) if self._request.follow else 0
                gang_has_ended = gang_id and (await self._store.job(gang_id)).row.finished_at is not None
                job = await self._store.job(job_id)
            for run in job.runs[number - 1 : self._only_run]:
                if run.placed_at is not None or run.ended_at is not None:
                    try:
                        await self._runs.send(run, offset, send, follow=self._request.follow)
                    except UnreadableError as error:
                        self._require_passing(job_id, run, error)
                        if run.end_reason not in BEFORE_THE_START:
                            place = (number, offset) if run.ended_at is None else (number + 1, 0)
                            async with self._relay.busy:
                                await emit(_note(job_id, number, offset, str(error)), place)
                if run.ended_at is None:
                    break
                number, offset = number + 1, 0
            if not self._request.follow or (self._only_run and number > self._only_run):
                return
            if job.row.finished_at is None:
                await self._store.feed.change_to(job_id, seen)
            elif gang_id is None or gang_has_ended:
                return
            else:
                await self._store.feed.change_to(gang_id, seen)

    async def _find_tail(self, job_id: int) -> tuple[_Place, _Place]:
        """Return where the last lines begin and end.

        They are counted back over the runs. One that cannot be read is the first to be sent, for its note.
        """
        lines, place = self._request.tail, (self._only_run or 1, 0)
        async with self._relay.busy:
            job = await self._store.job(job_id)
            stop = (len(job.runs) + 1, 0)
            for run in reversed(job.runs[place[0] - 1 : self._only_run]):
                place = (run.id % RUNS_PER_JOB, 0)
                if run.placed_at is None and run.ended_at is None:
                    stop = place
                else:
                    try:
                        (offset, lines), size = await self._runs.find_tail(run, lines)
                    except UnreadableError as error:
                        if run.end_reason in BEFORE_THE_START:
                            continue
                        self._require_passing(job_id, run, error)
                        break
                    if run.ended_at is None:
                        stop = (place[0], size)
                    place = (place[0], offset)
                if not lines:
                    break
        return place, stop

    async def _require_run(self, job: StoredJob) -> None:
        if job.members is None:
            count, subject = job.row.runs, f"job {job.row.id} has"
        else:
            count = await self._store.ledger.read(groups.most_runs, job.members.group)
            subject = f"the members of group {job.row.id} have"
        if not 1 <= self._request.run <= count:
            has = "not run yet" if not count else "only run 1" if count == 1 else f"runs 1 to {count}"
            raise NotFoundError("NO_SUCH_RUN", f"there is no run {self._request.run}: {subject} {has}.")

    def _require_passing(self, job_id: int, run: RunRow, error: UnreadableError) -> None:
        """Return if it may go on after a note. An error hides all later runs, but it makes the client try again."""
        if run.ended_at is None:
            passes = self._request.skip_unreadable and not self._request.follow
        else:
            never_answers = error.is_gone or run.end_reason == EndReason.GIVEN_UP
            passes = self._request.skip_unreadable or never_answers or run.end_reason in BEFORE_THE_START
        if not passes:
            raise UnavailableError(f"the output of job {job_id} cannot be read: {error}") from None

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
