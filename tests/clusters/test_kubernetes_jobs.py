"""Jobs from the command line to a real kubelet, with no more rights than Berth's own manifest grants."""

import getpass
import json
import secrets

import pytest

import berth
from tests.support.kubernetes_agent import agent_kubeconfig, make_namespace
from tests.support.mesh import Mesh, wait_until
from tests.support.stored_logs import wait_for_store

IMAGE = "localhost/box:1"
TEAM = "/api/v1/namespaces/team"
UNTIL_STOPPED = "trap 'echo goodbye; exit 143' TERM; echo hello; sleep 300 & wait"


@pytest.fixture(scope="module")
def mesh(real_cluster, tmp_path_factory):
    kubeconfig = agent_kubeconfig(real_cluster)
    make_namespace(real_cluster, "team")
    for account in ("runner", "guest"):
        real_cluster.api.post(f"{TEAM}/serviceaccounts", {"metadata": {"name": account}})
    cluster = {
        "name": "lab",
        "connector": "kubernetes",
        "kubeconfig": kubeconfig,
        "namespace": None,
        "users": {getpass.getuser(): {"namespace": "team", "serviceAccount": "runner"}},
        "allowedServiceAccounts": ["guest"],
        "logLimitBytes": 100_000,
    }
    with Mesh(tmp_path_factory.mktemp("mesh"), {"clusters": [cluster]}, ledger="sqlite") as mesh:
        yield mesh
        mesh.cancel_all()


@pytest.fixture(scope="module")
def client(mesh):
    return mesh.client()


@pytest.fixture
def api(real_cluster):
    return real_cluster.api


def container(script, name="main", **fields):
    return {"name": name, "image": IMAGE, "command": ["sh", "-c", script], **fields}


def submit(client, script="true", metadata=None, **spec):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "test", **(metadata or {})}}
    pod["spec"] = {"containers": [container(script)], "terminationGracePeriodSeconds": 2, **spec}
    return client.submit_files(berth.Manifest(json.dumps(pod))).ids[0]


def pods_of(api, job_id):
    pods = api.get(f"{TEAM}/pods", labelSelector="run.berth/cluster=lab")["items"]
    return [pod for pod in pods if pod["metadata"]["annotations"]["run.berth/job-id"] == job_id]


def pod_in_state(client, api, job_id, state):
    wait_until(lambda: client.get(job_id).state == state)
    (pod,) = pods_of(api, job_id)
    return pod


def path_of(pod):
    return f"{TEAM}/pods/{pod['metadata']['name']}"


def wait_for_words(mesh, job_id, words):
    return wait_until(lambda: words in (why := mesh.cli("why", job_id).stdout) and why, interval=0.3)


def log_of(client, job_id):
    return b"".join(chunk.data for chunk in client.logs(job_id)).decode()


def test_run_prints_the_output_and_exits_with_the_code(mesh):
    result = mesh.cli("run", "--image", IMAGE, "--", "sh", "-c", "echo one; printf two; exit 7", check=False)
    assert (result.stdout, result.returncode) == ("one\ntwo", 7)


def test_a_log_outlives_its_pod_up_to_the_limit(mesh, client, api):
    short, long = submit(client, "echo kept"), submit(client, "seq 100000")
    assert [job.state for job in client.wait_many([short, long], timeout=60)] == ["succeeded"] * 2
    wait_until(lambda: not pods_of(api, short) and not pods_of(api, long))
    assert mesh.cli("logs", short).stdout == "kept\n"
    kept, _, note = log_of(client, long).rpartition("\n[berth: ")
    assert kept == "".join(f"{number}\n" for number in range(1, 100_001))[:100_000]
    assert "100,000 bytes" in note


def test_a_log_outlives_the_agents_copy_and_an_empty_one_is_not_called_lost(mesh, client, api):
    ids = [submit(client, "echo stored; echo away"), submit(client)]
    jobs = client.wait_many(ids, timeout=60)
    wait_until(lambda: not any(pods_of(api, job_id) for job_id in ids))
    wait_for_store(mesh, *ids)
    for job in jobs:
        (mesh.state_dir / "clusters/lab/logs" / f"{job.runs[0].uid}.log").unlink()
    assert [mesh.cli("logs", "--tail", 1, job_id).stdout for job_id in ids] == ["away\n", ""]


