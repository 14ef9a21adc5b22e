"""Uploads, results and checkpoints on a real kubelet, with no more rights than Berth's own manifests grant."""

import hashlib
import json
import os
import random
import signal

import pytest

import berth
from tests.support.file_service import write_files
from tests.support.gang_jobs import log_of, members_of
from tests.support.kubernetes_agent import agent_kubeconfig, make_namespace
from tests.support.mesh import Mesh, wait_until
from tests.support.podman import private_podman
from tests.support.users import client_with, make_token
from tests.support.workers import Worker, hosts_cluster

IMAGE = "localhost/box:1"
RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 1234,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
    "readOnlyRootFilesystem": True,
}
SAVE = "echo saved >$BERTH_CHECKPOINT_DIR/state; echo last words >out; exit 0"
UNTIL_STOPPED = f"cat $BERTH_CHECKPOINT_DIR/* 2>&- && exit; trap '{SAVE}' TERM; echo working; sleep 300 & wait"
BOTH = {"berth/keep": "out", "berth/checkpoint": "true"}


@pytest.fixture(scope="module")
def mesh(real_cluster, tmp_path_factory):
    kubeconfig, api = agent_kubeconfig(real_cluster), real_cluster.api
    make_namespace(real_cluster, "files")
    make_namespace(real_cluster, "files-strict", {"pod-security.kubernetes.io/enforce": "restricted"})
    make_namespace(real_cluster, "files-ranged")
    make_namespace(real_cluster, "files-denied", roles=["berth-agent-jobs"])
    hard = {"requests.cpu": "50m", "requests.memory": "32Mi", "limits.cpu": "1", "limits.memory": "1Gi"}
    quota = "/api/v1/namespaces/files-strict/resourcequotas"
    api.post(quota, {"metadata": {"name": "tight"}, "spec": {"hard": hard}})
    wait_until(lambda: api.get(f"{quota}/tight")["status"].get("used"))
    limits = [{"type": "Container", "min": {"cpu": "10m", "memory": "48Mi"}}]
    api.post("/api/v1/namespaces/files-ranged/limitranges", {"metadata": {"name": "floor"}, "spec": {"limits": limits}})
    lab = {"name": "lab", "connector": "kubernetes", "kubeconfig": kubeconfig, "filesImage": IMAGE}
    users = {user: {"namespace": f"files-{user}"} for user in ("strict", "ranged", "denied")}
    lab |= {"namespace": "files", "users": users, "labels": {"site": "cloud"}}
    pools = [{"name": "main", "preemption": {"intervalSeconds": 0.5}}]
    config = {"clusters": [lab, hosts_cluster(labels={"site": "rack"})], "pools": pools, "defaultPool": "main"}
    with Mesh(tmp_path_factory.mktemp("mesh"), config) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def client(mesh):
    return mesh.client()


def submit(client, script, annotations, container=None, **spec):
    main = {"name": "main", "image": IMAGE, "command": ["sh", "-c", script], "resources": {"requests": {"cpu": "10m"}}}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "files", "annotations": annotations}}
    pod["spec"] = {"containers": [main | (container or {})], **spec}
    return client.submit_files(berth.Manifest(json.dumps(pod))).ids[0]


def pod_of(cluster, job_id):
    pods = cluster.api.get("/api/v1/pods", labelSelector="run.berth/cluster=lab")["items"]
    mine = [pod for pod in pods if pod["metadata"]["namespace"].startswith("files")]
    return next((pod for pod in mine if pod["metadata"]["annotations"]["run.berth/job-id"] == job_id), None)


def results(client, job_id, folder):
    client.download(job_id, to=(folder := folder / f"results-{job_id}"))
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def ends(job):
    return [(run.end_reason, run.exit_code) for run in job.runs]


