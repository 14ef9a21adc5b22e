"""One sweep over a real kubelet and a simulated cluster."""

import json

import berth
from berth_core.jobspec.manifest import read_manifest
from berth_core.jobspec.pod import Fleet
from berth_core.model import Ability
from tests.support.kubernetes_agent import agent_kubeconfig, make_namespace
from tests.support.mesh import Mesh, wait_until
from tests.support.simulated import journal, simulated

PODS = "/api/v1/namespaces/sweep/pods"
INDEX = "batch.kubernetes.io/job-completion-index"
SIMULATED_SLOTS, PARALLELISM, SIZE = 3, 6, 50


def sweep():
    script = "trap 'exit 143' TERM; echo $(JOB_COMPLETION_INDEX) $OUTPUT $FROM_LABEL '{v}'; sleep 300 & wait"
    env = [
        {"name": "OUTPUT", "value": "part-$(JOB_COMPLETION_INDEX)"},
        {"name": "FROM_LABEL", "valueFrom": {"fieldRef": {"fieldPath": f"metadata.labels['{INDEX}']"}}},
    ]
    container = {"name": "main", "image": "localhost/box:1", "command": ["sh", "-c", script], "env": env}
    container["resources"] = {"requests": {"cpu": "100m"}}
    check = {"name": "check", "image": "localhost/box:1", "command": ["sh", "-c", '[ -n "$JOB_COMPLETION_INDEX" ]']}
    pod = {"restartPolicy": "Never", "initContainers": [check], "containers": [container]}
    spec = {"completions": SIZE, "parallelism": PARALLELISM, "completionMode": "Indexed", "template": {"spec": pod}}
    grid = "v=" + ",".join(f"$(OUTPUT)$${index}" for index in range(SIZE))
    metadata = {"name": "wide", "annotations": {"berth/grid": grid}}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def test_a_sweep_spreads_over_both_and_one_cancel_stops_it(real_cluster, tmp_path):
    kubeconfig = agent_kubeconfig(real_cluster)
    make_namespace(real_cluster, "sweep")
    lab = {"name": "lab", "connector": "kubernetes", "kubeconfig": kubeconfig, "namespace": "sweep"}
    sim = simulated(tmp_path, "sim", [("big", {"cpu": "1000", "pods": str(SIMULATED_SLOTS)})])
    spreading = {"score": ["ResourcesFit"]}
    with Mesh(tmp_path / "mesh", {"clusters": [lab, sim], "samplingPlugins": spreading}) as mesh:
        client = mesh.client()
        wait_until(lambda: [cluster.ready for cluster in client.clusters()] == [True, True])
        (group,) = client.submit_files(berth.Manifest(json.dumps(sweep()))).ids
        wait_until(lambda: client.get(group).group.counts["running"] == PARALLELISM, interval=0.2)
        running = list(client.list(group=group, states=["running"]))
        real = {job.index: job for job in running if job.cluster == "lab"}
        assert 0 < len(real) < PARALLELISM
        pods = real_cluster.api.get(PODS)["items"]
        assert sorted(int(pod["metadata"]["annotations"][INDEX]) for pod in pods) == sorted(real)
        for index, job in real.items():
            line = f"{index} part-{index} {index} $(OUTPUT)$${index}\n".encode()
            wait_until(lambda job=job, line=line: line in b"".join(chunk.data for chunk in client.logs(job.id)))

        mesh.cli("cancel", group)
        job = client.wait(group, timeout=60)
        assert (job.state, job.group.counts["cancelled"]) == ("cancelled", SIZE)
        wait_until(lambda: not real_cluster.api.get(PODS)["items"])
        simulated_runs = PARALLELISM - len(real)
        assert [event for event, _ in journal(mesh, "sim")] == ["start"] * simulated_runs + ["end"] * simulated_runs


def test_a_job_that_the_api_server_exports_is_read_as_written(real_cluster):
    exported = real_cluster.api.post("/apis/batch/v1/namespaces/default/jobs?dryRun=All", sweep())
    fleet = Fleet(["default"], "default", frozenset(Ability))
    (written,), (copy,) = (read_manifest(json.dumps(job).encode(), "job", fleet) for job in (sweep(), exported))
    assert "controller-uid" in exported["spec"]["template"]["metadata"]["labels"]
    assert (copy.name, copy.policy, copy.warnings) == ("wide", written.policy, ())
    assert (copy.template.shape.rules.labels, copy.template.retries) == ((), 6)
