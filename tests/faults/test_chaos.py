"""Short chaos runs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.faults import report
from tests.faults.checker import check
from tests.faults.rig import kubernetes
from tests.faults.rig.nemesis import deck
from tests.faults.rules import device_rules, file_rules, pipeline_rules, pod_rules
from tests.faults.rules.facts import Facts


@pytest.mark.timeout(720)
@pytest.mark.parametrize("ledger", ["sqlite", "postgresql"])
def test_every_promise_holds_through_one_fault_of_each_kind(tmp_path, ledger):
    if ledger == "postgresql" and (lack := kubernetes.missing()):
        pytest.skip(lack)
    kinds = deck(postgres=ledger == "postgresql")
    options = f"--seed 1 --faults {len(kinds)} --jobs 600 --ledger {ledger} --patience 90".split()
    options += ["--no-upgrade"] * (ledger == "sqlite")
    command = [sys.executable, "-m", "tests.faults.chaos", *options, "--folder", tmp_path / "run"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        try:
            assert process.wait(700) == 0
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
    if ledger == "postgresql":
        upgrade = report.upgrade_tally(Facts(saved))
        assert all(
            upgrade[what] for what in ("starts on the release", "starts in the mixed fleet", "runs that outlasted it")
        )
    shares = device_rules.tally(Facts(saved))
    assert all(shares[kind] for kind in ("beside another", "in gangs", "with a time limit"))
    assert all(file_rules.tally(Facts(saved))[f"runs that found their {what}"] for what in ("input", "checkpoint"))
    judged = pipeline_rules.tally(Facts(saved))
    assert all(judged[f"started after {kind}"] for kind in pipeline_rules.KINDS)
    assert all(judged[f"ruled out by {kind}"] for kind in ("success", "failure"))
    if ledger == "postgresql":
        pods = pod_rules.tally(Facts(saved))
        assert all(pods[kind] for kind in ("completed", "failed", "cancelled", "in gangs"))
    for row in saved["accounting"]["after retention"]:  # All, since a cluster whose clock jumped has a wider margin.
        row["gpu_hours"] *= 1.002
    assert list(check(saved)) == ["misaccounted"]
