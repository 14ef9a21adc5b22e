"""Docker Engine and Docker Compose, with bridges, firewall rules and a name server in a namespace of their own."""

import contextlib
import shutil
import tempfile
from pathlib import Path

from tests.deploy.engine import ROOT, Engine, require
from tests.support.docker import Docker
from tests.support.kubernetes.programs import spawn
from tests.support.mesh import wait_until

_DEFAULT_BASE = (ROOT / "Dockerfile").read_text().partition("ARG BASE=")[2].split()[0]


class DockerEngine(Engine):
    program = "docker"

    def __init__(self, folder):
        settings = {"storage-driver": "overlay2", "bridge": "", "init-path": shutil.which("catatonit")}
        self.daemon = Docker(folder, settings | dict.fromkeys(("iptables", "ip-forward", "ip-masq"), True))
        super().__init__(folder, self.daemon.env | {"DOCKER_BUILDKIT": "1"})

    @property
    def network(self):
        return self.daemon.network

    def compose(self, folder, *arguments):
        return self.run("docker-compose", "--file", folder / "compose.yaml", *arguments)

    def up(self, folder):
        self.compose(folder, "up", "--detach", "--wait")

    def container(self, service):
        return f"berth-{service}-1"

    def health(self, container):
        return self("inspect", "--format={{.State.Health.Status}}", container).strip()

    def build(self, tag, *arguments):
        with self._online():
            self("build", "--tag", tag, *arguments)

    def build_berth(self):
        self("tag", "berth-base", _DEFAULT_BASE)
        with self._online():
            self.compose(ROOT / "deploy/compose", "build")

    @contextlib.contextmanager
    def _online(self):
        """Give builds a way out, through a process's sockets, so that the machine's network is not changed."""
        options = ("--configure", "--disable-host-loopback", "--netns-type=path")
        link = spawn(self.folder, "slirp4netns", *options, self.network, "tap0")
        try:
            wait_until(lambda: self.run("ip", "route", "show", "default").stdout)
            yield
        finally:
            link.terminate()
            link.wait()


@contextlib.contextmanager
def docker_engine():
    require("containerd", "slirp4netns", "unshare", "docker-compose", ROOT / ".tools/docker/dockerd")
    with tempfile.TemporaryDirectory(prefix="berth-deploy-") as folder:  # A socket's path is short.
        engine = DockerEngine(Path(folder))
        try:
            engine.daemon.start()
            yield engine
        finally:
            engine.daemon.stop()
