"""deploy/kubernetes, applied as its page says, and then run from what the API server stored."""

import http.client
import itertools
import json
import secrets
import shlex
import shutil
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

import berth
from berth_api.v1.admin_pb2 import ListServicesRequest
from berth_api.v1.admin_pb2_grpc import AdminServiceStub
from berth_api.v1.files_pb2 import FindChunksRequest, FinishUploadRequest, WriteChunkRequest
from berth_api.v1.files_pb2_grpc import FileServiceStub
from berth_runtime.archives.packing import pack, scan
from berth_runtime.config.loader import load_config
from tests.support.kubernetes.api import Api, ApiError
from tests.support.kubernetes.objects import NODES, PODS, ready_node
from tests.support.kubernetes.programs import PROJECT
from tests.support.local_pods import UNSHARE, LocalPods, selects
from tests.support.mesh import BERTH, wait_until
from tests.support.postgres import shared_postgres
from tests.support.s3 import BUCKET, shared_s3
from tests.support.simulated import reach

PAGE = (PROJECT / "docs/operating/deploy-kubernetes.md").read_text()
SCHEDULER = ("submit", "sampler", "decision", "commit", "rebalancer")
OUTSIDE = {"ledger": 5432, "api-server": 6443, "https": 443}  # The store is reached by HTTPS.
DIALS = {
    "submit": {"sampler", "decision", "commit", "rebalancer", "agent", "ledger", "https"},
    "sampler": {"decision", "agent"},
    "decision": {"commit"},
    "commit": {"agent", "ledger"},
    "rebalancer": {"agent", "ledger"},
    "console": {"submit", "https"},
    "agent": {"api-server", "https"},
}


def documented(start):
    return [shlex.split(line, comments=True)[1:] for line in PAGE.splitlines() if line.startswith(start)]


def main_port(pod):
    return pod.port("https" if pod.component == "console" else "grpc")


def of_kind(objects, kind):
    return [each for each in objects if each["kind"] == kind]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("deployment")


@pytest.fixture(scope="module")
def objects(control_plane):
    strictly = "--validate=strict", "--warnings-as-errors", "--output=json"
    applied = [
        control_plane.kubectl("apply", "-k", PROJECT / path, *strictly) for *_, path in documented("kubectl apply")
    ]
    assert len(applied) == 2
    return [each for result in applied for each in json.loads(result.stdout)["items"]]


@pytest.fixture(scope="module")
def pods(control_plane, objects, folder):
    with closing(LocalPods(control_plane, objects, folder)) as pods:
        yield pods


@pytest.fixture(scope="module")
def clients(control_plane, pods, folder):
    """Start every pod, and give a client of each Submit."""
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("unshare cannot make namespaces here")
    (certs,) = documented("berth certs")
    hosts = [f"--host={pod.ip}" for pod in pods.of("submit")]
    subprocess.run([*BERTH, *certs, *hosts], cwd=folder, check=True, capture_output=True)
    token, url = secrets.token_hex(32), shared_postgres().new_database(migrated=False)
    (folder / "admin-token").write_text(f"{token}\n")
    shutil.copy(shared_s3().credentials_file, folder / "store-credentials")
    path = "/api/v1/namespaces/berth-scheduler/configmaps/berth"
    settings = control_plane.api.get(path)["data"]["berth.yaml"]
    settings = settings.replace("your-bucket", BUCKET).replace("https://your-s3-server.invalid", shared_s3().endpoint)
    control_plane.api.patch(path, {"data": {"berth.yaml": settings}})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for command in documented("kubectl -n"):
            if "secret" in command:
                control_plane.kubectl(*(word.replace("$LEDGER_URL", url) for word in command))
    control_plane.api.post(NODES, ready_node("a", {"cpu": "4"}))

    for pod in pods.of("commit"):  # Both at once, as on a first installation.
        pods.start(pod, *pod.spec["initContainers"])
    for pod in pods.of("commit"):
        assert pod.process.wait(60) == 0, pod.log()
    for pod in pods.all:
        pods.start(pod)
    for pod in pods.all:
        await_probe(pod, "startupProbe")
    authority = folder / "certs" / "ca.crt"
    clients = [
        berth.Client(f"{pod.ip}:{pod.port('grpc')}", token=token, ca_file=authority) for pod in pods.of("submit")
    ]
    wait_until(lambda: all(cluster.ready for client in clients for cluster in client.clusters()), interval=0.1)
    yield clients
    for client in clients:
        client.close()


