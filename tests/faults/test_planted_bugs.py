"""The checker's rules against real fleets, each with one bug of tests/support/injected/planted_bugs.py."""

import asyncio

import pytest

from tests.faults import history, scenarios
from tests.faults.checker import RULES, check
from tests.faults.load.traffic import Traffic
from tests.faults.rig.fleet import Fleet
from tests.support.injected.planted_bugs import BUGS

# For each bug: what brings it out, and words of the violation of each rule that has to catch it.
CASES = {
    "timeout_is_a_conflict": (
        scenarios.the_reply_to_a_start_is_withheld,
        {"two-live-runs": "job 1 started as", "too-many-starts": "times with 0 retries"},
    ),
    "acknowledged_before_the_write": (
        scenarios.submit_is_killed_short_of_the_write,
        {"lost": "was acknowledged as job 1, and is not there"},
    ),
    "every_share_gets_the_first_slot": (
        scenarios.two_shares_do_not_fit_one_gpu,
        {"gpu-overfilled": "to 1400 thousandths"},
    ),
    "the_first_share_to_end_frees_the_gpu": (
        scenarios.a_whole_gpu_is_taken_after_one_of_two_shares_ends,
        {"whole-gpu-shared": "GPU 0 of cluster-0/node-0"},
    ),
    "shares_take_no_room": (
        scenarios.every_gpu_is_asked_for_beside_a_share,
        {"wrong-gpus": "needs 4 of its node's 4 GPUs, and got [1, 2, 3, 4]"},
    ),
    "a_cancel_stops_the_whole_cluster": (
        scenarios.one_of_two_jobs_is_cancelled,
        {"ended-by-accident": "of job 2 was stopped with no cause"},
    ),
    "a_share_is_charged_as_a_whole_gpu": (
        scenarios.a_share_runs_to_its_end,
        {"misaccounted": "gpu_hours in cluster-0"},
    ),
    "the_last_job_is_not_waited_for": (
        scenarios.a_job_waits_for_any_end,
        {"started-early": "s before its any condition was met"},
    ),
    "a_cancel_counts_as_success": (
        scenarios.a_job_waits_for_a_success_that_never_comes,
        {"started-early": "though its success condition is ruled out"},
    ),
    "a_failure_is_not_waited_for": (
        scenarios.a_job_waits_for_a_failure_that_never_comes,
        {"waited-in-vain": "was cancelled while its conditions could still be met"},
    ),
    "an_end_releases_nobody": (
        scenarios.a_job_waits_for_any_end,
        {"waited-in-vain": "still waits, though its conditions are met"},
    ),
    "a_met_condition_releases_a_held_job": (
        scenarios.a_held_job_waits_for_another,
        {"started-while-held": "before any client released it"},
    ),
    "held_room_is_lent_for_too_long": (
        scenarios.a_short_job_and_a_long_one_ask_for_held_room,
        {"outstayed-loan": "of job 4 took room held for job 2"},
    ),
    "a_retry_gets_no_checkpoint": (
        scenarios.jobs_on_workers_pass_files_on,
        {"wrong-files": "found the checkpoint '', and not"},
    ),
    "only_whole_clusters_are_cordoned": (
        scenarios.a_job_comes_while_its_node_is_cordoned,
        {"placed-on-cordoned": "on cluster-0/node-0 while that was cordoned"},
    ),
    "a_run_that_is_given_up_never_started": (
        scenarios.the_node_of_an_at_most_once_job_is_given_up,
        {"ran-again": "may run at most once, and started 2 times"},
    ),
    "a_run_that_is_given_up_is_forgotten": (
        scenarios.the_node_of_an_at_most_once_job_is_given_up,
        {"outlived-give-up": "lived on after Berth took it for stopped"},
    ),
}
# Those of release efbe79a. Do not add to them: plant a bug.
RELEASED_RULES = """lost doubled unfinished two-live-runs started-twice too-many-starts overbooked alive-after-cancel
    final-state-changed disagrees left-over miscounted-moves over-quota gang-in-part retry-taken usage-drifted hold-left
    proves-nothing trouble"""


def judge(folder, stories, bug=""):
    async def record():
        whole = not scenarios.NEED_WORKERS.isdisjoint(stories)
        fleet = Fleet(folder, copies=1, clusters=1, nodes=1, whole=whole, sabotage=bug)
        async with fleet, Traffic(fleet) as traffic:
            stage = scenarios.Stage(fleet, traffic)
            for story in stories:
                await asyncio.wait_for(story(stage), scenarios.PATIENCE_SECONDS)
            if not bug:
                await history.wait_for_quiet(fleet, traffic, scenarios.PATIENCE_SECONDS)
            recorded = await history.gather(fleet, traffic) | stage.evidence
            return recorded | {"accounting": {"at the end": await history.accounting(traffic)}}

    violations = check(asyncio.run(record()))
    violations.pop("proves-nothing")  # It asks for the breadth of a whole run.
    return violations


@pytest.mark.parametrize("bug", BUGS)
def test_the_checker_catches_the_planted_bug(tmp_path, bug):
    BUGS[bug].find()  # Here, where a stale name fails at once and by name.
    story, expected = CASES[bug]
    violations = judge(tmp_path, [story], bug)
    for rule, words in expected.items():
        assert any(words in violation for violation in violations.get(rule, ())), violations


def test_no_scenario_breaks_a_rule_without_its_bug(tmp_path):
    assert judge(tmp_path, dict.fromkeys(story for story, _ in CASES.values())) == {}


def test_every_rule_that_the_release_lacked_has_a_planted_bug():
    caught = {rule for bug in BUGS for rule in CASES[bug][1]}
    assert RULES.keys() - set(RELEASED_RULES.split()) - caught == set()
