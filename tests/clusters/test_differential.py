"""Berth's filters against a real kube-scheduler, on the whole set of nodes that each job may go on.

The scheduler hands its feasible nodes to an extender, which notes them and rejects them all. So no job is ever bound,
and none has to be pinned to a node, which would shrink its spread domains.
"""

import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest
from msgspec.structs import replace

from berth_core.cache.node_cache import NodeCache
from berth_core.jobspec.foreign_pods import admitted_rules, resident_shape
from berth_core.jobspec.known_fields import REQUIRED
from berth_core.jobspec.pod import read_pod
from berth_core.model import GPU, PODS, Node, Taint
from berth_core.placement.sampling import eligible_nodes
from berth_core.syntax.quantities import parse_quantity
from berth_runtime.config.schema import Config
from berth_runtime.plugin_loader import Plugins
from tests.support.generated_pods import HOST, NAMESPACES, UNAUDITED, Generator
from tests.support.kubernetes.objects import NODES, ready_node
from tests.support.mesh import wait_until
from tests.support.pod_cases import EVERYTHING, pod, term

SEEDS = (1, 2, 3)
NODES_PER_SEED, RESIDENTS_PER_SEED, JOBS_PER_SEED = 16, 48, 250
TERMINATING_PER_SEED = 10


class World(NamedTuple):
    """A cluster and its jobs, in Berth's terms."""

    namespaces: dict
    nodes: list
    residents: list  # Pairs of node name and shape.
    jobs: list

    def feasible(self):
        cache = NodeCache("east", EVERYTHING.default_pool)
        cache.namespaces = self.namespaces
        cache.set_nodes(self.nodes)
        cache.add([str(index) for index in range(len(self.residents))], *zip(*self.residents, strict=True))
        eligible, _ = eligible_nodes(Plugins(Config()).sampling(), self.jobs, cache.view(0))
        return [{node.name for node, fits in zip(self.nodes, row, strict=True) if fits} for row in eligible]


class Trial(NamedTuple):
    world: World
    pods: list  # The jobs, as the API server returned them.
    expected: list  # For each job, the nodes that kube-scheduler found feasible.


