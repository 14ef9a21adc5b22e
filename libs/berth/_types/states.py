"""The states and reasons of a job."""

from enum import StrEnum, auto


class JobState(StrEnum):
    UNKNOWN = auto()  # A state that a newer server has.
    QUEUED = auto()
    COMMITTING = auto()
    PLACED = auto()
    RUNNING = auto()
    SUCCEEDED = auto()
    FAILED = auto()
    CANCELLED = auto()

    @property
    def is_final(self) -> bool:
        return self in (JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED)


class EndReason(StrEnum):
    UNKNOWN = auto()
    COMPLETED = auto()
    FAILED = auto()
    CANCELLED = auto()
    TIME_LIMIT = auto()
    OUT_OF_MEMORY = auto()
    START_FAILED = auto()
    REFUSED = auto()
    RESERVATION_LOST = auto()
    NODE_LOST = auto()
    EVICTED = auto()
    DELETED = auto()
    NOT_BOUND = auto()
    GROUP_FAILED = auto()
    GIVEN_UP = auto()
    PREEMPTED = auto()
    MOVED = auto()
    RESULTS_NOT_STORED = auto()


class WaitReason(StrEnum):
    UNKNOWN = auto()
    IN_LINE = auto()
    NO_ROOM = auto()
    NO_CLUSTER = auto()
    OUT_OF_CONTACT = auto()
    DELAYED = auto()
    PARALLELISM = auto()
    QUOTA = auto()
    POOL_CLOSED = auto()
    ROOM_KEPT = auto()
    DEPENDENCY = auto()
    HELD = auto()


class DependencyKind(StrEnum):
    UNKNOWN = auto()
    SUCCESS = auto()
    FAILURE = auto()
    ANY = auto()
    EACH = auto()