def test_a_followed_job_can_be_cancelled_and_keeps_its_last_words(mesh, client, api):
    job_id = submit(client, UNTIL_STOPPED)
    follower = mesh.spawn("logs", "--follow", job_id)
    assert follower.stdout.readline() == "hello\n"
    assert [chunk.data for chunk in client.logs(job_id, tail=1)] == [b"hello\n"]
    mesh.cli("cancel", job_id)
    assert follower.communicate(timeout=60)[0] == "goodbye\n"
    job = client.wait(job_id, timeout=60)
    assert (job.state, job.runs[0].end_reason) == ("cancelled", "cancelled")
    wait_until(lambda: not pods_of(api, job_id))
    assert log_of(client, job_id) == "hello\ngoodbye\n"


def test_secrets_volumes_and_sidecars_reach_the_pod(client, api):
    api.post(f"{TEAM}/secrets", {"metadata": {"name": "motto"}, "stringData": {"text": "steady"}})
    shared = {"volumeMounts": [{"name": "shared", "mountPath": "/shared"}]}
    secret = {"env": [{"name": "MOTTO", "valueFrom": {"secretKeyRef": {"name": "motto", "key": "text"}}}]}
    helper = "trap 'exit 9' TERM; echo helping; echo passed > /shared/a; mv /shared/a /shared/note; sleep 300 & wait"
    job_id = submit(
        client,
        volumes=[{"name": "shared", "emptyDir": {}}],
        initContainers=[container(helper, "helper", restartPolicy="Always", **shared)],
        containers=[container("until cat /shared/note 2>&-; do sleep 0.1; done; echo $MOTTO", **shared, **secret)],
    )
    assert client.wait(job_id, timeout=60).exit_code == 0
    assert sorted(log_of(client, job_id).splitlines()) == ["[helper] helping", "passed", "steady"]


def test_an_export_of_one_of_berths_pods_runs_again(real_cluster, client, api):
    first = submit(client, UNTIL_STOPPED, {"annotations": {"example.com/note": "kept"}})
    pod = pod_in_state(client, api, first, "running")
    assert pod["spec"]["serviceAccountName"] == "runner"
    exported = real_cluster.kubectl("get", "pod", "-n", "team", pod["metadata"]["name"], "-o", "yaml").stdout
    (second,) = client.submit_files(berth.Manifest(exported)).ids
    assert pod_in_state(client, api, second, "running")["metadata"]["annotations"]["example.com/note"] == "kept"
    client.cancel([first, second])
    assert [job.state for job in client.wait_many([first, second], timeout=60)] == ["cancelled"] * 2


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"hostAliass": []}, 'unknown field "spec.hostAliass"'),
        ({"priorityClassName": "royal"}, "no PriorityClass with name royal"),
        ({"serviceAccountName": "default"}, "allowedServiceAccounts"),
    ],
)
def test_a_refused_pod_fails_its_job_with_the_reason(client, api, spec, words):
    job = client.wait(submit(client, **spec), timeout=60)
    assert (job.state, job.runs, pods_of(api, job.id)) == ("failed", (), [])
    assert words in job.message


def test_a_job_waits_for_the_namespaces_quota(mesh, client, api):
    quota = f"{TEAM}/resourcequotas/closed"
    api.post(f"{TEAM}/resourcequotas", {"metadata": {"name": "closed"}, "spec": {"hard": {"pods": "0"}}})
    try:
        wait_until(lambda: api.get(quota)["status"].get("used"))
        job_id = submit(client, serviceAccountName="guest")
        wait_for_words(mesh, job_id, "exceeded quota: closed")
    finally:
        api.delete(quota)
    job = client.wait(job_id, timeout=60)
    assert (job.state, len(job.runs)) == ("succeeded", 1)


def test_a_job_that_names_another_namespace_says_so(mesh, client):
    job_id = submit(client, metadata={"namespace": "default"})
    assert 'mapped to "team"' in wait_for_words(mesh, job_id, 'names the namespace "default"')
    client.cancel(job_id)