@contextmanager
def noting_extender():
    noted = {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            question = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            noted[question["Pod"]["metadata"]["name"]] = set(question["NodeNames"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"NodeNames": []}')

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.05,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", noted
        finally:
            server.shutdown()
            thread.join()


def ask_scheduler(control_plane, jobs):
    def all_are_judged():
        pending = control_plane.api.get("/api/v1/pods", fieldSelector="spec.nodeName=")["items"]
        reasons = [condition.get("reason") for pod in pending for condition in pod["status"].get("conditions", ())]
        return reasons.count("Unschedulable") == len(jobs)

    with noting_extender() as (url, noted):
        # A scheduler reads every existing object before its first decision, so a fresh one has a whole view.
        control_plane.start_scheduler(
            "--feature-gates=SchedulerPopFromBackoffQ=false",
            percentageOfNodesToScore=100,
            podInitialBackoffSeconds=600,
            podMaxBackoffSeconds=600,
            profiles=[{"plugins": {"postFilter": {"disabled": [{"name": "*"}]}}}],
            extenders=[{"urlPrefix": url, "filterVerb": "filter", "nodeCacheCapable": True, "httpTimeout": "60s"}],
        )
        try:
            wait_until(all_are_judged, 90, interval=0.5)
        finally:
            control_plane.stop_scheduler()
    # The extender is not asked about a job that has no feasible node.
    return [noted.get(job["metadata"]["name"], set()) for job in jobs]


def as_node(node):
    return Node(
        node["metadata"]["name"],
        {name: parse_quantity(name, amount) for name, amount in node["status"]["allocatable"].items()},
        node["metadata"]["labels"],
        tuple(Taint(each["key"], each.get("value", ""), each["effect"]) for each in node["spec"].get("taints", ())),
        node["spec"].get("unschedulable", False),
        EVERYTHING.abilities,
    )


def pods_in(namespace):
    return f"/api/v1/namespaces/{namespace}/pods"


def run_trial(control_plane, namespaces, nodes, residents, jobs, terminating=0):
    api = control_plane.api
    for namespace in NAMESPACES:
        api.delete(pods_in(namespace), {"gracePeriodSeconds": 0})
    api.delete(NODES)

    def create(pod):
        return api.post(pods_in(pod["metadata"]["namespace"]), pod, fieldValidation="Strict")

    def start_deleting(pod):  # With no kubelet to confirm it, the pod stays.
        return api.delete(f"{pods_in(pod['metadata']['namespace'])}/{pod['metadata']['name']}")

    nodes = [api.post(NODES, node) for node in nodes]
    residents = [create(pod) for pod in residents]
    residents[:terminating] = map(start_deleting, residents[:terminating])
    with ThreadPoolExecutor(4) as pool:
        created = list(pool.map(create, jobs))
    world = World(
        namespaces,
        [as_node(node) for node in nodes],
        [(pod["spec"]["nodeName"], resident_shape(pod)) for pod in residents],
        [read_pod(job, EVERYTHING).template.shape for job in jobs],
    )
    return Trial(world, created, ask_scheduler(control_plane, jobs))


@pytest.fixture(scope="module")
def namespaces(control_plane):
    labelled = {}
    for name, labels in NAMESPACES.items():
        created = control_plane.api.post("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        labelled[name] = created["metadata"]["labels"]
    return labelled


@pytest.fixture(scope="module")
def trials(control_plane, namespaces):
    def run(seed):
        generator = Generator(seed, NODES_PER_SEED)
        nodes = generator.nodes()
        residents = [generator.resident(f"resident-{index}") for index in range(RESIDENTS_PER_SEED)]
        jobs = [generator.job(f"job-{seed}-{index}") for index in range(JOBS_PER_SEED)]
        return run_trial(control_plane, namespaces, nodes, residents, jobs, TERMINATING_PER_SEED)

    return [run(seed) for seed in SEEDS]


def disagreements(trial, world):
    return [
        f"{pod['metadata']['name']}: only Berth allows {sorted(ours - theirs)}, only kube-scheduler "
        f"{sorted(theirs - ours)}: {job}"
        for pod, job, ours, theirs in zip(trial.pods, world.jobs, world.feasible(), trial.expected, strict=True)
        if ours != theirs
    ]


def test_berth_and_kube_scheduler_allow_the_same_nodes(trials):
    assert sum(any(nodes) for trial in trials for nodes in trial.expected) >= 300
    assert [line for trial in trials for line in disagreements(trial, trial.world)] == []


def test_they_also_agree_on_the_jobs_as_admitted(trials):
    for trial in trials:
        jobs = [
            replace(resident_shape(pod), rules=admitted_rules(pod, job.rules))
            for pod, job in zip(trial.pods, trial.world.jobs, strict=True)
        ]
        assert disagreements(trial, trial.world._replace(jobs=jobs)) == []


def test_the_known_difference_is_a_namespace_selector_with_only_negative_tests(control_plane, namespaces):
    """Once this fails, kube-scheduler has been fixed, and the generator can give jobs such selectors too."""
    resident = pod(metadata={"namespace": "green", "labels": {"app": "web"}}, nodeName="only")
    rule = {"podAntiAffinity": {REQUIRED: [term(topologyKey=HOST, namespaceSelector=UNAUDITED)]}}
    job = pod(metadata={"namespace": "red"}, affinity=rule)
    trial = run_trial(control_plane, namespaces, [ready_node("only", {"cpu": "1"})], [resident], [job])
    assert "audited" in namespaces["green"]
    assert (trial.world.feasible(), trial.expected) == ([{"only"}], [set()])


def with_rules(shape, **changes):
    return replace(shape, rules=replace(shape.rules, **changes))


def in_jobs(change):
    return lambda world: world._replace(jobs=[change(job) for job in world.jobs])


def in_nodes(change):
    return lambda world: world._replace(nodes=[change(node) for node in world.nodes])


def in_residents(**changes):
    return lambda world: world._replace(residents=[(node, with_rules(pod, **changes)) for node, pod in world.residents])


def in_rules(**changes):
    return in_jobs(lambda job: with_rules(job, **changes))


def in_each(*fields, **changes):
    def change(job):
        return with_rules(job, **{f: tuple(replace(rule, **changes) for rule in getattr(job.rules, f)) for f in fields})

    return in_jobs(change)


def plenty_of(resource):
    return in_nodes(lambda node: replace(node, capacity=node.capacity | {resource: 2**50}))


# How to take each constraint out of a world. These can only keep a job off a node.
RESTRICTIONS = {
    "cpu": plenty_of("cpu"),
    "memory": plenty_of("memory"),
    "ephemeral storage": plenty_of("ephemeral-storage"),
    "extended resources": plenty_of(GPU),
    "pod slots": plenty_of(PODS),
    "node selector": in_rules(node_selector=()),
    "node affinity": in_rules(required_nodes=None),
    "taints": in_nodes(lambda node: replace(node, taints=())),
    "cordon": in_nodes(lambda node: replace(node, cordoned=False)),
    "host ports": in_rules(host_ports=()),
    "pod affinity": in_rules(pod_affinity=()),
    "pod anti-affinity": in_rules(pod_anti_affinity=()),
    "residents' anti-affinity": in_residents(pod_anti_affinity=()),
    "topology spread": in_rules(spread=()),
    "minDomains": in_each("spread", min_domains=1),
}
# These can turn an answer either way.
MODIFIERS = {
    "namespaces": in_each("pod_affinity", "pod_anti_affinity", namespaces=()),
    "namespaceSelector": in_each("pod_affinity", "pod_anti_affinity", namespace_selector=None),
    "nodeAffinityPolicy": in_each("spread", honour_affinity=True),
    "nodeTaintsPolicy": in_each("spread", honour_taints=False),
    "terminating residents": in_residents(terminating=False),
}


def answers_with_and_without(trials, remove):
    for trial in trials:
        yield from zip(trial.expected, remove(trial.world).feasible(), strict=True)


@pytest.mark.parametrize("name", RESTRICTIONS)
def test_each_restriction_alone_parted_the_nodes_that_a_job_may_and_may_not_go_on(trials, name):
    pairs = answers_with_and_without(trials, RESTRICTIONS[name])
    assert any(allowed and without - allowed for allowed, without in pairs)


@pytest.mark.parametrize("name", MODIFIERS)
def test_each_modifier_alone_turned_answers_both_ways(trials, name):
    turned = Counter()
    for allowed, without in answers_with_and_without(trials, MODIFIERS[name]):
        turned.update(yes=len(allowed - without), no=len(without - allowed))
    assert min(turned["yes"], turned["no"]) > 0, turned


def test_tolerations_opened_tainted_and_cordoned_nodes(trials):
    opened = [
        node
        for trial in trials
        for allowed, without in answers_with_and_without([trial], in_rules(tolerations=()))
        for node in trial.world.nodes
        if node.name in allowed - without
    ]
    assert any(node.taints and not node.cordoned for node in opened)
    assert any(node.cordoned and not node.taints for node in opened)
