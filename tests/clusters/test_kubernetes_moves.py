"""Workloads and plans of moves, under the real Deployment and disruption controllers and the shipped rights."""

import json
from collections import Counter
from contextlib import suppress

import grpc
import pytest

import berth
from berth_api.v1 import workloads_pb2 as pb
from berth_api.v1.workloads_pb2_grpc import WorkloadServiceStub
from tests.support.kubernetes.kubelets import Kubelets, is_healthy
from tests.support.kubernetes.objects import NODES, PODS, ready_node
from tests.support.kubernetes_agent import RBAC, agent_kubeconfig
from tests.support.mesh import Mesh, wait_until
from tests.support.simulated import reach
from tests.support.users import bearer

APPS = "/apis/apps/v1/namespaces/default"
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
QUOTAS = "/api/v1/namespaces/default/resourcequotas"
ROLES = "/apis/rbac.authorization.k8s.io/v1/clusterroles"


@pytest.fixture(scope="module")
def mesh(tmp_path_factory, control_plane):
    control_plane.start_controllers("deployment", "replicaset", "disruption")
    lab = {"name": "lab", "connector": "kubernetes", "kubeconfig": agent_kubeconfig(control_plane)}
    with Mesh(tmp_path_factory.mktemp("mesh"), {"clusters": [lab], "moveDeadlineSeconds": 10}) as mesh:
        yield mesh


@pytest.fixture
def lab(mesh, control_plane):
    api = control_plane.api
    with Kubelets(api) as kubelets:
        lab = Lab(mesh.client(), api, kubelets)
        yield lab
        for plan in lab.client.plans():
            if not plan.state.is_final:
                with suppress(berth.BerthError):  # It may have ended since it was listed.
                    lab.client.cancel_plan(plan.id)
        mesh.cancel_all()
        for node in lab.client.nodes().nodes:
            if node.cordoned:  # By a drain, and it would outlast the node.
                mesh.cli("nodes", "uncordon", node.name, "--cluster", "lab")

    def is_cleared():  # A controller that is behind makes one more.
        for path in (f"{APPS}/deployments", f"{APPS}/replicasets", BUDGETS, QUOTAS, PODS, NODES):
            api.delete(path, gracePeriodSeconds=0)
        return not (lab.client.nodes().nodes or api.get(f"{APPS}/replicasets")["items"] or api.get(PODS)["items"])

    wait_until(is_cleared)


class Lab:
    def __init__(self, client, api, kubelets):
        self.client, self.api, self.kubelets = client, api, kubelets

    def add_nodes(self, **cpus):
        for name, cpu in cpus.items():
            self.api.post(NODES, ready_node(name, {"cpu": str(cpu)}))
        wait_until(lambda: cpus.keys() <= {node.name for node in self.client.nodes().nodes})

    def deploy(self, app, replicas, **spec):
        template = pod(app, **spec)
        selector = {"matchLabels": {"app": app}}
        spec = {"replicas": replicas, "selector": selector, "template": template}
        self.api.post(f"{APPS}/deployments", {"metadata": {"name": app}, "spec": spec})

    def protect(self, app, least, healthy):
        spec = {"minAvailable": least, "selector": {"matchLabels": {"app": app}}}
        self.api.post(BUDGETS, {"metadata": {"name": app}, "spec": spec})
        wait_until(lambda: self.api.get(f"{BUDGETS}/{app}")["status"]["currentHealthy"] == healthy)

    def places(self, app):
        return sorted(each["spec"]["nodeName"] for each in self.kubelets.pods(app) if is_healthy(each))

    def reach(self, app, *nodes):
        wait_until(lambda: self.places(app) == list(nodes))

    def why_unbound(self, app):
        conditions = [found for each in self.kubelets.pods(app) for found in each["status"].get("conditions", ())]
        return "".join(each["message"] for each in conditions if each.get("reason") == "Unschedulable")

    def move(self, app, target):
        (only,) = self.kubelets.pods(app)
        return f"default/{only['metadata']['name']}", only["spec"]["nodeName"], target

    def submit(self, app):
        job = berth.JobSpec(
            ["true"], image="box", requests={"cpu": 1}, labels={"app": app}, annotations={"berth/movable": "true"}
        )
        return self.client.submit(job)

    def end_of(self, plan):
        return wait_until(lambda: (now := self.client.get_plan(plan.id)).state.is_final and now)

    def hear(self, plan, words):
        wait_until(lambda: any(words in move.message for move in self.client.get_plan(plan.id).moves))

    def mark(self):
        return len(self.kubelets.history) - 1

    def fewest_healthy(self, app, since):
        return min(sum(map(is_healthy, pods)) for pods in self.kubelets.states(app, since))

    def most_on_a_node(self):
        """Every pod here takes one CPU. A kubelet's last deletion is two writes, and the first frees the room."""
        nodes = (
            [
                each["spec"].get("nodeName")
                for each in pods.values()
                if each["metadata"].get("deletionGracePeriodSeconds") != 0
            ]
            for pods in self.kubelets.history
        )
        return max(count for names in nodes for name, count in Counter(names).items() if name)


