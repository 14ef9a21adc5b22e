"""A whole cluster of one node that runs containers, in namespaces of its own with no route out."""

import os
import socket
import subprocess
import sys

from tests.support.kubernetes import programs
from tests.support.kubernetes.box_image import IMAGE
from tests.support.kubernetes.cluster import Cluster
from tests.support.kubernetes.node_init import API_PORT, CNI_PLUGINS, NODE

NAMESPACES = ["--net", "--mount", "--pid", "--uts", "--ipc", "--fork", "--kill-child", "--mount-proc"]


class RealCluster(Cluster):
    """Limits are not enforced, and there is no service network."""

    image = IMAGE
    node = NODE
    snapshotter = "native"  # It copies an image for each container, but works on any file system.
    _init = None

    def close(self):
        if self._init:
            self._init.stdin.close()
            self._init.wait(timeout=60)

    def node_path(self, path):
        """Return where a path of the node's own mounts is reached from outside."""
        return f"/proc/{self._init.pid}/root{path}"

    def _start(self):
        _check_machine()
        # A socket stays in the network that it was made in, so the process that inherits it is a door to the outside.
        with socket.create_server(("127.0.0.1", 0), backlog=512) as door, (self.folder / "init.log").open("wb") as log:
            self._make_credentials(door.getsockname()[1])
            inner_kubeconfig = self.kubeconfig_for(self.token, port=API_PORT)
            init = [sys.executable, "-m", "tests.support.kubernetes.node_init", self.folder, inner_kubeconfig]
            self._init = subprocess.Popen(
                [programs.find("unshare"), *NAMESPACES, *init, self.snapshotter, str(door.fileno())],
                cwd=programs.PROJECT,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[door.fileno()],
            )
        self._wait_for(self._takes_pods, self._init)

    def _takes_pods(self):
        default = "/api/v1/namespaces/default"
        needed = [
            f"/api/v1/nodes/{NODE}",
            f"{default}/serviceaccounts/default",
            f"{default}/configmaps/kube-root-ca.crt",
        ]
        if not all(map(self.api.has, needed)):
            return False
        node = self.api.get(needed[0])
        conditions = {each["type"]: each["status"] for each in node["status"]["conditions"]}
        return conditions["Ready"] == "True" and not node["spec"].get("taints")


def _check_machine():
    if os.geteuid() != 0:
        raise programs.CannotRunError("a kubelet needs root")
    programs.require("kubelet", "kube-controller-manager", "containerd", "ctr", "runc", "busybox", "ip", "unshare")
    if not (CNI_PLUGINS / "ptp").exists():
        raise programs.CannotRunError(f"there are no CNI plugins in {CNI_PLUGINS}")
    trial = subprocess.run([programs.find("unshare"), *NAMESPACES, "true"], capture_output=True, text=True)
    if trial.returncode:
        raise programs.CannotRunError(f"namespaces cannot be made here: {trial.stderr.strip()}")
