"""Builds the tests' one container image from this machine's static busybox, so that no registry is needed."""

import hashlib
import io
import json
import platform
import subprocess
import tarfile
from pathlib import Path

from tests.support.kubernetes.programs import find

IMAGE = "localhost/box:1"
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def write_image(path):
    layer = _layer()
    settings = {
        "os": "linux",
        "architecture": ARCHITECTURES[platform.machine()],
        # The image is also every pod's sandbox, whose command must not end.
        "config": {"Env": ["PATH=/bin"], "Cmd": ["sleep", "86400"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"RepoTags": [IMAGE], "Config": "settings.json", "Layers": ["layer.tar"]}]
    with tarfile.open(path, "w") as archive:
        _add(archive, "layer.tar", layer)
        _add(archive, "settings.json", json.dumps(settings).encode())
        _add(archive, "manifest.json", json.dumps(manifest).encode())


def _layer():
    busybox = find("busybox")
    applets = set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        _add(archive, "bin", type=tarfile.DIRTYPE, mode=0o755)
        _add(archive, "tmp", type=tarfile.DIRTYPE, mode=0o1777)
        _add(archive, "bin/busybox", Path(busybox).read_bytes(), mode=0o755)
        for applet in sorted(applets):
            _add(archive, f"bin/{applet}", type=tarfile.SYMTYPE, linkname="busybox")
    return content.getvalue()


def _add(archive, name, content=b"", **attributes):
    entry = tarfile.TarInfo(name)
    entry.size = len(content)
    for attribute, value in attributes.items():
        setattr(entry, attribute, value)
    archive.addfile(entry, io.BytesIO(content))
