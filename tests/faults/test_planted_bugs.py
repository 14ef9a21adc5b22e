"""Builds with a planted bug that the checker has to catch."""

import asyncio

from tests.faults import history
from tests.faults.checker import check
from tests.faults.load.traffic import Traffic
from tests.faults.load.workload import order
from tests.faults.rig.fleet import Fleet, until


def judge_sabotage(folder, sabotage, scenario):
    async def record():
        async with Fleet(folder, copies=1, clusters=1, sabotage=sabotage) as fleet, Traffic(fleet) as traffic:
            await scenario(fleet, traffic)
            return await history.gather(fleet, traffic)

    return check(asyncio.run(record()))


def test_the_checker_catches_a_build_that_takes_a_commit_timeout_for_a_conflict(tmp_path):
    async def withhold_the_reply_to_a_start(fleet, traffic):
        with fleet.traps.holding("after-start"):
            await traffic.submit("r", [order("endless")])
            assert await until(lambda: fleet.traps.reached("after-start"), 60)
            await until(lambda: len(history.journal(fleet, "cluster-0")) > 1, 30)

    violations = judge_sabotage(tmp_path, "timeout-is-conflict", withhold_the_reply_to_a_start)
    assert {"two-live-runs", "too-many-starts"} <= violations.keys()


def test_the_checker_catches_a_build_that_acknowledges_before_the_write(tmp_path):
    async def kill_submit_short_of_the_write(fleet, traffic):
        (submit,) = fleet.copies_of("submit")
        with fleet.traps.holding("before-submit"):
            await asyncio.wait_for(traffic.submit("r", [order("brief", seconds=0.05)]), 60)
            submit.process.kill()
            submit.process.wait(30)

    violations = judge_sabotage(tmp_path, "early-acknowledgement", kill_submit_short_of_the_write)
    assert violations["lost"] == ["brief was acknowledged as job 1, and is not there"]
