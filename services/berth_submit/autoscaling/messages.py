"""Puts requests for hosts into words."""

from berth_core.autoscaling.rules import Request
from berth_core.error_text import counted
from berth_ledger import scale_groups
from berth_ledger.db.database import Ledger
from berth_runtime.config.schema import Config
from berth_submit.autoscaling.host_groups import groups_in_force


def describe_failure(group: str, request: Request) -> str:
    return f'the request for {counted(request.hosts, "host")} in the group "{group}" failed ({request.failure})'


async def requests_for(config: Config, ledger: Ledger, job_id: int) -> list[str]:
    """Return what has become of the hosts that were asked for on a job's behalf, oldest first."""
    found = []
    for name, group in groups_in_force(config, await ledger.read(scale_groups.load)).items():
        for request in history.requests if (history := group.history) else ():
            if request.missing and job_id in request.jobs:
                waiting = f'waiting for {counted(request.missing, "host")} to join the group "{name}"'
                found.append((request.at, describe_failure(name, request) if request.failure else waiting))
    return list(dict.fromkeys(text for _, text in sorted(found)))
