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
    "attempt",
    "sample",
    "agent.sample",
    "decision",
    "reserve",
    "agent.reserve",
    "commit",
    "agent.commit",
}


def test_a_remote_users_link_leads_to_a_trace_of_all_five_services(tmp_path):
    try:
        jaeger = Jaeger(tmp_path)
    except CannotRunError as reason:
        pytest.skip(str(reason))
    config = {"clusters": [simulated(tmp_path, "lab", [("a", {"cpu": 4})])], "jaegerUrl": f"{jaeger.url}/"}
    with jaeger, Mesh(tmp_path, config, jaeger.env) as mesh:
        assert {each.laddr.ip for each in psutil.Process(jaeger.process.pid).net_connections()} == {"127.0.0.1"}
        token = make_token(mesh, "owner")
        with client_with(mesh, token) as client:
            job = reach(client, client.submit(berth.JobSpec(["work"])), "running")
        assert job.trace_url == f"{jaeger.url}/trace/{job.trace_id}"
        remote = {"BERTH_ADDRESS": mesh.address, "BERTH_TOKEN": token, "BERTH_STATE_DIR": str(tmp_path / "none")}
        assert job.trace_url in mesh.cli("get", job.id, env=remote).stdout.split()
        with client_with(mesh, make_token(mesh, "other")) as client:
            assert client.get(job.id).trace_url is None

        def whole_trace():
            found = jaeger.query(f"traces/{job.trace_id}")
            return found and {span["operationName"] for span in found["data"][0]["spans"]} >= SPANS and found["data"][0]

        trace = wait_until(whole_trace)
        assert {process["serviceName"] for process in trace["processes"].values()} == SERVICES
        names = {span["spanID"]: span["operationName"] for span in trace["spans"]}
        parents = {
            span["operationName"]: [names[each["spanID"]] for each in span["references"]] for span in trace["spans"]
        }
        assert (parents["submit"], parents["attempt"], parents["agent.commit"]) == ([], ["submit"], ["commit"])
        search = urlencode({"service": "berth-submit", "tags": json.dumps({"berth.job.id": job.id})})
        (by_id,) = jaeger.query(f"traces?{search}")["data"]
        assert by_id["traceID"].zfill(32) == job.trace_id


@pytest.mark.parametrize("url", ["jaeger:16686", "javascript:x", "http://a/?b", "http://a b", "http://me:hunter2@a"])
def test_an_address_that_would_make_a_bad_link_is_refused(tmp_path, url):
    (tmp_path / "berth.yaml").write_text(json.dumps({"jaegerUrl": url}))
    with pytest.raises(InputError, match="jaegerUrl: ") as refusal:
        load_config(tmp_path / "berth.yaml")
    assert "hunter2" not in str(refusal.value)
