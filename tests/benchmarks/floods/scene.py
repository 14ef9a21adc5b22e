"""The mesh that is flooded, and what a flood is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import grpc

from berth_api.v1.job_pb2 import JobSpec, JobTemplate
from berth_runtime.rpc.channel_options import CLIENT_OPTIONS
from tests.benchmarks.figures import Figure

SIMULATED_POOL, LOCAL_POOL = "main", "here"  # The first is the default. The second runs real commands.
NODES, NODE_CPUS = 100, 128
FILLER_CPUS = 100  # Leaves room on every node for lone jobs, and none for those that wait.
WAITING_CPUS = 64
QUEUED, QUEUE_OWNER = 300_000, "backlog"


@dataclass(frozen=True)
class Caller:
    """A user with a token of their own, and no other rights. It can be sent to another process."""

    user: str
    address: str
    token: str

    @property
    def options(self) -> dict[str, Any]:
        """The keywords for a call."""
        return {"metadata": (("authorization", f"Bearer {self.token}"),), "timeout": 120}

    def channel(self) -> grpc.Channel:
        return grpc.insecure_channel(self.address, CLIENT_OPTIONS)


class Flood(NamedTuple):
    """Both functions must be a module's own, since `pour` runs in another process.

    `prepare(caller)` runs once, before any timing, and its result is sent to each `pour`.
    `pour(caller, prepared, going)` repeats its calls while `going()` is true, and calls that first when the load is
    on. It checks the answers, raising WrongResultError, and returns figures of its own.
    """

    name: str
    user: str
    pour: Callable[[Caller, Any, Callable[[], bool]], list[Figure]]
    prepare: Callable[[Caller], Any] | None = None
    other_user: str = ""  # If it is set, `pour` gets a Caller for this user in place of what `prepare` gives.


def job(cpus: int | str, **labels: str) -> JobSpec:
    return JobSpec(template=JobTemplate(command=["work"], requests={"cpu": str(cpus)}, labels=labels))
