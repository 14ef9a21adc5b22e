"""Answers for `Connector.collect_logs`."""

import os

from berth_api.v1 import run_logs_pb2 as pb

AWAY = pb.RunLog(state=pb.LOG_STATE_AWAY)
MISSING = pb.RunLog(state=pb.LOG_STATE_MISSING)


def look_at(path: str, most_bytes: int, *, is_growing: bool) -> pb.RunLog:
    """This blocks. An empty or a large log is not even opened."""
    state = pb.LOG_STATE_GROWING if is_growing else pb.LOG_STATE_COMPLETE
    try:
        size = os.stat(path).st_size
        if not 0 < size <= most_bytes:
            return pb.RunLog(state=state, size=size)
        with open(path, "rb") as file:
            data = file.read(size)
    except FileNotFoundError:
        return pb.RunLog(state=state, size=0) if is_growing else MISSING
    except OSError:
        return AWAY
    return pb.RunLog(state=state, size=len(data), data=data)
