import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth_core.errors import InputError
from berth_core.jobspec.known_fields import PREFERRED, REQUIRED
from berth_core.jobspec.manifest import read_manifest
from berth_core.jobspec.pod import Fleet, read_pod
from berth_core.model import Ability, HostPort, NodeTerm, Requirement
from berth_core.syntax.edge_labels import MAX_DISTANCE, MIN_BATTERY_LEVEL, TARGET_LOCATION
from berth_core.syntax.selectors import parse_selector

POOLS = ["default", "spot"]
EVERYTHING = Fleet(POOLS, "default", frozenset(Ability))
LAPTOP = Fleet(POOLS, "default", frozenset({Ability.PROCESSES}))
NO_KUBELET = Fleet(POOLS, "default", frozenset({Ability.PROCESSES, Ability.CONTAINERS}))
IMAGE = {"image": "busybox:1"}
GPU = "nvidia.com/gpu"
ZONE_A = {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["a"]}]}


def pod(container=None, metadata=None, **spec):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "train"} | (metadata or {}),
        "spec": {"containers": [{"name": "main", "command": ["true"]} | (container or {})]} | spec,
    }


def annotated(**settings):
    return {"annotations": {f"berth/{key.replace('_', '-')}": value for key, value in settings.items()}}


def requiring(*terms):
    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": list(terms)}}}


def read_file(*documents, fleet=EVERYTHING):
    return list(read_manifest("\n---\n".join(map(json.dumps, documents)).encode(), "jobs.yaml", fleet))


def test_the_stored_pod_has_no_name_and_never_restarts():
    job = read_pod(pod(), LAPTOP)
    assert job.name == "train"
    assert json.loads(job.template.pod) == pod(restartPolicy="Never") | {"metadata": {}}
    assert job.template.shape.requests == (("pods", 1),)


def test_lists_are_read_in_order():
    a, b, c = (pod(metadata={"name": name}) for name in "abc")
    pod_list = {"apiVersion": "v1", "kind": "PodList", "items": [{"metadata": c["metadata"], "spec": c["spec"]}]}
    jobs = read_file(a, {"apiVersion": "v1", "kind": "List", "items": [b]}, pod_list)
    assert [job.name for job in jobs] == ["a", "b", "c"]
    assert len({job.template for job in jobs}) == 1


def test_settings_come_from_annotations():
    metadata = annotated(pool="spot", priority="7", retries="2", cluster_selector="region=eu", caller_dir="/x")
    template = read_pod(pod(metadata=metadata), LAPTOP).template
    assert (template.shape.rules.pool, template.priority, template.retries) == ("spot", 7, 2)
    assert template.shape.rules.cluster_selector == parse_selector("region=eu")


@pytest.mark.parametrize(
    ("policy", "metadata", "stored", "retries", "warnings"),
    [
        ("Never", None, "Never", 0, 0),
        ("OnFailure", None, "Never", 6, 0),
        ("OnFailure", annotated(retries="0"), "Never", 0, 0),
        ("Always", None, "Always", 0, 1),
    ],
)
def test_the_restart_policy_decides_retries_and_warnings(policy, metadata, stored, retries, warnings):
    job = read_pod(pod(IMAGE, metadata, restartPolicy=policy), EVERYTHING)
    assert json.loads(job.template.pod)["spec"]["restartPolicy"] == stored
    assert (job.template.retries, len(job.warnings)) == (retries, warnings)


@pytest.mark.parametrize(
    ("document", "needs"),
    [
        (pod(), {"processes"}),
        (pod(volumes=[], securityContext={}, hostNetwork=False), {"processes"}),
        (pod(IMAGE), {"containers"}),
        (pod(IMAGE, volumes=[{"name": "v"}]), {"containers", "pod-features"}),
        (pod(IMAGE, automountServiceAccountToken=False), {"containers", "pod-features"}),
        (pod(IMAGE, restartPolicy="Always"), {"containers", "pod-features"}),
        (pod(IMAGE | {"env": [{"name": "A", "valueFrom": {"fieldRef": {}}}]}), {"containers", "pod-features"}),
        (pod(IMAGE, fromTheFuture=1), {"containers", "unknown-fields"}),
    ],
)
def test_what_a_pod_needs_of_a_cluster(document, needs):
    template = read_pod(document, EVERYTHING).template
    assert set(template.shape.rules.needs) == needs
    assert json.loads(template.pod)["spec"].items() >= document["spec"].items()


