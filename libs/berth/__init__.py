"""Berth's Python client. Only the names in `__all__`, `berth.plugins`, `berth.matcher` and `berth.moves` are public."""

from importlib import import_module
from typing import TYPE_CHECKING

from berth._errors import (
    AccessDeniedError,
    BerthError,
    ExecutorError,
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    SubmitUnknownError,
    UnavailableError,
    WaitTimeoutError,
)

if TYPE_CHECKING:
    from berth._async_client import AsyncClient
    from berth._client import Client
    from berth._executor.executor import Executor
    from berth._types import (
        Cancellation,
        CancelResult,
        Change,
        ChangeResult,
        Cluster,
        ContainerDetails,
        Dependency,
        DependencyKind,
        Download,
        EndReason,
        ExecResult,
        Explanation,
        FixedWork,
        Gpu,
        GraphJob,
        Group,
        GroupSpec,
        Job,
        JobDetails,
        JobEvent,
        JobFiles,
        JobGraph,
        JobSpec,
        JobState,
        Limit,
        LimitChange,
        LimitReport,
        LiveUse,
        LogChunk,
        Manifest,
        MeasuredJob,
        MovePlan,
        MoveState,
        Node,
        NodeList,
        NodeRejection,
        PlannedMove,
        PlanState,
        Pool,
        PoolState,
        RecordedUse,
        Run,
        StoreUsage,
        Submission,
        Usage,
        UsageReport,
        WaitReason,
    )

__all__ = [
    "AccessDeniedError",
    "AsyncClient",
    "BerthError",
    "CancelResult",
    "Cancellation",
    "Change",
    "ChangeResult",
    "Client",
    "Cluster",
    "ContainerDetails",
    "Dependency",
    "DependencyKind",
    "Download",
    "EndReason",
    "ExecResult",
    "Executor",
    "ExecutorError",
    "Explanation",
    "FixedWork",
    "Gpu",
    "GraphJob",
    "Group",
    "GroupSpec",
    "InvalidRequestError",
    "Job",
    "JobDetails",
    "JobEvent",
    "JobFiles",
    "JobGraph",
    "JobSpec",
    "JobState",
    "Limit",
    "LimitChange",
    "LimitReport",
    "LiveUse",
    "LogChunk",
    "Manifest",
    "MeasuredJob",
    "MovePlan",
    "MoveState",
    "Node",
    "NodeList",
    "NodeRejection",
    "NotFoundError",
    "OverloadedError",
    "PlanState",
    "PlannedMove",
    "Pool",
    "PoolState",
    "RecordedUse",
    "Run",
    "StoreUsage",
    "Submission",
    "SubmitUnknownError",
    "UnavailableError",
    "Usage",
    "UsageReport",
    "WaitReason",
    "WaitTimeoutError",
]

if not TYPE_CHECKING:
    # The supervisor and the plugins import this package too, and should not pay for gRPC.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'berth' has no attribute {name!r}")
        modules = {"Client": "_client", "AsyncClient": "_async_client", "Executor": "_executor.executor"}
        return getattr(import_module(f"berth.{modules.get(name, '_types')}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