def pod(app, **spec):
    container = {"name": "main", "image": "box", "resources": {"requests": {"cpu": "1"}}}
    return {"metadata": {"labels": {"app": app}}, "spec": {"schedulerName": "berth", "containers": [container]} | spec}


def bare_pod(app, **spec):
    return pod(app, **spec) | {"metadata": {"name": app, "labels": {"app": app}}}


def two_replicas_on_each_of_a_and_b(lab):
    lab.add_nodes(a=2, b=2)
    lab.deploy("web", 4)
    lab.reach("web", "a", "a", "b", "b")
    lab.protect("web", 3, healthy=4)
    for name in "ab":  # Now a replacement would choose these by itself.
        lab.api.patch(f"{NODES}/{name}/status", {"status": {"allocatable": {"cpu": "64"}}})
    lab.add_nodes(c=2, d=2)


def test_pods_and_jobs_share_room_and_a_pod_that_waits_says_why(lab):
    lab.add_nodes(a=2)
    job = lab.submit("job")
    reach(lab.client, job, "running")
    claim = {"name": "data", "persistentVolumeClaim": {"claimName": "unbound"}}
    lab.api.post(PODS, bare_pod("claiming", volumes=[claim]))
    lab.api.post(PODS, bare_pod("choosy", nodeSelector={"disk": "fast"}))
    lab.api.post(PODS, bare_pod("gated", schedulingGates=[{"name": "example.com/wait"}]))
    lab.api.post(PODS, bare_pod("inert", schedulerName="berth-reserved"))
    copied = bare_pod("foreign-run")
    copied["metadata"]["annotations"] = {"run.berth/pod-name": "foreign-run"}
    lab.api.post(PODS, copied)
    lab.deploy("web", 2)
    lab.reach("web", "a")
    wait_until(lambda: "no room on 1 node" in lab.why_unbound("web") and "CPU" in lab.why_unbound("web"))
    assert "volume claim" in lab.why_unbound("claiming")
    assert "no room on 1 node" in lab.why_unbound("choosy")

    lab.client.cancel([job])
    lab.reach("web", "a", "a")
    assert lab.most_on_a_node() == 2
    lab.api.post(NODES, ready_node("fast", {"cpu": "8"}, {"disk": "fast"}))
    lab.reach("choosy", "fast")
    for app in ("claiming", "gated", "inert", "foreign-run"):
        assert "nodeName" not in lab.kubelets.pods(app)[0]["spec"]


