"""A sweep of real processes, judged by the lines that they append to one file."""

import json
from collections import Counter
from itertools import accumulate
from pathlib import Path

import pytest

import berth
from tests.support.mesh import Mesh, wait_until

SIZE, PARALLELISM, LATE = 2000, 20, 1500
FAILING = [index for index in range(SIZE) if index % 97 == 13]
EXAMPLE = Path(__file__).resolve().parents[3] / "examples" / "jobs" / "sweep.yaml"
# The gates hold the sweep at its full width, where one member too many would show.
SCRIPT = f"""
i=$JOB_COMPLETION_INDEX
echo start $i >> record
until [ -e first-gate ]; do sleep 0.1; done
until [ $i -lt {LATE} ] || [ -e second-gate ]; do sleep 0.1; done
echo end $i >> record
[ -e mended ] || [ `expr $i % 97` != 13 ]
"""


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    cluster = {"name": "here", "connector": "local", "capacity": {"cpu": "64", "pods": "200"}}
    with Mesh(tmp_path_factory.mktemp("mesh"), {"clusters": [cluster]}) as mesh:
        yield mesh


def sweep(folder):
    container = {"name": "main", "command": ["sh", "-c", SCRIPT], "workingDir": str(folder)}
    container["resources"] = {"requests": {"cpu": "10m"}}
    spec = {"completions": SIZE, "parallelism": PARALLELISM, "completionMode": "Indexed", "backoffLimitPerIndex": 0}
    spec["template"] = {"spec": {"restartPolicy": "Never", "containers": [container]}}
    return berth.Manifest(json.dumps({"apiVersion": "batch/v1", "kind": "Job", "spec": spec}))


def read(record):
    return [(event, int(index)) for event, index in map(str.split, record.read_text().split("\n")[:-1])]


def indexes(record, wanted):
    return [index for event, index in read(record) if event == wanted]


def counts(job):
    return {state: count for state, count in job.group.counts.items() if count}


@pytest.mark.timeout(600)
def test_each_index_runs_once_within_the_parallelism_and_only_failures_run_again(mesh, tmp_path):
    client, record = mesh.client(), tmp_path / "record"
    record.touch()
    (group,) = client.submit_files(sweep(tmp_path)).ids
    wait_until(lambda: len(read(record)) >= PARALLELISM)
    (tmp_path / "first-gate").touch()
    wait_until(lambda: len(indexes(record, "end")) >= SIZE // 2, timeout=240, interval=0.2)
    mesh.kill("submit")
    # Had the crash lost a slot, the sweep would never be this wide again.
    wait_until(lambda: sum(i >= LATE for i in indexes(record, "start")) >= PARALLELISM, timeout=150, interval=0.2)
    (tmp_path / "second-gate").touch()

    job = client.wait(group, timeout=150)
    assert (job.state, counts(job)) == ("failed", {"succeeded": SIZE - len(FAILING), "failed": len(FAILING)})
    assert job.group.first_failure.index in FAILING
    assert sorted(indexes(record, "start")) == sorted(indexes(record, "end")) == list(range(SIZE))

    (tmp_path / "mended").touch()
    assert mesh.json("retry", group, "--failed")["count"] == len(FAILING)
    job = client.wait(group, timeout=60)
    assert (job.state, counts(job)) == ("succeeded", {"succeeded": SIZE})
    assert Counter(indexes(record, "start")) == Counter([*range(SIZE), *FAILING])
    assert max(accumulate(1 if event == "start" else -1 for event, _ in read(record))) == PARALLELISM


def test_the_example_prints_every_square(mesh):
    client = mesh.client()
    (group,) = client.submit_files(EXAMPLE).ids
    assert client.wait(group, timeout=90).state == "succeeded"
    output = dict.fromkeys(range(100), b"")
    for chunk in client.logs(group):
        output[chunk.index] += chunk.data
    assert output == {index: f"{index} squared is {index**2}\n".encode() for index in range(100)}


def test_a_jobs_rules_follow_real_exit_codes_and_are_named(mesh, tmp_path):
    def submit(script, **spec):
        container = {"name": "main", "command": ["sh", "-c", script], "workingDir": str(tmp_path)}
        spec |= {"template": {"spec": {"containers": [container]}}}
        manifest = berth.Manifest(json.dumps({"apiVersion": "batch/v1", "kind": "Job", "spec": spec}))
        return client.submit_files(manifest).ids[0]

    client = mesh.client()
    rules = [
        {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [7]}},
        {"action": "FailJob", "onExitCodes": {"containerName": "main", "operator": "NotIn", "values": [1]}},
    ]
    fatal = submit("mkdir tried && exit 7; exit 42", podFailurePolicy={"rules": rules})
    wide = {"completions": 3, "parallelism": 3, "completionMode": "Indexed"}
    led = submit("exec sleep ${JOB_COMPLETION_INDEX}000", successPolicy={"rules": [{"succeededIndexes": "0"}]}, **wide)

    job = client.wait(fatal, timeout=60)
    assert (job.state, [run.exit_code for run in job.group.first_failure.runs]) == ("failed", [7, 42])
    assert job.message == "index 0 matched podFailurePolicy.rules[1] (FailJob)"
    job = client.wait(led, timeout=60)
    assert (job.state, counts(job)) == ("succeeded", {"succeeded": 1, "cancelled": 2})
    assert "successPolicy.rules[0]" in mesh.json("why", led)["summary"]
