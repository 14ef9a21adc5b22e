"""Plans, default requests, and the documents that they can come from."""

import base64
import json

import pytest

from berth.supervisor.resolve import as_document, as_text
from berth_core.errors import InputError
from berth_core.jobspec.pod import Fleet, read_pod
from berth_core.jobspec.pod_spec.requests import pod_requests
from berth_core.jobspec.presets import Preset, Presets
from berth_core.model import Ability
from berth_core.syntax.selectors import parse_selector
from berth_runtime.config.loader import load_config

SMALL = Preset("small", {"cpu": 1000, "memory": 2**28}, "zone={{ .labels.zone }}")
DOCUMENTS = """\
apiVersion: osb.servicefabrik.io/v1alpha1
kind: SFPlan
metadata: {name: 39d7-d4c8}
spec:
  name: small
  id: 39d7-d4c8
  bindable: true
  context:
    requests:
      memory: 256Mi
      cpu: 1
  templates:
  - {action: provision, type: helm, url: chart.tgz}
  - action: clusterSelector
    type: gotemplate
    content: |
      {{- $id := "" }}
      {{- with .instance.spec.planId }} {{ $id = . }} {{ end }}
      plan={{ $id }}
---
apiVersion: resource.servicefabrik.io/v1alpha1
kind: SFCluster
metadata:
  name: "1"
  labels: {plan: 39d7-d4c8}
spec:
  secretRef: shoot--postgresql-one
  totalCapacity:
    cpu: "14"
    memory: 52500Mi
"""
CONFIG = "documents: [fleet.yaml]\nkubeconfigs: {shoot--postgresql-one: one.kubeconfig}\n"


def read(resources=None, plan="small", defaults=None, labels=None, annotations=None, **spec):
    metadata = {"labels": {"zone": "a"} if labels is None else labels}
    metadata["annotations"] = {"berth/plan": plan} | (annotations or {})
    containers = [{"name": "main", "image": "x", "resources": resources}, *spec.pop("more", ())]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": containers, **spec}}
    presets = Presets([SMALL, Preset("gpu", {"nvidia.com/gpu": 2})], defaults or {})
    job = read_pod(pod, Fleet(["default"], "default", frozenset(Ability), presets))
    assert pod_requests(json.loads(job.template.pod)["spec"]) == job.template.shape.requests
    return job


def load(folder, config=CONFIG, documents=DOCUMENTS):
    (folder / "berth.yaml").write_text(config)
    (folder / "fleet.yaml").write_bytes(documents if isinstance(documents, bytes) else documents.encode())
    return load_config(folder / "berth.yaml")


def other(cpu):
    return [{"name": "other", "image": "x", "resources": {"requests": {"cpu": cpu}}}]


@pytest.mark.parametrize(
    ("arguments", "cpu"),
    [
        pytest.param({}, 1000, id="no request"),
        pytest.param({"resources": {"requests": {"cpu": "200m"}}}, 1000, id="a smaller one"),
        pytest.param({"resources": {"limits": {"cpu": 3}}}, 3000, id="a larger limit"),
        pytest.param({"more": other("300m")}, 1000, id="a second container"),
        pytest.param({"initContainers": other("700m")}, 1000, id="an init container"),
    ],
)
def test_a_plan_is_the_least_that_a_job_requests(arguments, cpu):
    assert dict(read(**arguments).template.shape.requests) == {"cpu": cpu, "memory": 2**28, "pods": 1}


def test_a_plans_gpus_get_their_limit():
    (container,) = json.loads(read(plan="gpu").template.pod)["spec"]["containers"]
    assert container["resources"] == {"requests": {"nvidia.com/gpu": "2"}, "limits": {"nvidia.com/gpu": "2"}}


def test_a_jobs_own_selector_narrows_its_plans():
    rules = read(annotations={"berth/cluster-selector": "!spot"}).template.shape.rules
    assert (rules.plan, rules.cluster_selector) == ("small", parse_selector("zone=a,!spot"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"plan": "smal"}, 'did you mean "small"'),
        ({"labels": {}}, 'needs the job\'s label "zone"'),
        ({"resources": {"limits": {"cpu": "500m"}}}, "its plan requests 1, which is above this limit"),
    ],
)
def test_a_job_that_its_preset_cannot_serve_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        read(**arguments)


@pytest.mark.parametrize("value", ["a,tier", "a),b in (c", "=a", "a b", "!a", "{{ .plan.name }}", "a\n"])
@pytest.mark.parametrize("template", ["zone={{ .labels.z }}", 'zone in (x,{{ index .labels "z" }})'])
def test_a_label_cannot_bring_selector_syntax(template, value):
    with pytest.raises(InputError, match="not a valid label value"):
        Preset("p", {}, template).selector({"z": value})