def test_a_node_name_becomes_affinity_in_every_term():
    template = read_pod(pod(nodeName="n1", affinity=requiring(ZONE_A, ZONE_A)), LAPTOP).template
    term = NodeTerm(parse_selector("zone=a"), (Requirement("metadata.name", "In", ("n1",)),))
    assert template.shape.rules.required_nodes == (term, term)
    assert "nodeName" not in json.loads(template.pod)["spec"]


EXPORT = pod(
    IMAGE
    | {
        "imagePullPolicy": "IfNotPresent",
        "terminationMessagePath": "/dev/termination-log",
        "terminationMessagePolicy": "File",
        "volumeMounts": [{"name": "kube-api-access-x1", "mountPath": "/var/run/secrets"}],
    },
    {"uid": "1", "resourceVersion": "2", "managedFields": [{}], "ownerReferences": [{"kind": "Job"}]},
    nodeName="old",
    priority=0,
    dnsPolicy="ClusterFirst",
    enableServiceLinks=True,
    preemptionPolicy="PreemptLowerPriority",
    schedulerName="default-scheduler",
    serviceAccount="default",
    serviceAccountName="default",
    tolerations=[
        {"key": "node.kubernetes.io/not-ready", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300}
    ],
    volumes=[{"name": "kube-api-access-x1", "projected": {}}],
) | {"status": {"phase": "Succeeded"}}


def test_an_export_is_the_same_job_as_the_pod_that_was_written():
    assert read_pod(EXPORT, NO_KUBELET) == read_pod(pod(IMAGE), NO_KUBELET)


def test_which_ports_a_job_takes_on_its_node():
    def ports(document):
        return read_pod(document, EVERYTHING).template.shape.rules.host_ports

    def init(name, port, **more):
        return IMAGE | {"name": name, "ports": [{"containerPort": port, "hostPort": port}]} | more

    listens = {"ports": [{"containerPort": 80}]}
    assert ports(pod(IMAGE | listens)) == ()
    assert ports(pod(IMAGE | listens, hostNetwork=True)) == ports(pod(listens)) == (HostPort(80),)
    assert ports(pod(IMAGE, initContainers=[init("a", 1), init("b", 2, restartPolicy="Always")])) == (HostPort(2),)


def asking(requests, limits=None):
    return pod({"resources": {"requests": requests, "limits": limits}})


