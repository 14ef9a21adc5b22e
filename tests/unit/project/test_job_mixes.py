"""The packing benchmark's resampled lists, and its bound."""

import pytest

from tests.benchmarks.job_mixes import Mix, most_gpus_possible, resample
from tests.support.placement_checker import Job, Node

ROWS = [
    {"name": str(number), "was": number, "num_gpu": str(gpus), "gpu_milli": "1000" if gpus else "0"}
    for number, gpus in enumerate([1] * 160 + [0] * 10 + [4] * 5)
]


@pytest.mark.parametrize("order", ["first", "shuffled", "spread"])
def test_a_list_has_the_shares_of_its_mix(order):
    listed = resample(ROWS, Mix(1, order, cpu_only=0.2, multi_gpu=0.5))
    assert [sum(row["num_gpu"] == gpus for row in listed) for gpus in "014"] == [50, 160, 40]
    assert len({row["name"] for row in listed}) == len(listed)
    singles = [row["was"] for row in listed if row["num_gpu"] == "1"]
    assert (singles == sorted(singles)) == (order != "shuffled")
    assert all(row["num_gpu"] != "1" for row in listed[:85]) == (order == "first")


@pytest.mark.parametrize(("large_jobs", "bound"), [(1, 12), (3, 12), (0, 4)])
def test_the_bound_leaves_out_the_jobs_that_outnumber_their_nodes(large_jobs, bound):
    nodes = [Node((cpus, 1, 8, 110), "") for cpus in (96, 96, 96, 128)]
    jobs = [Job((120, 1, 8, 1), frozenset())] * large_jobs + [Job((4, 1, 1, 1), frozenset())] * 4
    assert most_gpus_possible(nodes, jobs) == bound