def test_why_shows_an_image_that_cannot_be_pulled(mesh, client):
    job_id = submit(client, containers=[container("true", image="localhost/absent:1")])
    assert "localhost/absent:1" in wait_for_words(mesh, job_id, "cannot pull its image")
    client.cancel(job_id)
    assert client.wait(job_id, timeout=60).state == "cancelled"


def test_eviction_and_deletion_by_hand_each_end_the_run_with_that_reason(client, api):
    jobs = submit(client, UNTIL_STOPPED), submit(client, "trap 'exit 0' TERM; echo hello; sleep 300 & wait")
    evicted, deleted = (pod_in_state(client, api, job_id, "running") for job_id in jobs)
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": evicted["metadata"]["name"]}}
    api.post(f"{path_of(evicted)}/eviction", eviction)
    api.delete(path_of(deleted))
    ended = client.wait_many(jobs, timeout=60)
    assert [(job.state, job.runs[0].end_reason) for job in ended] == [("failed", "evicted"), ("failed", "deleted")]


@pytest.mark.parametrize(
    "spec",
    [
        {"containers": [container("", command=["no-such-program"])]},
        {"os": {"name": "windows"}},
    ],
)
def test_a_job_that_can_never_start_fails(client, spec):
    job = client.wait(submit(client, **spec), timeout=60)
    assert (job.state, [run.end_reason for run in job.runs]) == ("failed", ["start_failed"])


def test_a_gated_pod_is_left_to_the_scheduler_and_a_kubelets_refusal_costs_no_retry(mesh, real_cluster, client, api):
    port = {"ports": [{"containerPort": 80, "hostPort": 20_000 + secrets.randbelow(10_000)}]}
    job_id = submit(client, containers=[container("true", **port)], schedulingGates=[{"name": "example.com/wait"}])
    wait_for_words(mesh, job_id, "scheduling gate example.com/wait")
    first = pod_in_state(client, api, job_id, "placed")
    assert (first["spec"].get("nodeName"), first["spec"]["schedulingGates"]) == (None, [{"name": "example.com/wait"}])

    # Play a scheduler that binds the pod although a rival has just taken its port.
    spec = {"nodeName": real_cluster.node, "containers": [container(UNTIL_STOPPED, **port)]}
    rival = api.post(f"{TEAM}/pods", {"metadata": {"name": "rival"}, "spec": spec})
    wait_until(lambda: api.get(path_of(rival))["status"]["phase"] == "Running")
    api.patch(path_of(first), {"spec": {"schedulingGates": None}})
    binding = {"metadata": {"name": first["metadata"]["name"]}, "target": {"name": real_cluster.node}}
    api.post(f"{path_of(first)}/binding", binding)
    wait_until(lambda: client.get(job_id).runs[0].end_reason)
    api.delete(path_of(rival))

    wait_until(lambda: len(client.get(job_id).runs) == 2)
    api.patch(path_of(pod_in_state(client, api, job_id, "placed")), {"spec": {"schedulingGates": None}})
    job = client.wait(job_id, timeout=60)
    assert [run.end_reason for run in job.runs] == ["refused", "completed"]
    assert "NodePorts" in job.runs[0].message


def test_a_pods_shared_memory_and_threads_follow_its_requests_unless_it_sets_them(mesh, client):
    script = "echo $(($(stat -f -c '%b * %S' /dev/shm) >> 20)) $OMP_NUM_THREADS"
    own = container(
        script,
        resources={"requests": {"cpu": "100m", "memory": "200Mi"}},
        env=[{"name": "OMP_NUM_THREADS", "value": "7"}],
        volumeMounts=[{"name": "own", "mountPath": "/dev/shm"}],
    )
    volume = {"name": "own", "emptyDir": {"medium": "Memory", "sizeLimit": "10Mi"}}
    job_id = submit(client, containers=[own], volumes=[volume])
    sized = mesh.cli("run", "--image", IMAGE, "--cpu=100m", "--memory=200Mi", "--", "sh", "-c", script)
    assert sized.stdout == "200 1\n"
    mesh.cli("wait", job_id)
    assert mesh.cli("logs", job_id).stdout == "10 7\n"