MAIN = "spec.containers[0]"
REQUESTS = f"{MAIN}.resources.requests"
REFUSALS = [
    (asking({"memory": "2GB"}), f"{REQUESTS}.memory", "did you mean 2Gi?"),
    (asking({"gpu": 1}), f"{REQUESTS}.gpu", 'did you mean "nvidia.com/gpu"?'),
    (asking({"pods": 2}), f"{REQUESTS}.pods", "unknown resource"),
    (asking({GPU: 1}), f'{REQUESTS}["{GPU}"]', "a limit equal to its request"),
    (asking({GPU: 0.5}, {GPU: 0.5}), f'{REQUESTS}["{GPU}"]', "whole units"),
    (asking({"cpu": 2}, {"cpu": 1}), f"{REQUESTS}.cpu", "above the limit of 1"),
    (pod({"resource": {}}), f"{MAIN}.resource", 'did you mean "resources"?'),
    (pod(IMAGE | {"comand": ["x"]}), f"{MAIN}.comand", 'did you mean "command"?'),
    (pod({"nodeSelector": {}}), f"{MAIN}.nodeSelector", "belongs directly under spec"),
    (pod({"command": None}), f"{MAIN}.command", "nothing to run"),
    (pod({"command": "sleep 1"}), f"{MAIN}.command", "expected a list"),
    (pod({"args": [10]}), f"{MAIN}.args[0]", "put it in quotes"),
    (pod({"name": "Main"}), f"{MAIN}.name", "not a valid name"),
    (pod({"env": [{"name": "A=B"}]}), f"{MAIN}.env[0].name", "not a variable name"),
    (pod({"ports": [{"containerPort": 70_000}]}), f"{MAIN}.ports[0].containerPort", "from 1 to 65,535"),
    (pod({"ports": [{"containerPort": 1, "hostPort": 2}]}), f"{MAIN}.ports[0].hostPort", "no port is mapped"),
    (pod(volumes=[{"name": "v"}]), "spec.volumes", "plain process"),
    (pod(IMAGE, volumes=[{"name": "v"}]), "spec.volumes", "no cluster here can honour"),
    (pod(restartPolicy="Always"), "spec.restartPolicy", "plain process"),
    (pod(restartPolicy="never"), "spec.restartPolicy", 'did you mean "Never"?'),
    (pod(priority=5), "spec.priority", "berth/priority"),
    (pod(schedulerName="other"), "spec.schedulerName", "picks the node itself"),
    (
        pod(affinity={"podAntiAffinity": {REQUIRED: [{}]}}),
        f"spec.affinity.podAntiAffinity.{REQUIRED}[0].topologyKey",
        "missing",
    ),
    (pod(topologySpreadConstraints=[{}]), "spec.topologySpreadConstraints[0].topologyKey", "missing"),
    (pod(affinity=requiring({})), f"spec.affinity.nodeAffinity.{REQUIRED}.nodeSelectorTerms", "matches no node"),
    (pod(tolerations=[{"value": "b"}]), "spec.tolerations[0]", "no key"),
    (pod(nodeSelector={"spot": True}), "spec.nodeSelector.spot", "put it in quotes"),
    (pod(metadata={"name": "Job_1"}), "metadata.name", "not a valid name"),
    (pod(metadata={"labels": {"a": "a/b"}}), "metadata.labels.a", "not a valid label value"),
    (pod(metadata={"labels": {"berth/pool": "spot"}}), 'metadata.labels["berth/pool"]', "from annotations"),
    (pod(metadata={"labels": {TARGET_LOCATION: "91_0"}}), f'metadata.labels["{TARGET_LOCATION}"]', "not a location"),
    (pod(metadata={"labels": {MAX_DISTANCE: "0"}}), f'metadata.labels["{MAX_DISTANCE}"]', "not a distance"),
    (pod(metadata={"labels": {MIN_BATTERY_LEVEL: "x"}}), f'metadata.labels["{MIN_BATTERY_LEVEL}"]', "0 to 100"),
    (pod(metadata=annotated(prio="1")), 'metadata.annotations["berth/prio"]', 'did you mean "berth/priority"?'),
    (pod(metadata=annotated(zone="a")), 'metadata.annotations["berth/zone"]', "no such setting; use one of: "),
    (pod(metadata=annotated(host_constraints="Spread")), 'metadata.annotations["berth/host-constraints"]', "one of: "),
    (pod(metadata=annotated(pool="spott")), 'metadata.annotations["berth/pool"]', 'did you mean "spot"?'),
    (pod(metadata=annotated(priority="16000001")), 'metadata.annotations["berth/priority"]', "to 16,000,000"),
    ({"apiVersion": "batch/v1", "kind": "Job"}, "spec.template", "it is missing"),
    ({"apiVersion": "v1", "kind": "List", "items": [pod(), pod(priority=1)]}, "items[1].spec.priority", "annotation"),
]


