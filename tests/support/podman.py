"""Gives podman the tests' one image, in storage and settings of the test's own."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.kubernetes.box_image import IMAGE, write_image
from tests.support.kubernetes.programs import CannotRunError, find, require

__all__ = ["IMAGE", "Podman", "private_podman"]

_SETTINGS = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
default_sysctls = []
[network]
network_config_dir = "{folder}/networks"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
lock_type = "file"
pull_policy = "{pull_policy}"
tmp_dir = "{folder}/tmp"
"""
_STORAGE = """
[storage]
driver = "vfs"
graphroot = "{folder}/images"
runroot = "{folder}/run"
"""


class Podman:
    def __init__(self, folder):
        self._folder = folder
        (folder / "containers.conf").write_text(_SETTINGS.format(folder=folder, pull_policy="never"))
        (folder / "storage.conf").write_text(_STORAGE.format(folder=folder))
        # An agent or a worker with these variables runs IMAGE.
        self.env = {
            "CONTAINERS_CONF": str(folder / "containers.conf"),
            "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
            "BERTH_CONTAINER_ENGINE": "podman",
        }

    def __call__(self, *arguments):
        command = [find("podman"), *map(str, arguments)]
        done = subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True, timeout=90)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def pulling_from(self, address):
        """Return variables with which it pulls, and takes the registry at `address` for docker.io."""
        settings, registries = self._folder / "pulling.conf", self._folder / "registries.conf"
        settings.write_text(_SETTINGS.format(folder=self._folder, pull_policy="missing"))
        registries.write_text(f'[[registry]]\nprefix = "docker.io"\nlocation = "{address}"\ninsecure = true\n')
        # As a proxy it refuses everything, so no other registry can be reached.
        proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://{address}") | {"NO_PROXY": "127.0.0.1"}
        return proxies | {"CONTAINERS_CONF": str(settings), "CONTAINERS_REGISTRIES_CONF": str(registries)}

    def containers(self):
        return self("ps", "--all", "--format={{.Names}}").split()


@contextlib.contextmanager
def private_podman():
    try:
        require("podman", "runc", "busybox")
    except CannotRunError as error:
        pytest.skip(str(error))
    folder = Path(tempfile.mkdtemp(prefix="berth-podman-"))  # Podman takes no runroot of over 50 characters.
    podman = Podman(folder)
    try:
        write_image(folder / "box.tar")
        podman("load", "--input", folder / "box.tar")
        yield podman
    finally:
        podman("rm", "--all", "--force", "--time=0")
        shutil.rmtree(folder, ignore_errors=True)