def test_a_project_goes_in_and_its_results_come_out_of_a_restricted_namespace(mesh, tmp_path):
    deep = tmp_path / "project" / "mes données" / ("long " * 30)
    deep.mkdir(parents=True)
    (deep / "été.txt").write_text("bonjour\n")
    (tmp_path / "project" / "latest").symlink_to(deep.relative_to(tmp_path / "project") / "été.txt")
    (script := tmp_path / "project" / "train.sh").write_text(
        """#!/bin/sh -e
        id -u; echo more >>latest; mkdir -p 'out/à part' logs/deep
        cp latest 'out/à part/modèle 1'; chmod 600 out/*/*; cp train.sh out; ln out/train.sh out/twin
        ln -s /berth/work/out/train.sh out/inside; ln -s /etc out/etc; ln -s ../../../.. out/up; mkfifo out/pipe
        echo kept >'logs/deep/-a
b.log'; echo left >logs/deep/other; ln -s /bin logs/bin; mkdir -m 0 out.private"""
    )
    script.chmod(0o755)
    amounts = {"cpu": "50m", "memory": "32Mi"}  # The whole of the quota.
    container = {"command": ["./train.sh"], "securityContext": RESTRICTED, "resources": {"limits": amounts}}
    annotations = {"berth/upload": str(script.parent), "berth/keep": "out/**\nlogs/**/*.log\nlogs/bin/sh"}
    with client_with(mesh, make_token(mesh, "strict")) as client:
        job = client.wait(submit(client, "", annotations, container), timeout=60)
        assert (job.state, log_of(client, job.id)) == ("succeeded", "1234\n"), job.runs
        found, own = results(client, job.id, tmp_path), script.read_text()
        write_files(tmp_path / "next", {"inputs/a/sample": "replaced", "inputs/b": "other ", "z/own": "own "})
        annotations = {"berth/upload": str(tmp_path / "next"), "berth/inputs": f"a={job.id}", "berth/keep": "**"}
        container["command"] = ["sh", "-c", "ls inputs/a >seen; cat inputs/b z/own inputs/a/out/*/* >>seen"]
        reader = client.wait(submit(client, "", annotations, container), timeout=60)
        seen = "logs\nout\nother own bonjour\nmore\n"
        assert results(client, reader.id, tmp_path) == {"seen": seen, "z/own": "own "}, reader.runs
    copies = dict.fromkeys(["out/train.sh", "out/twin", "out/inside"], own)
    assert found == {"out/à part/modèle 1": "bonjour\nmore\n", "logs/deep/-a\nb.log": "kept\n", **copies}
    out = tmp_path / f"results-{job.id}" / "out"
    assert os.access(out / "train.sh", os.X_OK)
    assert os.readlink(out / "inside") == "train.sh"
    assert not {"etc", "up", "pipe"} & set(os.listdir(out))
    assert "leads out of the folder, nor 2 more" in job.runs[0].message


def test_files_are_stored_however_a_run_ends(client, real_cluster, tmp_path):
    stubborn = "trap '' TERM; echo last words >out; echo working; sleep 300"
    jobs = {
        "cancelled": submit(client, UNTIL_STOPPED, BOTH),
        "deleted": submit(client, UNTIL_STOPPED, BOTH),
        "time_limit": submit(client, stubborn, BOTH, activeDeadlineSeconds=5, terminationGracePeriodSeconds=1),
        "failed": submit(client, "echo last words >out; exit 3", BOTH),
    }
    losing = submit(client, "until [ -e out ]; do sleep 0.2; done", BOTH)
    unstarted = submit(client, "", BOTH, {"command": ["no-such-program"]})
    for job_id in (jobs["cancelled"], jobs["deleted"]):
        wait_until(lambda job_id=job_id: "working" in log_of(client, job_id), interval=0.2)
    client.cancel(jobs["cancelled"])
    name = pod_of(real_cluster, jobs["deleted"])["metadata"]["name"]
    real_cluster.api.delete(f"/api/v1/namespaces/files/pods/{name}", {})
    wait_until(lambda: client.get(losing).state == "running", interval=0.2)
    enter = "exec", "--namespace=files", pod_of(real_cluster, losing)["metadata"]["name"], "--container"
    real_cluster.kubectl(*enter, "berth-wait", "--", "sh", "-c", "echo done >/berth/control/berth-wait", check=False)
    real_cluster.kubectl(*enter, "main", "--", "touch", "out", check=False)
    for (reason, job_id), code in zip(jobs.items(), (0, 0, 137, 3), strict=True):
        job = client.wait(job_id, timeout=60)
        assert ends(job) == [(reason, code)], job.runs
        assert results(client, job_id, tmp_path) == {"out": "last words\n"}
    job = client.wait(losing, timeout=60)
    assert (job.state, ends(job)) == ("failed", [("results_not_stored", 0)])
    assert "its results were lost" in job.runs[0].message
    (run,) = client.wait(unstarted, timeout=60).runs
    assert (run.end_reason, "lost" in run.message) == ("start_failed", False)
    again = [jobs["cancelled"], jobs["deleted"]]
    assert list(map(client.retry, again)) == [1, 1]
    for job in client.wait_many(again, timeout=60):
        assert (job.state, log_of(client, job.id).split()[-1]) == ("succeeded", "saved")


def test_a_time_limit_holds_while_no_agent_runs_and_the_files_wait_for_one(mesh, client, real_cluster, tmp_path):
    job_id = submit(client, UNTIL_STOPPED, BOTH, activeDeadlineSeconds=2)

    def is_in(state):
        statuses = (pod_of(real_cluster, job_id) or {}).get("status", {}).get("containerStatuses", ())
        return any(each["name"] == "main" and state in each["state"] | each["lastState"] for each in statuses)

    wait_until(lambda: is_in("running") or is_in("terminated"), interval=0.1)
    os.kill(agent := mesh.pids()["agent-lab"], signal.SIGSTOP)
    try:
        wait_until(lambda: is_in("terminated"), interval=0.2)
    finally:
        os.kill(agent, signal.SIGCONT)
    assert ends(client.wait(job_id, timeout=60)) == [("time_limit", 0)]
    assert results(client, job_id, tmp_path) == {"out": "last words\n"}


