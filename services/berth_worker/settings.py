"""What a worker is told on its command line."""

from dataclasses import dataclass
from pathlib import Path

from berth_runtime.config.runner import RunnerSettings
from berth_runtime.rpc.join_tokens import JoinToken


@dataclass(frozen=True, kw_only=True)
class Contact:
    """How to reach the agent."""

    address: str
    address_file: Path | None  # Under `berth up`, where the agent says if it has moved.
    token_file: Path  # Of the cluster's worker token, or of the join token.
    ca_file: Path | None
    allow_unencrypted: bool
    join_token: JoinToken | None = None


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    contact: Contact
    name: str
    folder: Path
    runner: RunnerSettings
    secrets: tuple[Path, ...]  # What no job may read.
    vm_id: str
    address: str  # Empty for the one by which this machine reaches the agent.
    attributes: dict[str, str]
    capacity: dict[str, str]
    ports: range
