"""When a group gives up, and what its members' ends make of it."""

from collections.abc import Mapping

from berth_core.lifecycle.job import Transition
from berth_core.model import GroupPolicy, JobState


def why_it_fails(policy: GroupPolicy, failed_runs: int, failed_members: int) -> str | None:
    if policy.max_failed_runs is not None and failed_runs > policy.max_failed_runs:
        return f"more of its runs have failed than its backoffLimit of {policy.max_failed_runs:,}"
    if policy.max_failed_members is not None and failed_members > policy.max_failed_members:
        return f"more of its members have failed than its maxFailedIndexes of {policy.max_failed_members:,}"
    return None


def after_members(policy: GroupPolicy, counts: Mapping[int, int], *, cancelled: bool, gave_up: bool) -> Transition:
    """`counts` has the members by state, once all have finished."""
    succeeded = counts.get(JobState.SUCCEEDED, 0)
    if succeeded == policy.size:
        return Transition.SUCCEED_GROUP
    if cancelled:
        return Transition.CANCEL_GROUP
    if succeeded and policy.one_success_is_enough and not gave_up:
        return Transition.SUCCEED_GROUP
    return Transition.FAIL_GROUP if gave_up or counts.get(JobState.FAILED) else Transition.CANCEL_GROUP
