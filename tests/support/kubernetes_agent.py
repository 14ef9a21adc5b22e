"""Gives an agent exactly the rights that Berth ships, and puts its connector through the contract."""

import secrets
from pathlib import Path

from berth_connectors.factory import make_connector
from berth_runtime.config.schema import KubernetesCluster
from tests.support.connector_contract import ProcessDriver
from tests.support.kubernetes.api import ApiError
from tests.support.mesh import wait_until

RBAC = Path(__file__).resolve().parents[2] / "deploy" / "kubernetes" / "agent" / "rbac.yaml"


def agent_kubeconfig(cluster):
    cluster.kubectl("apply", "-f", RBAC, "-f", RBAC.with_name("exec.yaml"), "-f", RBAC.with_name("metrics.yaml"))
    token = cluster.api.post("/api/v1/namespaces/berth/serviceaccounts/berth-agent/token", {"spec": {}})
    return cluster.kubeconfig_for(token["status"]["token"])


def make_namespace(cluster, name, labels=None, roles=("berth-agent-jobs", "berth-agent-exec", "berth-agent-metrics")):
    """Make a namespace of a real cluster in which the agent may run jobs."""
    cluster.api.post("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels or {}}})
    for role in roles:
        binding = {
            "metadata": {"name": role},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "ServiceAccount", "name": "berth-agent", "namespace": "berth"}],
        }
        cluster.api.post(f"/apis/rbac.authorization.k8s.io/v1/namespaces/{name}/rolebindings", binding)
    for needed in ("serviceaccounts/default", "configmaps/kube-root-ca.crt"):
        wait_until(lambda needed=needed: cluster.api.has(f"/api/v1/namespaces/{name}/{needed}"))


def delete_pods(cluster, pods):
    for pod in pods:
        path = "/api/v1/namespaces/{namespace}/pods/{name}".format(**pod["metadata"])
        try:
            cluster.api.delete(path, {"gracePeriodSeconds": 0})
        except ApiError as error:
            if error.status != 404:  # Its kubelet may just have finished a deletion.
                raise


class KubernetesDriver(ProcessDriver):
    def __init__(self, cluster, kubeconfig, folder):
        super().__init__()
        self.cluster = cluster
        self.state_dir = folder
        self.settings = {"name": f"test-{secrets.token_hex(4)}", "connector": "kubernetes", "kubeconfig": kubeconfig}
        self.residents, self.namespaces, self.staleness = {}, {}, ""
        self.volumes = {}
        self.admission_changes = 0

    def make_connector(self):
        return make_connector(KubernetesCluster(**self.settings), self.state_dir)

    def pod(self, exit_code=None, **spec):
        ending = "trap 'exit 143' TERM; sleep 300 & wait" if exit_code is None else f"exit {exit_code}"
        return self.shell_pod(ending, **spec)

    def shell_pod(self, script, **spec):
        resources = {"requests": {"cpu": "10m", "memory": "1Mi"}}
        container = {
            "name": "main",
            "image": "localhost/box:1",
            "command": ["sh", "-c", script],
            "resources": resources,
        }
        return {"spec": {"containers": [container], "terminationGracePeriodSeconds": 2, **spec}}

    def pods(self):
        selector = f"run.berth/cluster={self.settings['name']}"
        return {
            pod["metadata"]["uid"]: pod for pod in self.cluster.api.get("/api/v1/pods", labelSelector=selector)["items"]
        }

    def times_started(self, uid):
        """By the kubelet's own count."""
        statuses = self.pods().get(uid, {}).get("status", {}).get("containerStatuses", [])
        return sum(1 + status["restartCount"] for status in statuses if "containerID" in status)

    def remove_pods(self):
        delete_pods(self.cluster, self.pods().values())

    def residents_changed(self, residents):
        self.residents.update({resident.key: resident for resident in residents})

    def residents_removed(self, keys):
        for key in keys:
            del self.residents[key]

    def namespaces_changed(self, labels):
        self.namespaces = labels

    def volumes_changed(self, affinities):
        self.volumes = affinities

    def admission_changed(self):
        self.admission_changes += 1

    def staleness_changed(self, reason):
        self.staleness = reason