def await_probe(pod, probe):
    def passes():
        assert pod.process.poll() is None, pod.log()
        with grpc.insecure_channel(f"{pod.ip}:{pod.container[probe]['grpc']['port']}") as channel:
            try:
                return HealthStub(channel).Check(HealthCheckRequest(), timeout=5).status == HealthCheckResponse.SERVING
            except grpc.RpcError:
                return False

    wait_until(passes, timeout=120, interval=0.1)


def test_the_namespaces_admit_these_pods_and_none_that_is_less_restricted(control_plane, pods):
    for pod in pods.all:
        path = f"/api/v1/namespaces/{pod.namespace}/pods"
        manifest = {"metadata": {"name": pod.name}, "spec": pod.spec}
        control_plane.api.post(path, manifest, dryRun="All", fieldValidation="Strict")
        with pytest.raises(ApiError, match=r"violates PodSecurity.*restricted"):
            control_plane.api.post(path, manifest | {"spec": pod.spec | {"securityContext": {}}}, dryRun="All")
        assert pod.container["securityContext"]["readOnlyRootFilesystem"]
        assert pod.container["resources"]["requests"].keys() == {"cpu", "memory"}


def test_each_service_has_copies_and_a_budget_but_the_agent_is_alone(objects, pods):
    assert not of_kind(objects, "Secret")
    assert [each["spec"]["replicas"] for each in of_kind(objects, "StatefulSet")] == [len(pods.of("agent"))] == [1]
    budgets = [each["spec"]["selector"] for each in of_kind(objects, "PodDisruptionBudget")]
    covered = [[pod.component for pod in pods.all if selects(budget, pod.labels)] for budget in budgets]
    assert sorted(covered) == [[name, name] for name in sorted(SCHEDULER)]
    for service in of_kind(objects, "Service"):
        (port,) = service["spec"]["ports"]
        assert {pod.port(port["targetPort"]) for pod in pods.behind(service)} == {port["port"]}


def test_the_maps_load_and_keep_state_on_a_writable_volume(objects, pods, tmp_path):
    maps = {each["metadata"]["namespace"]: each["data"]["berth.yaml"] for each in of_kind(objects, "ConfigMap")}
    for pod in pods.all:
        (tmp_path / "berth.yaml").write_text(maps[pod.namespace])
        state = load_config(tmp_path / "berth.yaml").state_dir
        (mount,) = (each for each in pod.container["volumeMounts"] if Path(each["mountPath"]) == state)
        (volume,) = (each for each in pod.spec["volumes"] if each["name"] == mount["name"])
        assert not mount.get("readOnly")
        assert ("persistentVolumeClaim" if pod.component == "agent" else "emptyDir") in volume


def test_the_policies_allow_the_connections_of_the_architecture_and_no_others(objects, pods):
    def lets(pod, direction, peer, port):
        """A peer of None is outside the cluster."""
        policies = [
            policy["spec"]
            for policy in of_kind(objects, "NetworkPolicy")
            if policy["metadata"]["namespace"] == pod.namespace
            and selects(policy["spec"]["podSelector"], pod.labels)
            and direction.title() in policy["spec"]["policyTypes"]
        ]
        neighbour = peer is not None and peer.namespace == pod.namespace
        for rule in (rule for policy in policies for rule in policy.get(direction, [])):
            peers = rule.get("from") or rule.get("to")
            named = neighbour and any(
                selects(each["podSelector"], peer.labels) for each in peers or [] if "podSelector" in each
            )
            if {"port": port, "protocol": "TCP"} in rule["ports"] and (named or not peers):
                return True
        return not policies

    for caller in pods.all:
        allowed = {name for name, port in OUTSIDE.items() if lets(caller, "egress", None, port)}
        for callee in pods.all:
            port = main_port(callee)
            if lets(caller, "egress", callee, port) and lets(callee, "ingress", caller, port):
                allowed.add(callee.component)
        assert allowed == DIALS[caller.component], caller.name
        assert lets(caller, "egress", None, 53)
        for submit in pods.of("submit"):
            port = submit.port("gateway")
            reaches = lets(caller, "egress", submit, port) and lets(submit, "ingress", caller, port)
            assert reaches == ("agent" in DIALS[caller.component]), caller.name
    ports = [(pod, port) for pod in pods.all for port in pod.container["ports"]]
    public = {(pod.component, port["name"]) for pod, port in ports if lets(pod, "ingress", None, port["containerPort"])}
    assert public == {("submit", "grpc"), ("console", "https"), ("agent", "grpc")}