def test_a_drain_moves_one_replica_at_a_time_when_the_pdb_allows_no_more(lab):
    """Three of four replicas must stay up, so each move waits until the last replacement is ready."""
    two_replicas_on_each_of_a_and_b(lab)
    since = lab.mark()
    plan = lab.client.plan_moves(drain=["a", "b"])
    assert [move.batch for move in plan.moves] == [1, 2, 3, 4]
    assert sorted(move.target for move in plan.moves) == ["c", "c", "d", "d"]
    lab.client.apply_plan(plan.id)
    ended = lab.end_of(plan)
    assert (ended.state, ended.done_count) == ("succeeded", 4), ended
    lab.reach("web", "c", "c", "d", "d")
    assert lab.fewest_healthy("web", since) == 3

    seen = [each for pods in lab.kubelets.states("web", since) for each in pods]
    evicted = [each for each in seen if "EvictionByEvictionAPI" in str(each["status"])]
    in_order = dict.fromkeys(f"default/{each['metadata']['name']}" for each in evicted)
    assert list(in_order) == [move.subject for move in plan.moves]
    ever_on_a_or_b = {each["metadata"]["uid"] for each in seen if each["spec"].get("nodeName") in ("a", "b")}
    assert len(ever_on_a_or_b) == 4


def test_a_replacement_that_never_gets_ready_stops_the_plan_and_names_the_pdb(lab):
    two_replicas_on_each_of_a_and_b(lab)
    lab.kubelets.unready |= {"c", "d"}
    since = lab.mark()
    plan = lab.client.apply_plan(lab.client.plan_moves(drain=["a", "b"]).id)
    ended = lab.end_of(plan)
    assert (ended.state, ended.done_count) == ("halted", 0)
    assert "PodDisruptionBudget default/web" in ended.message
    assert lab.fewest_healthy("web", since) == len(lab.places("web")) == 3


def test_a_swap_between_two_full_nodes_completes(lab):
    for app, node in (("left", "a"), ("right", "b")):
        lab.add_nodes(**{node: 1})
        lab.deploy(app, 1)
        lab.reach(app, node)
        lab.protect(app, 0, healthy=1)
    waiting = lab.submit("job")  # It would be glad of either node.
    plan = lab.client.plan_moves(moves=[lab.move("left", "b"), lab.move("right", "a")])
    assert [(move.batch, move.ring) for move in plan.moves] == [(1, 1), (1, 1)]
    lab.client.apply_plan(plan.id)
    assert (ended := lab.end_of(plan)).state == "succeeded", ended
    lab.reach("left", "b")
    lab.reach("right", "a")
    assert lab.most_on_a_node() == 1
    assert not lab.client.get(waiting).runs


def test_the_agent_waits_out_a_refused_eviction_and_evicts_no_part_of_its_ring(lab, mesh):
    for app, node in (("left", "a"), ("right", "b")):
        lab.add_nodes(**{node: 1})
        lab.deploy(app, 1)
        lab.reach(app, node)
    lab.protect("left", 1, healthy=1)
    request = pb.MovePodsRequest(cluster="lab", plan_id=1000)
    for app, target in (("left", "b"), ("right", "a")):
        request.moves.add(uid=lab.kubelets.pods(app)[0]["metadata"]["uid"], target=target)
    address = json.loads((mesh.state_dir / "mesh.yaml").read_text())["services"]["agents"]["lab"]
    options = {"metadata": bearer((mesh.state_dir / "service-token").read_text().strip()), "timeout": 30}
    with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        agent = WorkloadServiceStub(channel)

        def statuses():
            return {(each.state, each.budget) for each in agent.MovePods(request, **options).statuses}

        assert statuses() == {(pb.POD_MOVE_STATE_WAITING, "PodDisruptionBudget default/left")}
        assert [is_healthy(each) for each in lab.api.get(PODS)["items"]] == [True, True]
        lab.api.delete(BUDGETS)
        wait_until(lambda: {state for state, _ in statuses()} == {pb.POD_MOVE_STATE_READY})
        agent.ReleasePods(pb.ReleasePodsRequest(plan_id=1000), **options)
    lab.reach("left", "b")


