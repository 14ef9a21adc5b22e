"""What a service is handed when it starts."""

import socket
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from berth_runtime.config.schema import Config
from berth_runtime.doctor.report import Examiner
from berth_runtime.rpc.agents import AgentChannels
from berth_runtime.rpc.channels import Channels
from berth_runtime.rpc.discovery import Discovery
from berth_runtime.rpc.identity import Authenticator
from berth_runtime.state_dir import StateDir
from berth_runtime.telemetry.metrics import Metrics
from berth_runtime.telemetry.tracing import Tracer

if TYPE_CHECKING:
    from berth_runtime.rpc.tls import HeldCredentials


@dataclass(frozen=True)
class Join:
    """Where an agent dials out to."""

    addresses: list[str]
    token_file: Path | None
    roots: bytes | None  # Those of BERTH_CA_FILE, or the system's. None leaves it to those that gRPC carries.
    roots_are_chosen: bool


@dataclass(frozen=True)
class Service:
    name: str
    config: Config
    state: StateDir
    listen: str
    cluster: str  # The one that an agent serves.
    channels: Channels
    peers: Authenticator  # Admits the other services, and no user.
    tracer: Tracer
    discovery: Discovery
    agents: AgentChannels
    counters: Counter[str] = field(default_factory=Counter)
    tls: "HeldCredentials | None" = None
    health_listen: str | None = None  # For probes that have no TLS.
    examiners: list[Examiner] = field(default_factory=list)  # What it checks for `berth doctor`.
    metrics: Metrics = field(default_factory=Metrics)

    @property
    def seat(self) -> str:
        """Only one process at a time can listen here, so it may take over the leases of the one before at once."""
        return f"{socket.gethostname()}/{self.listen}"
