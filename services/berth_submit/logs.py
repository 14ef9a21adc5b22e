"""Streams a job's output from the agents of its runs."""

from collections.abc import AsyncIterator

import grpc

from berth_api.v1.cluster_agent_pb2 import ReadRunLogRequest
from berth_api.v1.submit_pb2 import ReadLogsRequest, ReadLogsResponse
from berth_core.errors import InputError, UnavailableError
from berth_ledger import events
from berth_ledger.queries import RunRow
from berth_runtime.failures import describe
from berth_submit.fleet import Fleet
from berth_submit.store import Store, parse_id, parse_number


async def read_logs(store: Store, fleet: Fleet, request: ReadLogsRequest) -> AsyncIterator[ReadLogsResponse]:
    job_id = parse_id(request.id)
    number, offset = _parse_cursor(request.cursor)
    while True:
        seen = await store.ledger.read(events.latest)
        job = await store.job(job_id)
        for run in job.runs[number - 1 :]:
            if run.placed_at is not None or run.ended_at is not None:
                async for data in _read_run(fleet, run, offset, request.follow and run.ended_at is None):
                    offset += len(data)
                    yield ReadLogsResponse(data=data, run=number, cursor=f"{number}.{offset}")
            if run.ended_at is None:
                break
            number, offset = number + 1, 0
        if not request.follow or job.row.finished_at is not None:
            return
        while True:
            found = await store.feed.after(seen)
            seen = found[-1].id
            if any(job_id in event.job_ids for event in found):
                break


async def _read_run(fleet: Fleet, run: RunRow, offset: int, follow: bool) -> AsyncIterator[bytes]:
    call = fleet.agent(run.cluster).ReadRunLog(ReadRunLogRequest(uid=run.uid, offset=offset, follow=follow))
    try:
        async for response in call:
            yield response.data
    except grpc.aio.AioRpcError as error:
        raise UnavailableError(
            f'cluster "{run.cluster}", which keeps the log, is out of contact ({describe(error)})'
        ) from None
    finally:
        call.cancel()


def _parse_cursor(cursor: str) -> tuple[int, int]:
    number, _, offset = (cursor or "1.0").partition(".")
    parsed = parse_number(number), parse_number(offset)
    if not parsed[0] or parsed[1] is None:
        raise InputError(f'"{cursor[:40]}" is not a cursor of a log. Pass one from an earlier response, or none.')
    return parsed[0], parsed[1]
