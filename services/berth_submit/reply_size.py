"""Keeps each reply under 4 MiB, which is the most that gRPC's clients take by default."""

from collections.abc import Iterable
from typing import TypeVar

from google.protobuf.message import Message

from berth_api.v1.job_pb2 import Job

Item = TypeVar("Item", bound=Message | str)

_ROOM = 4 * 2**20 - 2**16  # The rest is for a page token and the like.
_FRAMING_BYTES = 6  # An item's tag and length.
_LONGEST_TEXT = 20_000


def fitting(items: Iterable[Item], used: int = 0) -> list[Item]:
    """Return the first items that fit beside `used` bytes. An empty reply takes one, so that paging always advances."""
    kept: list[Item] = []
    for item in items:
        size = _FRAMING_BYTES + (item.ByteSize() if isinstance(item, Message) else len(str(item).encode()))
        if used and used + size > _ROOM:
            break
        kept.append(item)
        used += size
    return kept


def clipped(text: str) -> str:
    """For a sentence that quotes a user's text. Its remedy is at the end, so the middle is cut."""
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} ... {text[-half:]}"


def with_latest_runs(job: Job) -> Job:
    """Drop the oldest runs of a job that is too large, or those of a group's first failure."""
    excess = job.ByteSize() - _ROOM
    if excess > 0:
        runs, dropped = job.runs or job.group.first_failure.runs, 0
        while excess > 0 and dropped < len(runs) - 1:
            excess -= runs[dropped].ByteSize()
            dropped += 1
        del runs[:dropped]
    return job
