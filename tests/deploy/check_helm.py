"""`make test-deploy`: Helm installs and upgrades Berth's image under a real kubelet. Each test builds on the last."""

import contextlib
import secrets
import shutil
from urllib.parse import urlsplit

import pytest

import berth
from tests.deploy.engine import private_engine
from tests.deploy.served_cluster import GATEWAY, ServedCluster, dns_settings
from tests.support.kubernetes.helm import NAMESPACES, helm
from tests.support.kubernetes.objects import PODS
from tests.support.mesh import BERTH, wait_until
from tests.support.postgres import shared_postgres
from tests.support.programs import run
from tests.support.s3 import BUCKET, shared_s3

pytestmark = pytest.mark.timeout(1200)

SUBMIT = "berth-submit.berth-scheduler.svc"
COPIES = {"submit": 2, "sampler": 1, "decision": 1, "commit": 1, "rebalancer": 1, "console": 1}
SMALL = {"requests": {"cpu": "10m"}}
# A later Berth, whose ledger has one more format.
NEXT_FORMAT = r"""
FROM berth
USER 0
RUN cd /opt/berth/lib/*/site-packages/berth_ledger/db \
    && sed -i 's/^VERSION = /MIGRATIONS.append("CREATE TABLE later (id INTEGER)")\n&/' schema.py \
    && rm __pycache__/schema.*
USER 10001:10001
"""


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    (folder / "Dockerfile").write_text(NEXT_FORMAT)
    with private_engine() as engine:
        engine.import_base()
        engine.build_berth()
        engine.build("berth:next-format", folder)
        engine.run("podman", "tag", "berth", "berth:1", "berth:2")
        tags = ["berth:1", "berth:2", "berth:next-format"]
        engine.run("podman", "save", "--multi-image-archive", "--output", folder / "images.tar", *tags)
    yield folder / "images.tar"
    shutil.rmtree(folder)


class Site:
    """What an operator has: a cluster, credentials, and each chart's values."""

    def __init__(self, cluster):
        self.cluster, self.folder = cluster, cluster.folder
        self.token = secrets.token_hex(32)
        self.values = {
            part: {"image": {"repository": "localhost/berth", "tag": "1"}, "pod": dns_settings(namespace)}
            for part, namespace in NAMESPACES.items()
        }
        self.values["scheduler"] |= {
            "copies": COPIES,
            "resources": dict.fromkeys([*COPIES, "migrate"], SMALL),
            "config": {
                "remoteClusters": {"main": {"address": "berth-agent.berth.svc:7444"}},
                "store": {"bucket": f"s3://{BUCKET}/berth", "endpoint": f"http://{GATEWAY}:9000"},
            },
        }
        self.values["agent"] |= {
            "resources": SMALL,
            "cluster": {"filesImage": cluster.image},
            "service": {"type": "ClusterIP"},
            "env": {"KUBERNETES_SERVICE_HOST": "kubernetes.default.svc"},
        }

    def prepare(self):
        self.cluster.offer(5432, shared_postgres().port)
        self.cluster.offer(9000, urlsplit(shared_s3().endpoint).port)
        for namespace in NAMESPACES.values():
            metadata = {"name": namespace, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
            self.cluster.api.post("/api/v1/namespaces", {"metadata": metadata})
        run(*BERTH, "certs", self.folder / "certs", "--host", SUBMIT)

        def certs(*names):
            return {name: (self.folder / "certs" / name).read_text() for name in names}

        url = shared_postgres().new_database(migrated=False)
        self.secret("scheduler", "berth-ledger", {"url": url.replace(f"127.0.0.1:{shared_postgres().port}", GATEWAY)})
        self.secret("scheduler", "berth-tls", certs("ca.crt", "service.crt", "service.key"))
        self.secret("scheduler", "berth-public-tls", certs("public.crt", "public.key"))
        self.secret("scheduler", "berth-admin", {"token": self.token})
        self.secret("scheduler", "berth-store", {"credentials": shared_s3().credentials_file.read_text()})
        self.secret("agent", "berth-agent-tls", certs("ca.crt", "agent.crt", "agent.key"))
        (self.folder / "volume").mkdir()
        here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [self.cluster.node]}
        volume = {
            "capacity": {"storage": "8Gi"},
            "accessModes": ["ReadWriteOnce"],
            "local": {"path": str(self.folder / "volume")},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
        }
        self.cluster.api.post("/api/v1/persistentvolumes", {"metadata": {"name": "state"}, "spec": volume})

    def secret(self, part, name, data):
        path = f"/api/v1/namespaces/{NAMESPACES[part]}/secrets"
        self.cluster.api.post(path, {"metadata": {"name": name}, "stringData": data})

    def helm(self, action, part, *options, status=0):
        options = (f"--kubeconfig={self.cluster.kubeconfig}", "--timeout=140s", *options)
        return helm(action, part, self.values[part], *options, folder=self.folder, status=status)

    def pods(self, part):
        path = f"/api/v1/namespaces/{NAMESPACES[part]}/pods"
        return self.cluster.api.get(path, labelSelector="app.kubernetes.io/name=berth")["items"]

    def settle(self, part, tag, *, unless=()):
        """Wait until just the pods of this tag are left, and all are ready. Return their ids."""
        count = sum(COPIES.values()) if part == "scheduler" else 1

        def settled():
            pods = self.pods(part)
            statuses = [each for pod in pods for each in pod["status"].get("containerStatuses", [])]
            assert not any(each["restartCount"] for each in statuses), self.logs(part)
            ids = {pod["metadata"]["uid"] for pod in pods if pod["spec"]["containers"][0]["image"].endswith(f":{tag}")}
            ready = sum(each["ready"] for each in statuses)
            return len(pods) == len(ids - set(unless)) == ready == count and ids

        return wait_until(settled, timeout=300, interval=1)

    def logs(self, part, name="berth"):
        selector = f"--selector=app.kubernetes.io/name={name}"
        return self.cluster.kubectl("-n", NAMESPACES[part], "logs", selector, "--prefix", "--tail=30").stdout

    def hook_log(self):
        return self.logs("scheduler", "berth-migrate")

    @contextlib.contextmanager
    def user(self):
        """Yield a client, and the command line."""
        authority = self.folder / "certs/ca.crt"
        with self.cluster.forward(NAMESPACES["scheduler"], "service/berth-submit", 7443) as address:
            env = {"BERTH_ADDRESS": address, "BERTH_CA_FILE": str(authority), "BERTH_TOKEN": self.token}
            with berth.Client(address, token=self.token, ca_file=authority) as client:
                yield client, lambda *arguments: run(*BERTH, *arguments, env=env, cwd=self.folder).stdout

    @contextlib.contextmanager
    def running_job(self):
        """A job runs, once, from before the block until after it."""
        script = "echo started; until [ -e /tmp/end ]; do sleep 1; done; echo ended"
        with self.user() as (client, _):
            wait_until(lambda: any(cluster.ready for cluster in client.clusters()), timeout=120, interval=1)
            spec = berth.JobSpec(image=self.cluster.image, command=["sh", "-c", script], requests={"cpu": "10m"})
            job = client.submit(spec)
        running = {"fieldSelector": "status.phase=Running"}
        (pod,) = wait_until(lambda: self.cluster.api.get(PODS, **running)["items"], timeout=120, interval=1)
        yield
        self.cluster.kubectl("exec", pod["metadata"]["name"], "--", "touch", "/tmp/end")
        with self.user() as (client, cli):
            ended = client.wait(job, timeout=120)
            assert ended.state == "succeeded"
            assert [each.uid for each in ended.runs] == [pod["metadata"]["uid"]]
            assert cli("logs", job) == "started\nended\n"


