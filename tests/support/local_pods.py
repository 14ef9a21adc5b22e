"""Plays the kubelet and DNS for Berth's own manifests: each pod is a local process on a loopback address of its own."""

import base64
import itertools
import os
import random
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.support.kubernetes import programs
from tests.support.mesh import BERTH

UNSHARE = ["unshare", "--map-root-user", "--mount", "--uts"]
# The pod's own view of names, and of /var/run/secrets. It asks no name server.
_ENTER = """
mount --bind "$1/hosts" /etc/hosts
mount --bind "$1/nsswitch.conf" /etc/nsswitch.conf
mount --bind "$1/run" /var/run
echo "$2" > /proc/sys/kernel/hostname
shift 2
exec "$@"
"""


def selects(selector, labels):
    expressions = selector.get("matchExpressions", [])
    assert all(each["operator"] == "In" for each in expressions)
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(each["key"]) in each["values"] for each in expressions
    )


@dataclass
class Pod:
    name: str
    namespace: str
    labels: dict
    spec: dict
    ip: str
    root: Path
    process: subprocess.Popen | None = None

    @property
    def component(self):
        return self.labels["app.kubernetes.io/component"]

    @property
    def container(self):
        (container,) = self.spec["containers"]
        return container

    def port(self, name):
        return next(port["containerPort"] for port in self.container["ports"] if port["name"] == name)

    def log(self):
        return (self.root / "log").read_text()


class LocalPods:
    """`objects` are as the API server stored them. Maps, secrets and tokens are read from it as a pod starts."""

    def __init__(self, cluster, objects, folder):
        self._cluster = cluster
        self._services = [each for each in objects if each["kind"] == "Service"]
        network = f"127.{random.randrange(1, 255)}.{random.randrange(256)}"
        addresses = (f"{network}.{number}" for number in itertools.count(1))
        self.all = []
        for owner in (each for each in objects if "template" in each.get("spec", {})):
            template = owner["spec"]["template"]
            claims = [each["metadata"]["name"] for each in owner["spec"].get("volumeClaimTemplates", [])]
            volumes = [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]
            spec = template["spec"] | {"volumes": template["spec"].get("volumes", []) + volumes}
            for number in range(owner["spec"].get("replicas", 1)):
                name, namespace = f"{owner['metadata']['name']}-{number}", owner["metadata"]["namespace"]
                labels = template["metadata"]["labels"]
                self.all.append(Pod(name, namespace, labels, spec, next(addresses), folder / name))

    def of(self, component):
        return [pod for pod in self.all if pod.component == component]

    def behind(self, service):
        namespace, selector = service["metadata"]["namespace"], {"matchLabels": service["spec"]["selector"]}
        return [pod for pod in self.all if pod.namespace == namespace and selects(selector, pod.labels)]

    def start(self, pod, container=None):
        """Start its main container, or else this init container."""
        container = container or pod.container
        (pod.root / "run").mkdir(parents=True, exist_ok=True)
        (pod.root / "hosts").write_text("".join(self._hosts(pod)))
        (pod.root / "nsswitch.conf").write_text("passwd: files\nhosts: files\n")
        self._mount_volumes(pod)
        if pod.spec.get("automountServiceAccountToken", True):
            self._mount_service_account(pod)
        arguments = [_rewritten(pod, each) for each in container["args"]]
        command = [*UNSHARE, "sh", "-ec", _ENTER, "sh", pod.root, pod.name, *BERTH, *arguments]
        with (pod.root / "log").open("ab") as log:
            pod.process = subprocess.Popen(
                [programs.find("setpriv"), "--pdeathsig", "KILL", *command],
                env=self._environment(pod, container),
                cwd=pod.root,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def close(self):
        for pod in self.all:
            if pod.process:
                pod.process.kill()
                pod.process.wait()

    def _hosts(self, asker):
        yield "127.0.0.1 localhost\n"
        for service in self._services:
            name, namespace = service["metadata"]["name"], service["metadata"]["namespace"]
            names = f"{name}.{namespace}.svc {name if namespace == asker.namespace else ''}"
            pods = self.behind(service)
            for pod in pods if service["spec"]["clusterIP"] == "None" else pods[:1]:
                yield f"{pod.ip} {names}\n"

    def _secret(self, pod, name):
        data = self._cluster.api.get(f"/api/v1/namespaces/{pod.namespace}/secrets/{name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _mount_volumes(self, pod):
        volumes = {volume["name"]: volume for volume in pod.spec["volumes"]}
        for mount in sorted(pod.container.get("volumeMounts", []), key=lambda mount: mount["mountPath"]):
            volume, files = volumes[mount["name"]], {}
            if "secret" in volume:
                files = self._secret(pod, volume["secret"]["secretName"])
                if items := volume["secret"].get("items"):
                    files = {item["path"]: files[item["key"]] for item in items}
            elif "configMap" in volume:
                path = f"/api/v1/namespaces/{pod.namespace}/configmaps/{volume['configMap']['name']}"
                files = {name: _rewritten(pod, text) for name, text in self._cluster.api.get(path)["data"].items()}
            target = Path(f"{pod.root}{mount['mountPath']}")
            if "subPath" in mount:
                target.write_text(files[mount["subPath"]])
            else:
                target.mkdir(parents=True, exist_ok=True)
                for name, text in files.items():
                    (target / name).write_text(text)

    def _mount_service_account(self, pod):
        account = f"/api/v1/namespaces/{pod.namespace}/serviceaccounts/{pod.spec['serviceAccountName']}"
        folder = pod.root / "run/secrets/kubernetes.io/serviceaccount"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "token").write_text(self._cluster.api.post(f"{account}/token", {"spec": {}})["status"]["token"])
        (folder / "ca.crt").write_text(self._cluster.certificate.read_text())
        (folder / "namespace").write_text(pod.namespace)

    def _environment(self, pod, container):
        variables = {
            "PATH": os.environ["PATH"],
            "HOME": str(pod.root),
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(self._cluster.port),
            "RESOLV_MULTI": "on",  # Every line of the hosts file counts.
            "GRPC_DNS_RESOLVER": "native",
        }
        for variable in container.get("env", []):
            source = variable["valueFrom"]["secretKeyRef"]
            variables[variable["name"]] = self._secret(pod, source["name"])[source["key"]]
        return variables


def _rewritten(pod, text):
    """Move absolute paths under the pod's folder, and its listeners to its address."""
    return re.sub(r"(?<=[ =])/(?=\w)", f"{pod.root}/", text).replace("0.0.0.0:", f"{pod.ip}:")
