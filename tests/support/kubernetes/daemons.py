"""How etcd, the API server, the scheduler and the controllers are started, in either kind of cluster."""

import json

from tests.support.kubernetes.programs import spawn


def start_etcd(folder, client_port, peer_port):
    clients, peers = f"http://127.0.0.1:{client_port}", f"http://127.0.0.1:{peer_port}"
    return spawn(
        folder,
        "etcd",
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
    )


def start_api_server(folder, port, etcd_port, *flags):
    return spawn(
        folder,
        "kube-apiserver",
        f"--etcd-servers=http://127.0.0.1:{etcd_port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={port}",
        f"--tls-cert-file={folder}/server.crt",
        f"--tls-private-key-file={folder}/server.key",
        f"--token-auth-file={folder}/tokens.csv",
        "--authorization-mode=RBAC",
        f"--service-account-key-file={folder}/server.key",
        f"--service-account-signing-key-file={folder}/server.key",
        "--service-account-issuer=https://localhost",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--endpoint-reconciler-type=none",  # The reconciler refuses to advertise loopback.
        "--kubelet-preferred-address-types=InternalIP",
        "--allow-privileged",
        *flags,
    )


def start_scheduler(folder, kubeconfig, *flags, **settings):
    """`settings` are fields of KubeSchedulerConfiguration. The client's rate limit is lifted."""
    configuration = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "leaderElection": {"leaderElect": False},
        "clientConnection": {"kubeconfig": str(kubeconfig), "qps": 5000, "burst": 5000},
    }
    path = folder / "scheduler.json"
    path.write_text(json.dumps(configuration | settings))
    return spawn(folder, "kube-scheduler", f"--config={path}", "--secure-port=0", *flags)


def start_controller_manager(folder, kubeconfig, *flags):
    return spawn(
        folder,
        "kube-controller-manager",
        f"--kubeconfig={kubeconfig}",
        f"--root-ca-file={folder}/server.crt",
        f"--flex-volume-plugin-dir={folder}/flex-volumes",
        "--leader-elect=false",
        "--secure-port=0",
        *flags,
    )
