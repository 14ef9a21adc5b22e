"""From the link that `berth get` prints to the trace in a real Jaeger."""

import json
from urllib.parse import urlencode

import psutil
import pytest

import berth
from berth_core.errors import InputError
from berth_runtime.config.loader import load_config
from tests.support.jaeger import Jaeger
from tests.support.kubernetes.programs import CannotRunError
from tests.support.mesh import Mesh, wait_until
from tests.support.simulated import reach, simulated
from tests.support.users import client_with, make_token

SERVICES = {f"berth-{name}" for name in ("submit", "sampler", "decision", "commit", "agent")}
SPANS = {
    "submit",
    "attempt: placed in lab",
    "decision: lab/a",
    *(f"{who}{step} lab" for who in ("", "agent.") for step in ("sample", "reserve", "commit")),
}


@pytest.fixture(scope="module")
def jaeger(tmp_path_factory):
    try:
        jaeger = Jaeger(tmp_path_factory.mktemp("jaeger"))
    except CannotRunError as reason:
        pytest.skip(str(reason))
    with jaeger:
        yield jaeger


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory, jaeger):
    folder = tmp_path_factory.mktemp("traced")
    lab = simulated(folder, "lab", [("a", {"cpu": 4})], labels={"real": "no"})
    clusters = [lab, {"name": "here", "connector": "local", "labels": {"real": "yes"}}]
    with Mesh(folder, {"clusters": clusters, "jaegerUrl": f"{jaeger.url}/"}, jaeger.env) as mesh:
        yield mesh


def spans_with(jaeger, job, names):
    """Wait until Jaeger has spans with these names, and return the tags of all, with their parents, by name."""

    def whole():
        found = jaeger.query(f"traces/{job.trace_id}")
        return found and {span["operationName"] for span in found["data"][0]["spans"]} >= names and found["data"][0]

    spans = wait_until(whole)["spans"]
    name_of = {span["spanID"]: span["operationName"] for span in spans}
    return {
        span["operationName"]: {tag["key"]: tag["value"] for tag in span["tags"]}
        | {"parents": [name_of.get(each["spanID"]) for each in span["references"]]}
        for span in spans
    }


def test_a_remote_users_link_leads_to_a_trace_of_all_five_services(mesh, jaeger, tmp_path):
    assert {each.laddr.ip for each in psutil.Process(jaeger.process.pid).net_connections()} == {"127.0.0.1"}
    token = make_token(mesh, "owner")
    with client_with(mesh, token) as client:
        job = reach(client, client.submit(berth.JobSpec(["work"], cluster_selector="real=no")), "running")
    assert job.trace_url == f"{jaeger.url}/trace/{job.trace_id}"
    remote = {"BERTH_ADDRESS": mesh.address, "BERTH_TOKEN": token, "BERTH_STATE_DIR": str(tmp_path / "none")}
    assert job.trace_url in mesh.cli("get", job.id, env=remote).stdout.split()
    with client_with(mesh, make_token(mesh, "other")) as client:
        assert client.get(job.id).trace_url is None

    spans = spans_with(jaeger, job, SPANS)
    (trace,) = jaeger.query(f"traces/{job.trace_id}")["data"]
    assert {process["serviceName"] for process in trace["processes"].values()} == SERVICES
    parents = [spans[name]["parents"] for name in ("submit", "attempt: placed in lab", "agent.commit lab")]
    assert parents == [[], ["submit"], ["commit lab"]]
    scores = {key: float(value) for key, value in spans["decision: lab/a"].items() if key.startswith("berth.score.")}
    assert "berth.score.rest_of_batch" not in scores
    assert sum(scores.values()) == pytest.approx(json.loads(spans["decision: lab/a"]["berth.scores"])[0], abs=0.1)
    search = urlencode({"service": "berth-submit", "tags": json.dumps({"berth.job.id": job.id})})
    (by_id,) = jaeger.query(f"traces?{search}")["data"]
    assert by_id["traceID"].zfill(32) == job.trace_id


def test_a_run_that_fails_and_its_retry_show_their_transfers_and_ends_and_no_secret(mesh, jaeger, tmp_path):
    client, small = mesh.client(), {"requests": {"cpu": "100m"}, "cluster_selector": "real=yes"}
    (tmp_path / "data").write_text("uploaded")
    source = client.submit(berth.JobSpec(["sh", "-c", "sleep 0.1; echo made > out"], keep=["out"], hold=True, **small))
    script = 'cat data inputs/a/out > out; date > "$BERTH_CHECKPOINT_DIR/at"; test $BERTH_RUN_NUMBER = 2 || exit 3'
    files = {"upload": tmp_path, "inputs": {"a": source}, "keep": ["out"], "checkpoint": True}
    job = client.get(
        client.submit(berth.JobSpec(["sh", "-c", script], env={"KEY": "hunter2"}, retries=1, **files, **small))
    )
    client.release(source)

    failed, completed = "run 1 in here: failed, exit code 3", "run 2 in here: completed"
    transfers = {"fetch upload", "fetch inputs", "fetch checkpoint", "store checkpoint", "store results"}
    spans = spans_with(jaeger, job, {failed, completed, "waits for dependencies", *transfers})
    assert (spans[failed]["error"], spans[failed]["berth.exit_code"]) == (True, "3")
    assert "error" not in spans[completed]
    assert spans.keys() & {"waits for backoff", "waits for its last run to wind up"}  # The second if Submit lags.
    assert (spans["fetch upload"]["parents"], spans["fetch checkpoint"]["parents"]) == ([failed], [completed])
    assert int(spans["fetch upload"]["berth.bytes"]) > len("uploaded")
    assert "hunter2" not in json.dumps(jaeger.query(f"traces/{job.trace_id}"))


def test_a_wait_and_a_run_are_told_whole_though_submit_is_killed_during_them(mesh, jaeger):
    client = mesh.client()
    running, waiting = (
        client.get(client.submit(berth.JobSpec(["work"], requests={"cpu": 4}, cluster_selector="real=no")))
        for _ in range(2)
    )
    reach(client, running.id, "running")
    spans_with(jaeger, waiting, {"attempt: no room"})
    mesh.kill("submit")
    client.cancel(running.id)
    run = reach(client, waiting.id, "running").runs[0]
    spans_with(jaeger, running, {"run 1 in lab: cancelled"})
    spans_with(jaeger, waiting, {"queue"})
    (queue,) = (
        each
        for each in jaeger.query(f"traces/{waiting.trace_id}")["data"][0]["spans"]
        if each["operationName"] == "queue"
    )
    assert queue["startTime"] / 1e6 == pytest.approx(waiting.submit_time.timestamp(), abs=0.001)
    assert (queue["startTime"] + queue["duration"]) / 1e6 == pytest.approx(run.record_time.timestamp(), abs=0.001)


@pytest.mark.parametrize("url", ["jaeger:16686", "javascript:x", "http://a/?b", "http://a b", "http://me:hunter2@a"])
def test_an_address_that_would_make_a_bad_link_is_refused(tmp_path, url):
    (tmp_path / "berth.yaml").write_text(json.dumps({"jaegerUrl": url}))
    with pytest.raises(InputError, match="jaegerUrl: ") as refusal:
        load_config(tmp_path / "berth.yaml")
    assert "hunter2" not in str(refusal.value)
