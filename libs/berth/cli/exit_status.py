"""What a command exits with. Scripts rely on these; docs/reference/cli.md lists them."""

from enum import IntEnum


class ExitStatus(IntEnum):
    OK = 0
    ERROR = 1
    USAGE = 2
    JOB_FAILED = 3
    JOB_CANCELLED = 4
    TIMED_OUT = 124
    INTERRUPTED = 130
