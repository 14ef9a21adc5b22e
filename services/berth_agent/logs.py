"""The agent's answers about runs' output."""

from collections.abc import AsyncIterator

from berth_api.v1 import cluster_agent_pb2 as pb
from berth_api.v1.run_logs_pb2 import LOG_STATE_MISSING, LogQuery
from berth_connectors.interface import Connector
from berth_core.errors import NotFoundError

_LOOK_SECONDS = 2.0


async def read_run_log(connector: Connector, request: pb.ReadRunLogRequest) -> AsyncIterator[pb.ReadRunLogResponse]:
    is_empty = True
    async for data in connector.read_log(request.uid, request.offset, request.follow):
        is_empty = False
        yield pb.ReadRunLogResponse(data=data)
    if is_empty and request.must_exist:
        (found,) = await connector.collect_logs(LogQuery(uids=[request.uid]), _LOOK_SECONDS)
        if found.state == LOG_STATE_MISSING:
            raise NotFoundError("LOG_IS_GONE", "its cluster does not have it any more")


async def collect_logs(connector: Connector, request: pb.CollectLogsRequest) -> pb.CollectLogsResponse:
    logs = await connector.collect_logs(request.query, request.wait_seconds)
    return pb.CollectLogsResponse(logs=logs, has_output=connector.has_output)
