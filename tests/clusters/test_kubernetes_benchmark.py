"""The side-by-side benchmark, at a size that proves only that it works."""

import pytest

from tests.benchmarks.kubernetes import audit, manifests
from tests.benchmarks.kubernetes.comparison import compare
from tests.support.kubernetes.programs import CannotRunError

NODES = {f"node-{number}": (8000, 16384, 2, 110) for number in range(20)}
JOBS = {f"job-{number}": (1500, 1024, number % 2, 1) for number in range(40)}


def test_every_row_places_every_pod(tmp_path):
    try:
        figures = {figure.name: figure.value for figure in compare(tmp_path, NODES, JOBS, peers=True)}
    except CannotRunError as reason:
        pytest.skip(str(reason))
    assert [figures[f"{row}: placed"] for row in ("kube-scheduler", "Berth", "ceiling")] == [len(JOBS)] * 3
    assert figures["Berth against kube-scheduler"] > 0


@pytest.mark.parametrize(
    ("needs", "count", "fault"),
    [
        pytest.param((1500, 1024, 1, 1), 3, "node-0 is overbooked in GPUs", id="overbooked"),
        pytest.param((1000, 1024, 1, 1), 1, "1 pods too many ask for", id="less than the job asked"),
    ],
)
def test_the_audit_finds_a_wrong_placement(needs, count, fault):
    pod = manifests.pod("any", needs)
    pod["spec"]["nodeName"] = "node-0"
    (found,) = audit.find_faults([pod] * count, NODES, JOBS)
    assert found.startswith(fault)
