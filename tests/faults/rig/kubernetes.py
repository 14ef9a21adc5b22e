"""The cluster of a chaos run that has a real API server and etcd. It serves the main pool."""

import asyncio
import time

from tests.faults.rig.kubelets import Kubelets
from tests.faults.rig.relay import Relay
from tests.faults.rules.pod_rules import CLUSTER
from tests.support.kubernetes import programs
from tests.support.kubernetes.control_plane import ControlPlane
from tests.support.kubernetes.objects import NODES, PODS, ready_node
from tests.support.kubernetes_agent import RBAC

NODE_SELECTOR = "chaos/kubelet=stand-in"
CAPACITY = {f"kube-{number}": {"cpu": 3000, "memory": 8 * 2**30, "pods": 4} for number in range(3)}
_REMOVAL_SECONDS = 90  # An agent waits up to a minute between two tries.


def missing():
    """Return what this machine lacks for the cluster, or nothing."""
    try:
        programs.require(*ControlPlane.PROGRAMS)
    except programs.CannotRunError as error:
        return str(error)
    return ""


async def prepare(fleet, stack):
    plane = ControlPlane(fleet.folder / "kubernetes", "--profiling=false")
    stack.callback(plane.close)
    await asyncio.to_thread(plane.__enter__)
    kubelets = await stack.enter_async_context(Kubelets(plane, fleet.troubles))
    token = await asyncio.to_thread(_furnish, plane, kubelets.port)
    agent = await fleet.add(CLUSTER, "agent")
    agent.env["TEST_TRAP_KUBERNETES"] = "1"
    agent.to_api_server = await stack.enter_async_context(Relay(f"{CLUSTER} to its API server", plane.port))
    kubeconfig = plane.kubeconfig_for(token, port=agent.to_api_server.port)
    fleet.config["clusters"].append({"name": CLUSTER, "connector": "kubernetes", "kubeconfig": str(kubeconfig)})
    fleet.kubernetes = Kubernetes(plane, kubelets, agent)


class Kubernetes:
    def __init__(self, control_plane, kubelets, agent):
        self.agent = agent
        self.journal = kubelets.journal
        self._plane = control_plane

    async def restart_api_server(self):
        self._plane.stop_api_server()
        await asyncio.to_thread(self._plane.start_api_server)

    async def add_to(self, history):
        """An agent removes a pod only after the ledger has its end, so this waits for that."""
        deadline = time.monotonic() + _REMOVAL_SECONDS
        while (pods := (await asyncio.to_thread(self._plane.api.get, PODS))["items"]) and time.monotonic() < deadline:
            await asyncio.sleep(0.5)
        history["pods"] = [pod["metadata"]["name"] for pod in pods]
        history["journals"][CLUSTER] = list(self.journal)
        history["nodes"][CLUSTER] = CAPACITY


def _furnish(plane, kubelet_port):
    """Make the nodes, and return a token with just the rights that Berth ships for its agent."""
    for name, capacity in CAPACITY.items():
        amounts = {resource: f"{amount}{'m' * (resource == 'cpu')}" for resource, amount in capacity.items()}
        node = ready_node(name, amounts, dict([NODE_SELECTOR.split("=")]))
        node["status"]["addresses"] = [{"type": "InternalIP", "address": "127.0.0.1"}]
        node["status"]["daemonEndpoints"] = {"kubeletEndpoint": {"Port": kubelet_port}}
        plane.api.post(NODES, node)
    plane.kubectl("create", "--validate=false", "-f", RBAC)
    request = {"spec": {"expirationSeconds": 7 * 86_400}}
    return plane.api.post("/api/v1/namespaces/berth/serviceaccounts/berth-agent/token", request)["status"]["token"]
