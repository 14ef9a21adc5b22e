"""What a Job's podFailurePolicy makes of the end of a run, and when its successPolicy is met."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from typing import NamedTuple

from berth_core.lifecycle.job import FREE, AfterRun, Transition, delay_after
from berth_core.model import EndReason, FailureRule, RunStatus, SuccessRule

_DISRUPTIONS = (EndReason.NODE_LOST, EndReason.EVICTED)
_NO_FAILURE = FREE | {EndReason.COMPLETED, EndReason.CANCELLED, EndReason.GROUP_FAILED, EndReason.RESULTS_NOT_STORED}


class Match(NamedTuple):
    position: int
    action: str

    def __str__(self) -> str:
        return f"podFailurePolicy.rules[{self.position}] ({self.action})"


def first_match(rules: Sequence[FailureRule], reason: EndReason, status: RunStatus) -> Match | None:
    """A run that Berth stopped for its own ends has not failed, whatever it exited with."""
    if reason in _NO_FAILURE:
        return None
    matches = (Match(at, rule.action) for at, rule in enumerate(rules) if _matches(rule, reason, status))
    return next(matches, None)


def _matches(rule: FailureRule, reason: EndReason, status: RunStatus) -> bool:
    if not rule.exit_codes:
        return reason in _DISRUPTIONS
    return any(
        code and rule.container in ("", name) and (code in rule.exit_codes) != rule.not_in
        for name, code in status.failed_containers or [("", status.exit_code or 0)]
    )


def overrule(outcome: AfterRun, match: Match, *, number: int, last: bool) -> AfterRun:
    """Return what follows a failed run in place of `outcome`. `number` is the run's, and `last` as in `after_run`."""
    if match.action in ("FailJob", "FailIndex"):
        return AfterRun(Transition.FAIL, outcome.failures)
    if match.action == "Ignore" and not last:
        # No count of failures grows, so the count of runs has to slow it down.
        return AfterRun(Transition.REQUEUE, outcome.failures - 1, delay_after(number - 1))
    return outcome


def add_successes(rules: Sequence[SuccessRule], tally: Sequence[int], indexes: Collection[int]) -> list[int]:
    """A tally has, for each rule, how many of its indexes have succeeded. It starts empty."""
    earlier = tally or [0] * len(rules)
    return [count + sum(_covers(rule, index) for index in indexes) for rule, count in zip(rules, earlier, strict=True)]


def _covers(rule: SuccessRule, index: int) -> bool:
    before = bisect_right(rule.ranges, index, key=lambda bounds: bounds[0])
    return before > 0 and index <= rule.ranges[before - 1][1]


def why_it_succeeds(rules: Sequence[SuccessRule], tally: Sequence[int]) -> str | None:
    met = (at for at, count in enumerate(tally) if count >= rules[at].count)
    return next((f"it has met successPolicy.rules[{at}]" for at in met), None)