def test_the_members_of_a_gang_start_with_the_upload_and_keep_their_own(client, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "word").write_text("rank ")
    command = ["sh", "-c", "echo $(cat word) $BERTH_RANK $(stat -c %a . word) >out"]
    group = berth.GroupSpec(2, gang=True)
    spec = berth.JobSpec(
        command, image=IMAGE, requests={"cpu": "10m"}, upload=tmp_path / "in", keep=["out"], group=group
    )
    gang = client.submit(spec)
    assert client.wait(gang, timeout=60).state == "succeeded", members_of(client, gang)
    # Only the image knows the job's user, so any may write.
    assert results(client, gang, tmp_path) == {"0/out": "rank 0 777 666\n", "1/out": "rank 1 777 666\n"}


def test_files_arrive_whole_though_the_agent_is_killed_on_the_way_in_and_on_the_way_out(
    mesh, client, real_cluster, tmp_path
):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "data").write_bytes(data := random.Random(1).randbytes(32 * 2**20))
    state = mesh.state_dir / "clusters" / "lab"
    earlier = set(state.glob("chunks/*"))
    job_id = submit(client, "sha256sum data; mv data out", {"berth/upload": str(tmp_path / "in"), "berth/keep": "out"})
    wait_until(lambda: len(set(state.glob("chunks/*")) - earlier) > 6, interval=0.005)
    mesh.kill("agent-lab")
    uid = pod_of(real_cluster, job_id)["metadata"]["uid"]
    wait_until(lambda: any(state.glob(f"taken/{uid}/*/out")), interval=0.005)
    mesh.kill("agent-lab")
    wait_until(lambda: (state / "taken" / f"{uid}.json").exists())
    mesh.kill("agent-lab")
    job = client.wait(job_id, timeout=60)
    assert ends(job) == [("completed", 0)], job.runs
    assert log_of(client, job_id) == f"{hashlib.sha256(data).hexdigest()}  data\n"
    client.download(job_id, to=tmp_path)
    assert (tmp_path / "out").read_bytes() == data
    wait_until(lambda: not any(state.glob(f"taken/{uid}*")))


def test_a_limit_range_is_met_and_a_missing_right_is_named(mesh):
    with (
        client_with(mesh, make_token(mesh, "ranged")) as ranged,
        client_with(mesh, make_token(mesh, "denied")) as denied,
    ):
        resources = {"resources": {"requests": {"cpu": "10m", "memory": "48Mi"}}}
        fitting = submit(ranged, "pwd; touch $BERTH_CHECKPOINT_DIR/a", {"berth/checkpoint": "true"}, resources)
        waiting, plain = submit(denied, "true", BOTH), submit(denied, "true", {})
        words = 'may not get or create pods/exec in namespace "files-denied"'
        wait_until(lambda: words in repr(denied.explain(waiting)), interval=0.2)
        assert words in mesh.cli("doctor", check=False).stdout
        assert denied.wait(plain, timeout=60).state == "succeeded"
        denied.cancel(waiting)
        job = ranged.wait(fitting, timeout=60)
        assert (job.state, log_of(ranged, fitting)) == ("succeeded", "/\n"), job.runs


def test_a_job_that_is_preempted_on_a_worker_goes_on_from_its_checkpoint_on_kubernetes(mesh, client, real_cluster):
    mesh.cli("share", "set", "hog", "cpu=10m", "--reason", "a small team")
    with private_podman() as podman, client_with(mesh, make_token(mesh, "hog")) as hog:
        worker = Worker(mesh, "one", cpu="100m", env=podman.env).joined()
        wanted = {"image": IMAGE, "requests": {"cpu": "100m"}}
        real_cluster.kubectl("cordon", real_cluster.node)
        try:
            wait_until(lambda: any(node.cordoned for node in client.nodes().nodes))
            job_id = hog.submit(berth.JobSpec(["sh", "-c", UNTIL_STOPPED], checkpoint=True, **wanted))
            wait_until(lambda: "working" in log_of(client, job_id), interval=0.2)
            script = ["sh", "-c", "trap exit TERM; sleep 300 & wait"]
            urgent = client.submit(berth.JobSpec(script, cluster_selector="site=rack", **wanted))
            wait_until(lambda: client.get(urgent).state == "running", interval=0.1)
        finally:
            real_cluster.kubectl("uncordon", real_cluster.node)
        job = client.wait(job_id, timeout=60)
        assert [(run.cluster, run.end_reason) for run in job.runs] == [("metal", "preempted"), ("lab", "completed")]
        assert log_of(client, job_id).split() == ["working", "saved"]
        client.cancel(urgent)
        client.wait(urgent, timeout=60)
        worker.kill()