@pytest.mark.usefixtures("objects")
def test_the_agent_has_exactly_the_documented_rights(control_plane):
    def rights(account, namespace):
        token = control_plane.api.post(f"/api/v1/namespaces/berth/serviceaccounts/{account}/token", {"spec": {}})
        api = Api(control_plane.port, control_plane.certificate, token["status"]["token"])
        review = api.post("/apis/authorization.k8s.io/v1/selfsubjectrulesreviews", {"spec": {"namespace": namespace}})
        rules = review["status"]["resourceRules"]
        suffixes = {"metrics.k8s.io": ".metrics.k8s.io"}  # Its resource is called pods too.
        return {
            (resource + suffixes.get(group, ""), verb)
            for rule in rules
            for group, resource, verb in itertools.product(rule["apiGroups"], rule["resources"], rule["verbs"])
        }

    table = (PROJECT / "docs/fleet/kubernetes.md").read_text().split("| Where | Resource | Verbs |")[1].split("\n\n")[0]
    everywhere, listed, place = set(), set(), ""
    for row in table.splitlines()[2:]:
        where, resources, verbs = (cell.split(" (")[0].strip() for cell in row.split("|")[1:4])
        place = where or place
        granted = {(resource, verb) for resource in resources.split(", ") for verb in verbs.split(", ")}
        (everywhere if place == "the whole cluster" else listed).update(granted)
    control_plane.api.post("/api/v1/namespaces/berth/serviceaccounts", {"metadata": {"name": "anyone"}})
    anyones = rights("anyone", "default")
    assert rights("berth-agent", "default") - anyones == everywhere | listed
    assert rights("berth-agent", "berth") - anyones == everywhere


@pytest.mark.usefixtures("clients")
def test_every_copy_is_found_and_answers_on_its_ports(pods, folder):
    def answering(submit):
        authority = grpc.ssl_channel_credentials((folder / "certs" / "ca.crt").read_bytes())
        metadata = (("authorization", f"Bearer {(folder / 'admin-token').read_text().strip()}"),)
        with grpc.secure_channel(f"{submit.ip}:{submit.port('grpc')}", authority) as channel:
            listed = AdminServiceStub(channel).ListServices(ListServicesRequest(), metadata=metadata, timeout=30)
        return {(each.service, each.address) for each in listed.services if not each.message}

    copies = {(name, f"{pod.ip}:{pod.port('grpc')}") for name in SCHEDULER[1:] for pod in pods.of(name)}
    for submit in pods.of("submit"):
        wait_until(lambda submit=submit: answering(submit) > copies, interval=0.1)
    for pod in pods.all:
        await_probe(pod, "readinessProbe")
        await_probe(pod, "livenessProbe")
        with closing(http.client.HTTPConnection(pod.ip, pod.port("metrics"), timeout=30)) as connection:
            connection.request("GET", "/metrics")
            assert connection.getresponse().status == 200