@pytest.mark.parametrize(("document", "path", "words"), REFUSALS)
def test_a_refusal_names_the_file_the_document_and_the_path(document, path, words):
    with pytest.raises(InputError) as refusal:
        read_file(pod(), document, fleet=NO_KUBELET)
    assert str(refusal.value).startswith(f"jobs.yaml, document 2, {path}: ")
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("resource", "amount", "meant"),
    [
        ("memory", 8000, "8000Mi"),
        ("memory", "16", "16Mi, and for gibibytes 16Gi"),
        ("ephemeral-storage", "50000", "50000Mi"),
        ("cpu", 500, "500m"),
        ("cpu", "250M", "250m"),
    ],
)
@pytest.mark.parametrize("section", ["requests", "limits"])
def test_an_amount_whose_unit_looks_wrong_gets_a_warning(section, resource, amount, meant):
    (warning,) = read_pod(pod({"resources": {section: {resource: amount}}}), LAPTOP).warnings
    assert warning.startswith(f'{resource} "{amount}" ')
    assert warning.endswith(f"write {meant}")


@pytest.mark.parametrize("limits", [{"memory": 0}, {"memory": 2**30}, {"memory": "64Ki"}, {"cpu": 256}, {GPU: 8}])
def test_an_ordinary_amount_gets_no_warning(limits):
    assert read_pod(asking(None, limits), LAPTOP).warnings == ()


def test_an_image_is_never_dropped_to_run_on_a_host():
    with pytest.raises(InputError, match="image: no cluster here runs containers"):
        read_file(pod(IMAGE), fleet=LAPTOP)


def test_a_plain_process_takes_no_unknown_field_in_any_fleet():
    with pytest.raises(InputError, match='did you mean "image"'):
        read_file(pod({"imag": "busybox"}))


def test_a_file_with_no_pod_is_refused():
    with pytest.raises(InputError, match="no Pod or Job in this file"):
        read_file()


RICH = pod(
    IMAGE
    | {
        "env": [{"name": "A", "value": "b"}],
        "ports": [{"name": "web", "containerPort": 80, "hostPort": 80, "hostIP": "10.0.0.1", "protocol": "UDP"}],
        "resources": {"requests": {"cpu": 1}, "limits": {GPU: 1}},
    },
    {"namespace": "a", "labels": {TARGET_LOCATION: "-1_2"}} | annotated(priority="1", cluster_selector="a"),
    initContainers=[IMAGE | {"name": "side", "restartPolicy": "Always", "resources": {"limits": {"cpu": 1}}}],
    resources={"limits": {"cpu": 4}},
    overhead={"cpu": 1},
    nodeName="n",
    nodeSelector={"a": "b"},
    activeDeadlineSeconds=1,
    tolerations=[{"key": "a", "operator": "Equal", "value": "b", "effect": "NoExecute", "tolerationSeconds": 1}],
    affinity={
        "nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [ZONE_A]}, PREFERRED: [{"weight": 1, "preference": ZONE_A}]}
    },
)
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=8),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(max_size=5), values, max_size=3),
    max_leaves=5,
)
ODD_VALUES = [None, True, 0, -1, 10**5000, 0.5, "", "x", "\ud800", "\0", [], [None], [[]], [{}], {}, {"": None}]


def paths_in(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from paths_in(value[key], (*path, key))


PLACES = [(document, path) for document in (RICH, EXPORT, pod()) for path in paths_in(document)]


def check_replacement(document, path, value):
    parent = document = json.loads(json.dumps(document))
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    try:
        stored = json.loads(read_pod(document, EVERYTHING).template.pod)
    except InputError as error:
        outcome = str(error)
    else:
        outcome = stored["spec"]["restartPolicy"]
    assert outcome.isprintable()


def test_an_odd_value_in_any_field_is_accepted_or_refused_on_one_line():
    for document, path in PLACES:
        for value in ODD_VALUES:
            check_replacement(document, path, value)


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(st.sampled_from(PLACES), ANY_JSON)
def test_any_json_in_any_field_is_accepted_or_refused_on_one_line(place, value):
    check_replacement(*place, value)


@pytest.mark.parametrize("document", [RICH, EXPORT])
def test_reading_changes_nothing_since_aliases_share_objects(document):
    before = copy.deepcopy(document)
    read_pod(document, EVERYTHING)
    assert document == before