def test_a_replacement_finds_its_target_after_the_agent_is_killed(lab, mesh):
    lab.add_nodes(a=1)
    lab.deploy("web", 1)
    lab.reach("web", "a")
    lab.add_nodes(b=1, roomy=64)
    plan = lab.client.plan_moves(moves=[lab.move("web", "b")])
    # This holds the replacement back.
    lab.api.post(QUOTAS, {"metadata": {"name": "none"}, "spec": {"hard": {"pods": "0"}}})
    lab.api.patch(f"{QUOTAS}/none/status", {"status": {"hard": {"pods": "0"}, "used": {"pods": "0"}}})
    lab.client.apply_plan(plan.id)
    lab.hear(plan, "has no replacement yet")
    mesh.kill("agent-lab")
    lab.api.delete(QUOTAS)
    lab.reach("web", "b")


def test_a_job_is_evicted_only_when_its_budget_allows_and_other_pods_are_fixed(lab):
    lab.add_nodes(a=3)
    job = lab.submit("job")
    reach(lab.client, job, "running")
    lab.api.post(PODS, bare_pod("bare"))
    lab.api.post(PODS, bare_pod("other", schedulerName="default-scheduler", nodeName="a"))
    lab.reach("bare", "a")
    lab.add_nodes(b=3)
    plan = lab.client.plan_moves(drain=["a"])
    fixed = {each.subject: each.reason for each in plan.fixed}
    assert "no controller" in fixed["default/bare"]
    assert "set schedulerName: berth" in fixed["default/other"]

    lab.protect("job", 1, healthy=1)
    since = lab.mark()
    lab.client.apply_plan(plan.id)
    wait_until(lambda: "PodDisruptionBudget default/job" in str(lab.client.get_plan(plan.id)))
    assert lab.fewest_healthy("job", since) == 1
    lab.api.patch(f"{BUDGETS}/job", {"spec": {"minAvailable": 0}})
    assert (ended := lab.end_of(plan)).state == "succeeded", ended
    assert [(run.node, run.end_reason) for run in lab.client.get(job).runs] == [("a", "moved"), ("b", None)]
    assert "EvictionByEvictionAPI" in str(lab.kubelets.states("job", since))


def test_an_agent_without_the_rights_runs_jobs_and_says_what_a_plan_lacks(lab, control_plane):
    def take_away(resource, verb, *roles):
        for role in roles:
            rules = lab.api.get(f"{ROLES}/{role}")["rules"]
            rules = [rule | {"resources": [each for each in rule["resources"] if each != resource]} for rule in rules]
            lab.api.patch(f"{ROLES}/{role}", {"rules": [rule for rule in rules if rule["resources"]]})
        kind, _, part = resource.partition("/")
        asking = "auth", "can-i", verb, kind, f"--subresource={part}", "--as=system:serviceaccount:berth:berth-agent"
        wait_until(lambda: control_plane.kubectl(*asking, check=False).returncode)

    lab.add_nodes(a=1)
    lab.deploy("web", 1)
    lab.reach("web", "a")
    lab.add_nodes(b=1)
    try:
        take_away("pods/eviction", "create", "berth-agent-jobs", "berth-agent-workloads")
        ended = lab.end_of(lab.client.apply_plan(lab.client.plan_moves(drain=["a"]).id))
        assert ended.state == "halted"
        assert 'may not create pods/eviction in the namespace "default"' in ended.message
        take_away("poddisruptionbudgets", "list", "berth-agent-view")
        with pytest.raises(berth.BerthError, match="may not list poddisruptionbudgets"):
            lab.client.plan_moves(drain=["a"])
        assert reach(lab.client, lab.submit("job"), "running").node == "b"  # So the halted plan keeps no room.
    finally:
        control_plane.kubectl("apply", "-f", RBAC)
