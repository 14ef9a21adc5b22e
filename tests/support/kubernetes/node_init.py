"""Process 1 of a RealCluster's namespaces. When its standard input closes it exits, and the kernel ends the rest."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from tests.support.kubernetes import daemons
from tests.support.kubernetes.box_image import IMAGE, write_image
from tests.support.kubernetes.programs import run, spawn
from tests.support.kubernetes.relay import relay_forever

NODE = "node1"
NODE_ADDRESS = "192.0.2.1"
API_PORT = 6443
ETCD_PORTS = (2379, 2380)
CNI_PLUGINS = Path("/usr/lib/cni")
IMPORT_IMAGE = ("ctr", "--namespace=k8s.io", "images", "import")

# The kubelet writes each of these unless it already has this value, and no namespace would contain the change.
KERNEL_SETTINGS = {
    "kernel/keys/root_maxbytes": 25_000_000,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "nodeStatusUpdateFrequency": "2s",
    # The machine is not the kubelet's own: leave its cgroups, swap, firewall and disk alone.
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "evictionHard": {"memory.available": "10Mi"},
    "failSwapOn": False,
    "imageGCHighThresholdPercent": 100,
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "resolvConf": "",
}
POD_NETWORK = {
    "name": "pods",
    "cniVersion": "0.3.1",
    "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "198.51.100.0/24"}}],
}


def main(folder, kubeconfig, snapshotter, door):
    if os.getpid() != 1:
        sys.exit("this changes mounts and networks, so it runs only in the namespaces that RealCluster makes")
    threading.Thread(target=_exit_when_input_closes, daemon=True).start()
    threading.Thread(target=relay_forever, args=(door, API_PORT), daemon=True).start()
    _prepare_mounts(folder)
    _prepare_network()
    daemons.start_etcd(folder, *ETCD_PORTS)
    daemons.start_api_server(folder, API_PORT, ETCD_PORTS[0])
    _start_containerd(folder, snapshotter)
    _run_until_it_works("kubectl", f"--kubeconfig={kubeconfig}", "get", "--raw=/readyz")
    _start_clients_of_api_server(folder, kubeconfig)
    while True:
        os.wait()  # Orphans are handed to process 1.


def _exit_when_input_closes():
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _prepare_mounts(folder):
    run("mount", "--make-rshared", "/")
    for private in ("/run", "/var/lib", "/var/log"):
        run("mount", "--types", "tmpfs", "tmpfs", private)
    for setting, value in KERNEL_SETTINGS.items():
        stand_in = folder / setting.replace("/", ".")
        stand_in.write_text(f"{value}\n")
        run("mount", "--bind", stand_in, f"/proc/sys/{setting}")


def _prepare_network():
    socket.sethostname(NODE)
    # A node may not have a loopback address, so it gets a cable whose two ends are both here.
    run("ip", "link", "add", "node", "type", "veth", "peer", "name", "nowhere")
    run("ip", "address", "add", f"{NODE_ADDRESS}/24", "dev", "node")
    for link in ("lo", "node", "nowhere"):
        run("ip", "link", "set", link, "up")


def _start_containerd(folder, snapshotter):
    (folder / "cni").mkdir()
    (folder / "cni" / "pods.conflist").write_text(json.dumps(POD_NETWORK))
    (folder / "containerd.toml").write_text(f"""
        version = 2
        [plugins."io.containerd.internal.v1.opt"]
        path = "/var/lib/containerd-opt"
        [plugins."io.containerd.grpc.v1.cri"]
        cni.bin_dir = "{CNI_PLUGINS}"
        cni.conf_dir = "{folder}/cni"
        containerd.snapshotter = "{snapshotter}"
        disable_apparmor = true
        disable_cgroup = true
        restrict_oom_score_adj = true
        sandbox_image = "{IMAGE}"
    """)
    spawn(folder, "containerd", f"--config={folder}/containerd.toml", f"--root={folder}/containerd")
    write_image(folder / "box.tar")
    _run_until_it_works(*IMPORT_IMAGE, f"--snapshotter={snapshotter}", folder / "box.tar")


def _start_clients_of_api_server(folder, kubeconfig):
    (folder / "kubelet.json").write_text(json.dumps(KUBELET))
    spawn(
        folder,
        "kubelet",
        f"--kubeconfig={kubeconfig}",
        f"--config={folder}/kubelet.json",
        f"--node-ip={NODE_ADDRESS}",
    )
    daemons.start_scheduler(folder, kubeconfig)
    daemons.start_controller_manager(folder, kubeconfig)


def _run_until_it_works(*command):
    """The parent holds the deadline."""
    while True:
        try:
            return run(*command)
        except subprocess.SubprocessError as error:
            print(error, error.stderr, flush=True)
            time.sleep(0.5)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3], socket.socket(fileno=int(sys.argv[4])))