@pytest.mark.parametrize(
    ("labels", "selector"), [({"z": "notin"}, "p=p,zone=notin"), ({}, "p=p,!zone"), ({"z": ""}, "p=p,!zone")]
)
def test_a_selector_template_may_test_for_a_label(labels, selector):
    template = "p={{ .instance.spec.planId }},{{ with .labels.z -}} zone={{ . }}{{ else }}!zone{{ end }}"
    assert Preset("p", {}, template).selector(labels) == parse_selector(selector)


def test_the_default_is_charged_only_with_neither_request_nor_limit():
    defaults = {"cpu": 100, "memory": 2**20}
    bare = read(plan="", defaults=defaults)
    assert dict(bare.template.shape.requests) == defaults | {"pods": 1}
    assert "charged the default (cpu: 100m, memory: 1Mi)" in bare.warnings[0]
    stated = read({"limits": {"cpu": "50m"}, "requests": {"memory": 0}}, plan="", defaults=defaults)
    assert (dict(stated.template.shape.requests), stated.warnings) == ({"cpu": 50, "pods": 1}, ())
    assert read(defaults=defaults).warnings == ()
    assert read(plan="").template.shape.requests == (("pods", 1),)


@pytest.mark.parametrize("content", [DOCUMENTS.encode(), DOCUMENTS.replace("\n", "\r\n").encode("utf-8-sig")])
def test_documents_become_plans_and_clusters(tmp_path, content):
    config = load(tmp_path, documents=content)
    (cluster,), plan = config.clusters, config.presets().find("small")
    assert (cluster.name, cluster.connector, cluster.kubeconfig) == ("1", "kubernetes", tmp_path / "one.kubeconfig")
    assert (cluster.labels, cluster.total()) == ({"plan": "39d7-d4c8"}, {"cpu": 14_000, "memory": 52_500 * 2**20})
    assert (plan.requests, plan.selector({})) == (SMALL.requests, parse_selector("plan=39d7-d4c8"))
    assert config.presets().find("39d7-d4c8") == plan
    assert load(tmp_path, as_text(as_document(config)), documents="") == config


def test_a_template_in_base64_is_decoded(tmp_path):
    template = {"action": "clusterSelector", "contentEncoded": base64.b64encode(b"plan={{ .plan.name }}").decode()}
    document = {"kind": "SFPlan", "metadata": {"name": "p"}, "spec": {"templates": [template]}}
    config = load(tmp_path, documents=json.dumps({"kind": "List", "items": [document]}))
    assert config.presets().find("p").selector({}) == parse_selector("plan=p")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("secretRef: shoot--postgresql-one", "secretRef: x", 'document 2, spec.secretRef: "x" is not in kubeconfigs'),
        ("52500Mi", "52 GB", "document 2: totalCapacity: memory: .* did you mean 52Gi"),
        ("totalCapacity", "totalcapacity", '"totalcapacity" is unknown'),
        ("kind: SFPlan", "kind: Pod", "document 1, kind: expected SFPlan"),
        ("plan={{ $id }}", "plan in (", "document 1: its cluster selector is bad"),
    ],
)
def test_a_bad_document_is_refused_with_its_number(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, documents=DOCUMENTS.replace(old, new))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("plans: [{name: a}, {name: a}]", "defined twice"),
        ("plans: [{name: a, requests: {cpus: 1}}]", r'plans\[0\].requests: cpus: unknown resource; did you mean "cpu"'),
        ("plans: [{name: a, clusterSelector: '{{ .labels.k }}=a'}]", "can only fill in a value"),
        ("plans: [{name: a, clusterSelector: 'a={{ .plan.name | upper }}'}]", "cannot be filled in"),
        ("plans: [{name: a, clusterSelector: 'a={{ .plan.name'}]", "not closed"),
        ("clusterStrategy: most", "'random' or 'most-allocatable'"),
        ("documents: [absent.yaml]", "cannot read .*absent.yaml"),
        ("clusters: [{name: a, connector: local, totalCapacity: {cpus: 4}}]", 'did you mean "cpu"'),
        (
            "clusters: [{name: a, connector: local, workerGroups: [{name: g, cpu: 1, memory: 1Gi, min: 2, max: 1}]}]",
            r"clusters\[0\].workerGroups\[0\]: min is 2",
        ),
    ],
)
def test_a_bad_setting_is_refused_with_its_path(tmp_path, config, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, config)
