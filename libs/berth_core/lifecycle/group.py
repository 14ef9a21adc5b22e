"""When a group gives up, and what its members' ends make of it."""

from collections.abc import Mapping

from berth_core.model import GroupPolicy, JobState


def why_it_fails(plan: GroupPolicy, failed_runs: int, failed_members: int) -> str | None:
    if plan.max_failed_runs is not None and failed_runs > plan.max_failed_runs:
        return f"more of its runs have failed than its backoffLimit of {plan.max_failed_runs:,}"
    if plan.max_failed_members is not None and failed_members > plan.max_failed_members:
        return f"more of its members have failed than its maxFailedIndexes of {plan.max_failed_members:,}"
    return None


def final_state(plan: GroupPolicy, counts: Mapping[int, int], *, cancelled: bool, gave_up: bool) -> JobState:
    succeeded = counts.get(JobState.SUCCEEDED, 0)
    if succeeded == plan.size:
        return JobState.SUCCEEDED
    if cancelled:
        return JobState.CANCELLED
    if succeeded and plan.one_success_is_enough and not gave_up:
        return JobState.SUCCEEDED
    return JobState.FAILED if gave_up or counts.get(JobState.FAILED) else JobState.CANCELLED
