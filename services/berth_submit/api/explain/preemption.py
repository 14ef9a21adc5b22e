"""Says what preemption does for a job that waits for room which other users' jobs hold."""

from fractions import Fraction

from berth_api.v1 import submit_pb2 as pb
from berth_api.v1.sampler_pb2 import Standing
from berth_core.queue.limits import RANKED_RESOURCES, WHOLE_POOL, dominant_share
from berth_ledger.db.database import Ledger
from berth_ledger.jobs.reads import queue_rows
from berth_ledger.sharing import usage
from berth_runtime.config.schema import Pool


async def say_why_none_is_evicted(
    response: pb.ExplainJobResponse, ledger: Ledger, pool: Pool, owner: str, standing: Standing
) -> None:
    """Add to the answer for a job that would fit once others have left. It names no other user."""
    assert pool.preemption is not None
    shares = (await ledger.read(queue_rows.policy, pool.name)).shares
    by_pool = await ledger.read(usage.of_open_runs, [pool.name])
    if (used := by_pool.get(pool.name)) is None:
        return
    # A user's last running job has the DRU of all that they hold.
    drus = {user: dominant_share(used[user], shares.of(user), pool.dru_mode) for user in used if user != WHOLE_POOL}
    held = drus.pop(owner, Fraction(0))
    if not drus:
        return
    settings, highest = pool.preemption, max(drus.values())
    own = Fraction(standing.dru - standing.past_dru).limit_denominator()  # Preemption leaves past usage out.
    threshold, margin = settings.safe_dru_threshold, settings.min_dru_diff
    resource = RANKED_RESOURCES[pool.dru_mode][0]

    def qualifies(dru: Fraction) -> bool:
        return dru >= Fraction(str(threshold)) and dru - own > Fraction(str(margin))

    def set_share(user: str) -> str:
        return f'"berth share set {user} --pool {pool.name} {resource}=AMOUNT"'

    ask = "Wait for other jobs to end, or ask an administrator to"
    nobody = f"preemption evicts nobody for it, since the highest DRU of another user's job is {float(highest):.2f}"
    if qualifies(max(highest, held)) and standing.place > settings.max_preemption:
        cause = f"preemption looks only at the first {settings.max_preemption:,} jobs of the queue"
        remedy = "Wait for the jobs ahead of it to start, or ask an administrator to raise the pool's maxPreemption."
    elif qualifies(max(highest, held)):
        cause = (
            f"every {settings.interval_seconds:g} s, preemption may evict jobs for it whose DRU is at least "
            f"{threshold:g} and above {float(own) + margin:.2f}, if they may run again and free enough"
        )
        remedy = f"If it does not, ask for less. Or ask an administrator to raise its share with {set_share(owner)}, "
        remedy += "or to lower the pool's safeDruThreshold or minDruDiff."
        response.estimate_note = "Preemption may make room for it at any round. Ask again once room is kept for it."
    elif not highest:
        cause = "preemption evicts nobody for it, since the other users whose jobs run have no share"
        remedy = f"{ask} set shares with {set_share('default')}."
    elif held >= highest:
        cause = f"preemption evicts nobody for it, since no other user holds more of their share than {owner}"
        remedy = response.remedy
    elif highest < Fraction(str(threshold)):
        cause = f"{nobody}, under the safeDruThreshold of {threshold:g}"
        remedy = f"{ask} lower the pool's safeDruThreshold, or the shares with {set_share('default')}."
    else:
        cause = f"{nobody}, which is not above its own {float(own):.2f} by more than the minDruDiff of {margin:g}"
        remedy = f"{ask} lower the pool's minDruDiff, or to raise its share with {set_share(owner)}."
    response.summary += f"; {cause}" + (" (past usage does not count in preemption)" if standing.past_dru else "")
    response.remedy = remedy


def say_victims_are_too_young(response: pb.ExplainJobResponse, pool: Pool, seconds: int) -> None:
    assert pool.preemption is not None
    response.summary += (
        f"; preemption evicts nobody for it for another {seconds:,} s, until the jobs that would make way have run "
        f"for the minRunSeconds of {pool.preemption.min_run_seconds:,.10g}"
    )
    response.remedy = "Wait until then, or ask an administrator to lower the pool's minRunSeconds."
    response.estimate_note = f"Preemption may make room for it in {seconds:,} s, unless jobs end sooner."
