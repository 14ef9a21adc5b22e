"""Short chaos runs, and builds with a planted bug that the checker has to catch."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.faults import history
from tests.faults.checker import check
from tests.faults.load.traffic import Traffic
from tests.faults.load.workload import order
from tests.faults.rig.fleet import Fleet, until
from tests.faults.rig.nemesis import deck
from tests.faults.rules import device_rules, pipeline_rules
from tests.faults.rules.facts import Facts


@pytest.mark.timeout(420)
@pytest.mark.parametrize("ledger", ["sqlite", "postgresql"])
def test_every_promise_holds_through_one_fault_of_each_kind(tmp_path, ledger):
    kinds = deck(postgres=ledger == "postgresql")
    options = f"--seed 1 --faults {len(kinds)} --jobs 600 --ledger {ledger} --patience 90".split()
    command = [sys.executable, "-m", "tests.faults.chaos", *options, "--folder", tmp_path / "run"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        try:
            assert process.wait(400) == 0
        finally:
            process.terminate()  # A kill would leave its fleet running.
    saved = json.loads((tmp_path / "run" / "history.json").read_text())
    assert check(saved) == {}
    assert {fault["kind"] for fault in saved["faults"]} == set(kinds)
    assert len(saved["jobs"]) >= 600
    assert any(move["state"] == "done" for plan in saved["plans"].values() for move in plan["moves"])
    assert any(entry["reason"] == "completed" for entry in saved["journals"]["hosts"])
    assert {job["state"] for job in saved["jobs"]} == {"succeeded", "failed", "cancelled"}
    assert any(read["state"] == "cancelled" for read in saved["reads"])
    shares = device_rules.tally(Facts(saved))
    assert all(shares[kind] for kind in ("beside another", "in gangs", "with a time limit"))
    judged = pipeline_rules.tally(Facts(saved))
    assert all(judged[f"started after {kind}"] for kind in pipeline_rules.KINDS)
    assert all(judged[f"ruled out by {kind}"] for kind in ("success", "failure"))
    saved["accounting"]["after retention"][0]["gpu_hours"] *= 1.002
    assert list(check(saved)) == ["misaccounted"]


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