@pytest.mark.usefixtures("clients")
def test_what_one_submit_stores_the_other_can_read(pods, folder):
    authority = grpc.ssl_channel_credentials((folder / "certs" / "ca.crt").read_bytes())
    options = {"metadata": (("authorization", f"Bearer {(folder / 'admin-token').read_text().strip()}"),)}
    (folder / "project").mkdir()
    (folder / "project/train.py").write_text("pass")
    with ExitStack() as stack:
        first, second = (
            FileServiceStub(stack.enter_context(grpc.secure_channel(f"{pod.ip}:{pod.port('grpc')}", authority)))
            for pod in pods.of("submit")
        )
        found = scan(folder / "project", first.FindChunks(FindChunksRequest(), **options).limits)
        written = []

        def write(digest, data):
            written.append(first.WriteChunk(WriteChunkRequest(digest=digest, data=data), **options))

        digest = pack(folder / "project", found.entries, write)
        second.FinishUpload(FinishUploadRequest(digest=digest), **options)  # It reads the archive's index.
    assert len(shared_s3().objects().list("berth/chunks").collect()) == len(written) > 1


@pytest.mark.usefixtures("clients")
def test_the_console_reaches_submit_without_the_services_key(pods, folder):
    (pod,) = pods.of("console")
    assert [file.name for file in pod.root.rglob("*.key")] == ["public.key"]
    address, token = f"{pod.ip}:{main_port(pod)}", (folder / "admin-token").read_text().strip()
    with closing(http.client.HTTPConnection(address, timeout=30)) as connection:  # On loopback it has no TLS.
        headers = {"Origin": f"http://{address}", "Authorization": f"Bearer {token}"}
        connection.request("POST", "/sign-in/link", headers=headers)
        assert connection.getresponse().status == 200


def test_a_job_is_bound_with_the_pods_credentials_and_outlasts_its_agent(control_plane, clients, pods):
    first, second = clients
    job = first.submit(berth.JobSpec(image="box", command=["true"], requests={"cpu": "1"}))
    reach(second, job, "placed")
    (bound,) = wait_until(lambda: [pod for pod in control_plane.api.get(PODS)["items"] if pod["spec"].get("nodeName")])

    listeners = {(pod.ip, main_port(pod)): pod.component for pod in pods.all}
    listeners |= {("127.0.0.1", shared_postgres().port): "ledger", ("127.0.0.1", control_plane.port): "api-server"}
    listeners["127.0.0.1", urlsplit(shared_s3().endpoint).port] = "https"
    for pod in pods.all:
        connections = [each for each in psutil.Process(pod.process.pid).net_connections("tcp") if each.raddr]
        own = {port["containerPort"] for port in pod.container["ports"]}
        dialled = [each.raddr for each in connections if each.laddr.port not in own]
        peers = {listeners[ip.removeprefix("::ffff:"), port] for ip, port in dialled}
        assert peers <= DIALS[pod.component], pod.name
        assert peers or pod.component in ("decision", "console")  # One that has had no work may have dialled nobody.

    (agent,) = pods.of("agent")
    agent.process.terminate()
    assert agent.process.wait(30) == 0
    status = {"name": bound["spec"]["containers"][0]["name"], "state": {"terminated": {"exitCode": 0}}}
    ended = {"status": {"phase": "Succeeded", "containerStatuses": [status]}}
    control_plane.api.patch(f"{PODS}/{bound['metadata']['name']}/status", ended)
    pods.start(agent)
    assert [run.uid for run in reach(second, job, "succeeded").runs] == [bound["metadata"]["uid"]]


@pytest.mark.usefixtures("objects")
def test_a_new_image_tag_applies_over_the_old_and_migrates_with_it(control_plane, tmp_path):
    images = []
    for *_, path in documented("kubectl apply"):
        settings = shutil.copytree(PROJECT / path, tmp_path / path) / "kustomization.yaml"
        settings.write_text(settings.read_text().replace("newTag: latest", "newTag: v2_RC"))
        for each in json.loads(control_plane.kubectl("apply", "-k", settings.parent, "--output=json").stdout)["items"]:
            spec = each.get("spec", {}).get("template", {}).get("spec", {})
            images += [
                (one["args"][0], one["image"]) for one in spec.get("initContainers", []) + spec.get("containers", [])
            ]
    assert set(images) == {("migrate", "berth:v2_RC"), ("serve", "berth:v2_RC")}