@pytest.fixture(scope="module")
def site(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with ServedCluster(folder) as cluster:
        cluster.load(images)
        site = Site(cluster)
        site.prepare()
        for part in ("agent", "scheduler"):
            site.helm("install", part)
        for part in NAMESPACES:
            site.settle(part, "1")
        yield site
    shutil.rmtree(folder / "containerd")


def test_the_installation_makes_its_ledger_and_runs_a_job_with_files(site):
    assert "made the ledger" in site.hook_log()
    (site.folder / "project").mkdir()
    (site.folder / "project/greeting").write_text("hello\n")
    with site.user() as (client, cli):
        wait_until(lambda: all(cluster.ready for cluster in client.clusters()), timeout=120, interval=1)
        assert "hello\n" in cli("run", "--image", site.cluster.image, "--upload", "project", "--", "cat", "greeting")
        cli("doctor")  # A fault makes it fail.


def test_a_job_runs_once_through_an_upgrade_of_both_charts(site):
    with site.running_job():
        for part in NAMESPACES:
            site.values[part]["image"]["tag"] = "2"
            site.helm("upgrade", part)
        for part in NAMESPACES:
            site.settle(part, "2")
        assert "already" in site.hook_log()


def test_a_new_ledger_format_waits_until_the_old_version_is_stopped(site):
    with site.running_job():
        before = site.settle("scheduler", "2")
        site.values["scheduler"]["image"]["tag"] = "next-format"
        assert "pre-upgrade hooks failed" in site.helm("upgrade", "scheduler", status=1).stderr
        assert "stopped=true" in site.hook_log()
        assert site.settle("scheduler", "2") == before

        site.helm("upgrade", "scheduler", "--set=stopped=true")
        wait_until(lambda: not site.pods("scheduler"), timeout=120, interval=1)
        site.helm("upgrade", "scheduler", "--set=stopped=false")
        assert "upgraded the ledger" in site.hook_log()
        site.settle("scheduler", "next-format")


def test_a_job_runs_once_while_its_agent_changes_to_dialling_out(site):
    with site.running_job():
        scheduler, agent = site.settle("scheduler", "next-format"), site.settle("agent", "2")
        site.values["scheduler"]["config"] |= {"remoteClusters": {}}
        site.helm("upgrade", "scheduler")
        for pod in site.pods("scheduler"):  # A change to a pod makes the kubelet update its files at once.
            path = f"/api/v1/namespaces/{NAMESPACES['scheduler']}/pods/{pod['metadata']['name']}"
            site.cluster.api.patch(path, {"metadata": {"annotations": {"touched": "yes"}}})
        with site.user() as (client, cli):
            wait_until(lambda: not any(cluster.ready for cluster in client.clusters()), timeout=180, interval=1)
            site.secret("agent", "berth-agent-join", {"token": cli("clusters", "invite", "main")})
        site.values["agent"]["join"] = f"{SUBMIT}:7443"
        site.helm("upgrade", "agent")
        site.settle("agent", "2", unless=agent)
        assert site.settle("scheduler", "next-format") == scheduler
        assert not site.cluster.api.get(f"/api/v1/namespaces/{NAMESPACES['agent']}/services")["items"]
    with site.running_job():
        pass  # This one was placed through the tunnel.
