"""Carries a question about a job's place in the queue to the Submit that ranks its pool, and the answer back."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator

from berth_api.v1.sampler_pb2 import ScheduleResponse, Standing
from berth_runtime.rpc.batch_streams import Outbox

_ANSWER_SECONDS = 2.0


class PositionRelay:
    def __init__(self) -> None:
        self._streams: dict[Outbox[ScheduleResponse], str] = {}
        self._questions: dict[asyncio.Future[Standing], int] = {}

    @contextlib.contextmanager
    def stream(self, pool: str, outbox: Outbox[ScheduleResponse]) -> Iterator[None]:
        self._streams[outbox] = pool
        try:
            yield
        finally:
            del self._streams[outbox]

    async def ask(self, pool: str, job_id: int) -> Standing | None:
        # A Submit that has lost the lease may not have hung up yet. The newest stream is its successor's.
        outbox = next((outbox for outbox, served in reversed(self._streams.items()) if served == pool), None)
        if outbox is None:
            return None
        answer: asyncio.Future[Standing] = asyncio.get_running_loop().create_future()
        self._questions[answer] = job_id
        outbox.next().standings_wanted.append(job_id)
        try:
            return await asyncio.wait_for(answer, _ANSWER_SECONDS)
        except TimeoutError:
            return None
        finally:
            del self._questions[answer]

    def hear(self, positions: Iterable[Standing]) -> None:
        by_job = {position.job_id: position for position in positions}
        for answer, job_id in self._questions.items():
            if job_id in by_job and not answer.done():
                answer.set_result(by_job[job_id])
