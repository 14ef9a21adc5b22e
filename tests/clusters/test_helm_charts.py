"""What deploy/helm renders. tests/deploy/check_helm.py runs it."""

import functools
import re
import sys

import pytest
import yaml

from berth_runtime.config.loader import load_config
from tests.support.kubernetes.helm import NAMESPACES, helm
from tests.support.kubernetes.programs import PROJECT
from tests.support.programs import run, skip_without

ODD = 'a: "b" #c\n- {{ .Values }} $(HOME)'
SHARED = {
    "image": {"repository": "registry.example.com:5000/berth", "tag": "1.10"},
    "service": {"type": "LoadBalancer", "annotations": {"note": ODD}, "loadBalancerSourceRanges": ["192.0.2.0/24"]},
    "pod": {"imagePullSecrets": [{"name": "pull"}], "nodeSelector": {"spot": "no"}},
    "env": {"NOTE": ODD, "ON": "true"},
}
POOLS = {"pools": [{"name": "default", "preemption": {}, "maxTimeLimitSeconds": 10_000_000}]}
UNUSUAL = {
    "scheduler": SHARED | {"config": POOLS | {"defaultCluster": False}, "secrets": {"ledger": "123", "store": ""}},
    "agent": SHARED
    | {
        "config": POOLS,
        "cluster": {"name": "1e3", "namespace": "no", "gpuShareNamespace": "007"},
        "namespaces": {"jobs": ["no", "default"], "workloads": []},
        "rights": {"exec": False, "karpenter": True, "gpuShareNamespace": "007"},
        "storage": {"className": "null"},
    },
}
JOINING = {"join": "a.example.com:7443,[2001:db8::1]:9443"}


@pytest.fixture
def chart(tmp_path):
    skip_without("helm")
    return functools.partial(helm, folder=tmp_path)


@pytest.fixture
def render(chart):
    def render(part, values):
        objects = filter(None, yaml.load_all(chart("template", part, values).stdout, yaml.CSafeLoader))
        return {(each["kind"], each["metadata"]["name"], each["metadata"].get("namespace")): each for each in objects}

    return render


def of_kind(objects, kind):
    return [each for each in objects.values() if each["kind"] == kind]


def test_the_plain_manifests_are_current():
    skip_without("helm")
    run(sys.executable, PROJECT / "tools/generate_manifests.py", "--check")


@pytest.mark.parametrize("part", NAMESPACES)
def test_the_values_of_the_manual_pass_helms_lint(chart, part):
    page = (PROJECT / "docs/operating/deploy-kubernetes.md").read_text()
    chart("lint", part, yaml.safe_load(re.search(rf"# {part}.yaml\n(.*?)```", page, re.DOTALL)[1]), "--strict")


def test_the_api_server_takes_what_the_charts_render(control_plane, chart):
    for name in (*NAMESPACES.values(), "no", "007"):
        labels = {"pod-security.kubernetes.io/warn": "restricted"}
        control_plane.api.post("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
    rendered = [chart("template", *case).stdout for case in (*UNUSUAL.items(), ("agent", JOINING))]
    strictly = "--server-side", "--dry-run=server", "--validate=strict", "--warnings-as-errors"
    applied = control_plane.kubectl("apply", *strictly, "--filename=-", input="".join(rendered)).stdout
    assert "job.batch/berth-migrate" in applied


@pytest.mark.parametrize("part", NAMESPACES)
def test_values_arrive_as_they_were_written(render, part, tmp_path):
    objects = render(part, UNUSUAL[part])
    (tmp_path / "berth.yaml").write_text(of_kind(objects, "ConfigMap")[0]["data"]["berth.yaml"])
    load_config(tmp_path / "berth.yaml")
    assert UNUSUAL[part]["config"].items() <= yaml.safe_load((tmp_path / "berth.yaml").read_text()).items()
    pods = [each["spec"]["template"]["spec"] for each in objects.values() if "template" in each.get("spec", {})]
    assert len(pods) == {"scheduler": 7, "agent": 1}[part]
    for pod in pods:
        assert SHARED["pod"].items() <= pod.items()
        assert pod["containers"][0]["image"] == "registry.example.com:5000/berth:1.10"
        assert {"name": "NOTE", "value": ODD.replace("$", "$$")} in pod["containers"][0]["env"]
    if part == "agent":
        bound = {(name, namespace) for kind, name, namespace in objects if kind == "RoleBinding"}
        jobs = {(f"berth-agent-{role}", namespace) for role in ("jobs", "metrics") for namespace in ("no", "default")}
        assert bound == jobs | {("berth-agent-gpu-shares", "007")}


def test_only_a_key_that_is_read_at_the_start_replaces_pods(render):
    def pods(part, config):
        objects = render(part, {"config": config})
        return [each["spec"]["template"] for each in of_kind(objects, "Deployment") + of_kind(objects, "StatefulSet")]

    before = pods("scheduler", {})
    followed = {"remoteClusters": {"a": {"address": "a:7444"}}, "teams": {"a": {}}, "administrators": {"groups": ["a"]}}
    assert pods("scheduler", followed) == before
    assert all(old != new for old, new in zip(before, pods("scheduler", POOLS), strict=True))
    assert pods("agent", {}) != pods("agent", POOLS)


def test_a_stopped_scheduler_has_no_copies_and_does_not_migrate(render):
    objects = render("scheduler", {"stopped": True})
    assert [each["spec"]["replicas"] for each in of_kind(objects, "Deployment")] == [0] * 6
    assert not of_kind(objects, "Job")


def test_an_agent_that_dials_out_admits_only_scrapes(render):
    objects = render("agent", JOINING)
    assert not of_kind(objects, "Service")
    assert "tls" not in yaml.safe_load(of_kind(objects, "ConfigMap")[0]["data"]["berth.yaml"])
    (policy,) = of_kind(objects, "NetworkPolicy")
    assert [rule["ports"] for rule in policy["spec"]["ingress"]] == [[{"port": 7441}]]
    assert {7443, 9443} <= {port["port"] for rule in policy["spec"]["egress"] for port in rule["ports"]}


@pytest.mark.parametrize(
    ("part", "values", "words"),
    [
        ("scheduler", {"replicas": 3}, "replicas"),
        ("scheduler", {"image": {"tag": 1.10}}, "want string"),
        ("scheduler", {"config": {"ledger": "postgresql://db/berth"}}, "secrets.ledger"),
        ("agent", {"join": "https://berth.example.com"}, "/join"),
        ("agent", {"cluster": {"namespace": "jobs"}}, "add it to namespaces.jobs"),
        ("agent", {"namespaces": {"jobs": ["default", "berth"]}}, "could mount the agent's key"),
        ("agent", {"cluster": {"gpuShareNamespace": "gpus"}}, "set rights.gpuShareNamespace"),
    ],
)
def test_a_mistake_in_the_values_is_named(chart, part, values, words):
    assert words in chart("template", part, values, status=1).stderr
