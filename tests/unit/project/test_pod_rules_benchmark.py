"""The checker of the benchmark of rules between pods finds each kind of wrong result."""

import json

import pytest

from tests.benchmarks import pod_rules
from tests.benchmarks.figures import WrongResultError
from tests.benchmarks.pod_rules_checker import check

NODES = [{"name": name, "capacity": {"cpu": "2", "memory": "8Gi", "pods": "9"}, "labels": {}} for name in "abc"]


@pytest.mark.parametrize(
    ("rule", "jobs", "nodes", "fault"),
    [
        ("apart", "012", "aab", "share a"),
        ("prefer apart", "012", "aba", "share a"),
        ("spread", "012", "aab", "skew of 2"),
        ("", "012", "aaa", "overbooked"),
        ("", "011", "abc", "just once"),
    ],
)
def test_the_checker_passes_a_right_journal_and_refuses_a_wrong_one(tmp_path, rule, jobs, nodes, fault):
    pods = {str(member): pod_rules.make_pod(pod_rules.Load("", 1, 3, rule), 0, member) for member in range(3)}

    def judge(jobs, nodes):
        starts = [{"event": "start", "job": int(job), "node": node} for job, node in zip(jobs, nodes, strict=True)]
        (tmp_path / "journal.jsonl").write_text("".join(json.dumps(start) + "\n" for start in starts))
        check(NODES, pods, tmp_path)

    judge("012", "abc")
    with pytest.raises(WrongResultError, match=fault):
        judge(jobs, nodes)
