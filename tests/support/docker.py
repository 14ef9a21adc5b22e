"""A real Docker Engine with the tests' one image. Its socket, folders, processes and network are its own."""

import contextlib
import ctypes
import json
import os
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.kubernetes.box_image import IMAGE, write_image
from tests.support.kubernetes.programs import PROJECT, ends_of_logs, spawn
from tests.support.mesh import wait_until
from tests.support.programs import skip_without

__all__ = ["IMAGE", "Docker", "private_docker"]

_PROGRAMS = PROJECT / ".tools" / "docker"
_NAMESPACES = ["--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_CONTAINERD = """
version = 2
root = "{folder}/containerd"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
grpc.address = "/run/containerd.sock"
"""
_START = """
mount -t tmpfs none /run
ip link set lo up
containerd --config=containerd.toml &
until [ -S /run/containerd.sock ]; do sleep 0.05; done
PATH="$1:$PATH" dockerd --config-file=daemon.json &
wait $!
"""


class Docker:
    def __init__(self, folder, settings=None):
        """`settings` go before these in daemon.json."""
        self._folder = folder
        self._process = None
        # An agent or a worker with these variables runs IMAGE.
        self.env = {
            "DOCKER_HOST": f"unix://{folder}/docker.sock",
            "DOCKER_CONFIG": str(folder / "client"),
            "PATH": f"{_PROGRAMS}{os.pathsep}{os.environ['PATH']}",
            "BERTH_CONTAINER_ENGINE": "docker",
        }
        usual = {
            "hosts": [self.env["DOCKER_HOST"]],
            "containerd": "/run/containerd.sock",
            "data-root": str(folder / "data"),
            "exec-root": "/run/docker",
            "deprecated-key-path": str(folder / "key.json"),
            "cgroup-parent": "berth-tests-docker",
            "storage-driver": "vfs",
            "bridge": "none",
        } | dict.fromkeys(("iptables", "ip-forward", "ip-masq"), False)
        (folder / "daemon.json").write_text(json.dumps(usual | (settings or {})))
        (folder / "containerd.toml").write_text(_CONTAINERD.format(folder=folder))

    def __call__(self, *arguments):
        done = self._ask(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    @property
    def network(self):
        """The file of its network namespace."""
        return f"/proc/{self._process.pid}/ns/net"

    def containers(self):
        return self("ps", "--all", "--format={{.Names}}").split()

    def start(self):
        """Return once it answers."""

        def answers():
            assert self._process.poll() is None, ends_of_logs(self._folder)
            return (self._folder / "docker.sock").exists() and self._ask("ps").returncode == 0

        self._process = spawn(self._folder, "unshare", *_NAMESPACES, "sh", "-ec", _START, "sh", _PROGRAMS)
        wait_until(answers)

    def stop(self):
        """As `systemctl stop docker` does: the engine stops its containers, and exits."""
        if self._process and self._process.poll() is None:
            self._daemon().terminate()
            self._process.wait(60)

    def listener(self):
        """Return a socket that listens on the engine's own loopback, which is all that the engine can reach."""

        def listen():
            with open(self.network) as network:
                assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0
            return socket.create_server(("127.0.0.1", 0))

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(listen).result()

    def _daemon(self):
        (shell,) = psutil.Process(self._process.pid).children()
        return next(child for child in shell.children() if child.name() == "dockerd")

    def _ask(self, *arguments):
        command = [_PROGRAMS / "docker", *map(str, arguments)]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=90)


@contextlib.contextmanager
def private_docker():
    skip_without("containerd", "runc", "busybox", "ip", "unshare")
    if os.geteuid() != 0 or not (_PROGRAMS / "dockerd").exists():
        pytest.skip("Docker Engine needs root, and tools/fetch_docker.sh")
    folder = Path(tempfile.mkdtemp(prefix="berth-docker-"))  # A socket's path is short.
    docker = Docker(folder)
    try:
        docker.start()
        write_image(folder / "box.tar")
        docker("load", "--input", folder / "box.tar")
        yield docker
    finally:
        docker.stop()
        shutil.rmtree(folder, ignore_errors=True)
