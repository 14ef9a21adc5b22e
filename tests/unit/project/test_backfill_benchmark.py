import math

import pytest

from tests.benchmarks.backfill import easy, estimates, logs
from tests.benchmarks.backfill.checker import Run, checked_waits
from tests.benchmarks.backfill.logs import Job
from tests.benchmarks.figures import WrongResultError

JOBS = [Job("1", 0, 100, 2, 200, 1), Job("2", 10, 5, 1, math.inf, 2)]
FIRST, SECOND = Run("1", "a", 0, 100), Run("2", "a", 100, 105)


def test_the_checker_measures_a_sound_schedule():
    assert checked_waits(JOBS, [FIRST, SECOND], {"a": 2}) == ((1 + 9.5) / 2, 45, 90, [0, 90])


@pytest.mark.parametrize(
    ("runs", "fault"),
    [
        ([FIRST], "has 0 runs"),
        ([FIRST, SECOND, Run("2", "a", 200, 205)], "has 2 runs"),
        ([FIRST, SECOND, Run("3", "a", 200, 205)], "no job 3"),
        ([FIRST, Run("2", "c", 100, 105)], "no node c"),
        ([FIRST, Run("2", "a", 99, 104)], "overbooked at 99"),
        ([FIRST, Run("2", "b", 9, 14)], "before its arrival"),
        ([FIRST, Run("2", "a", 100, 104)], "ran for 4 s"),
        ([Run("1", "a", 0, 200), Run("2", "b", 100, 105)], "ran for 200 s"),
    ],
)
def test_the_checker_finds_a_planted_fault(runs, fault):
    with pytest.raises(WrongResultError, match=fault):
        checked_waits(JOBS, runs, {"a": 2, "b": 2})


@pytest.mark.parametrize(
    ("member", "fault"),
    [([], "has 1 runs, not 2"), ([FIRST], "overbooked"), ([Run("1", "b", 1, 101)], "did not start together")],
)
def test_the_checker_finds_a_planted_fault_in_a_gang(member, fault):
    nodes = {"a": 1, "b": 1}
    assert checked_waits(JOBS, [FIRST, Run("1", "b", 0, 100), SECOND], nodes, gangs=True).longest == 90
    with pytest.raises(WrongResultError, match=fault):
        checked_waits(JOBS, [FIRST, *member, SECOND], nodes, gangs=True)


@pytest.mark.parametrize(
    ("running_limit", "cpus", "limit", "start"),
    [(100, 2, 98, 2), (100, 2, 99, 60), (100, 1, math.inf, 2), (math.inf, 1, math.inf, 50), (math.inf, 2, 999, 2)],
)
def test_easy_lets_a_job_pass_only_if_the_first_keeps_its_promised_start(running_limit, cpus, limit, start):
    jobs = [Job("runs", 0, 50, 2, running_limit, 1), Job("first", 1, 10, 3, 10, 1), Job("late", 2, 5, cpus, limit, 1)]
    assert easy.schedule(jobs, 4) == {"runs": 0, "first": 50, "late": start}


def test_a_log_reads_back_as_it_was_written(tmp_path):
    jobs = [*JOBS, Job("3", 28_000_000.125, 0.001, 100, 1, 3)]
    assert logs.read_log(logs.write_log(tmp_path / "log.swf", jobs)) == jobs


def test_estimates_are_judged_without_sight_of_run_times(tmp_path, monkeypatch):
    """The second job waits 90 s, and is told 190 s by the first one's limit."""
    monkeypatch.setattr(logs, "kth_jobs", lambda _: [Job("1", 0, 100, 100, 200, 1), Job("2", 10, 5, 1, 9, 2)])
    values = [figure.value for figure in estimates.run(tmp_path, 0)]
    assert values[:8] == pytest.approx([1, 100, 90, 100, 100, 1000 / 9, 1000 / 9, 100])
    assert values[8:] == [1, 100, 90, 0, 0, 0, 0, 100]
