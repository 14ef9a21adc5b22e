"""How a machine runs its jobs: the settings that a `local` cluster and a worker have in common."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator

from berth_runtime.config.base import FilePath, Section, Text


def parse_port_range(text: str) -> range:
    match = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", text)
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]) < 65536:
        raise ValueError(f'"{text}" is not a range of ports; write FIRST-LAST, such as 31000-31999')
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def _check_port_range(text: str) -> str:
    parse_port_range(text)
    return text


PortRange = Annotated[Text, AfterValidator(_check_port_range)]


class RunnerSettings(Section):
    # From a Berth user, or "*" for all the rest, to a Unix account: NAME, UID or UID:GID.
    # Left empty, every job runs as the user who started Berth.
    users: dict[Text, Text] = {}
    work_dir: FilePath | None = None  # Holds the working folders of jobs that run as those accounts.
    container_engine: Literal["auto", "podman", "docker", "none"] = "auto"
    mps_dir: FilePath | None = None  # The pipes of an MPS daemon, which is then to enforce shares of GPUs.
