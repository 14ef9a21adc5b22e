"""Finds podman or docker, and words a run as its options. Users' text goes only where it cannot be read as one."""

import json
import logging
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from berth_connectors.interface import LEAST_SHM_BYTES
from berth_connectors.local.accounts import Account
from berth_connectors.local.cgroups import Limits
from berth_connectors.local.container_shim import Handle
from berth_core.error_text import describe
from berth_core.errors import InputError

ENGINE_VARIABLE = "BERTH_CONTAINER_ENGINE"  # Decides in place of the setting "auto".
_KINDS = ("podman", "docker")
_ENGINE_ENVIRONMENT = re.compile(
    r"PATH|HOME|USER|TMPDIR|REGISTRY_AUTH_FILE|(XDG|DBUS|CONTAINERS|DOCKER|SSL_CERT)_\w+|(?i:(https?|no)_proxy)"
)
_REFERENCE = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:/@-]{0,511}")
# To podman, a name that starts with one of these is a file of the host, or another store.
_TRANSPORT = re.compile(
    r"(atomic|containers-storage|dir|docker-archive|docker-daemon|oci|oci-archive|ostree|sif|tarball):"
)
_LONGEST_LINE = 60_000  # Of a file of variables.
_LEAST_MEMORY, _LEAST_MILLICORES = 6 * 2**20, 10  # Engines refuse less.
_log = logging.getLogger(__name__)


class Container(msgspec.Struct, frozen=True):
    """All that it takes to make a run's container, and to remove it after a restart."""

    engine: list[str]
    engine_env: dict[str, str]  # Never holds anything of the job's, which could steer the engine.
    options: list[str]
    image: str
    arguments: list[str]
    env_file: str  # Keeps the job's variables out of the host's list of processes.
    opening: list[str] = []  # Runs a second container, which lets this process read what the job's wrote.

    def open_up(self, uid: str) -> None:
        """If it fails, as for an image with no chmod, most files can still be read. Blocks."""
        if self.opening:  # The image is the user's, so its chmod may never return.
            handle = Handle(uid, self.engine, self.engine_env)
            if handle.ask(self.opening[0], f"--name={handle.name}", *self.opening[1:]) is None:
                handle.remove()


class Engine(NamedTuple):
    kind: str
    path: str
    env: dict[str, str]
    can_limit: bool
    nests_cgroups: bool

    def container(
        self,
        *,
        image: str,
        command: Sequence[str],
        args: Sequence[str],
        env: Mapping[str, str],
        workdir: str,
        account: Account | None,
        limits: Limits,
        memory_bytes: int,
        gpu_ids: Sequence[str],
        mounts: Mapping[str, str],
        mps_pipes: Path | None,
    ) -> Container:
        _check_image(image)
        if any("\0" in text for text in (*command, *args, *env.values(), workdir)):
            raise InputError("the job's command, env or workingDir holds a NUL character; remove it")
        engine = [self.path]
        options = ["--network=host", "--security-opt=no-new-privileges", "--cap-drop=NET_RAW"]
        options += ["--log-driver=none", "--no-healthcheck", "--stop-timeout=0"]
        # For an engine that stops. On SIGTERM a job may exit with 0, which would read as having finished.
        options.append("--stop-signal=KILL")
        if mps_pipes:  # MPS talks to its clients through the host's shared memory too.
            options += ["--ipc=host", f"--volume={mps_pipes}:{mps_pipes}"]
        else:  # A job that states no memory gets what Linux gives a process. Only the pages in use cost anything.
            options.append(f"--shm-size={max(memory_bytes or psutil.virtual_memory().total // 2, LEAST_SHM_BYTES)}")
        if account:
            options += [f"--user={account.uid}:{account.gid}", "--cap-drop=ALL"]
        elif mps_pipes:  # It serves one user at a time. To a rootless podman, root is the user who runs it.
            options.append("--user=0:0" if self.kind == "podman" else f"--user={os.geteuid()}:{os.getegid()}")
        if self.nests_cgroups:  # A relative parent puts the container beneath this process's cgroups.
            engine.append("--cgroup-manager=cgroupfs")
            options += ["--cgroups=no-conmon", "--cgroup-parent=."]
        bounds = []
        if self.can_limit and limits.memory_bytes:
            size = max(limits.memory_bytes, _LEAST_MEMORY)
            bounds += [f"--memory={size}", f"--memory-swap={size}"]
        if self.can_limit and 0 < limits.millicores < 1000 * (os.cpu_count() or 1):
            bounds.append(f"--cpus={max(limits.millicores, _LEAST_MILLICORES) / 1000}")
        options += bounds
        if workdir:
            if not workdir.startswith("/"):
                raise InputError(f"a container's workingDir must start with /, and {describe(workdir)} does not")
            options.append(f"--workdir={workdir}")
        if self.kind == "podman":
            options += ["--http-proxy=false", *(f"--device=nvidia.com/gpu={gpu}" for gpu in gpu_ids)]
            if command:  # As JSON, or podman would take a program's name for JSON if it looked like it.
                options.append(f"--entrypoint={json.dumps([command[0]])}")
        else:
            if gpu_ids:
                options.append(f'--gpus="device={",".join(gpu_ids)}"')
            if command:
                options.append(f"--entrypoint={command[0]}")
        if any(":" in folder for folder in mounts):
            raise InputError("an engine cannot mount a folder with a colon in its path; move this node's state folder")
        volumes = [f"--volume={folder}:{seen_at}:z" for folder, seen_at in mounts.items()]
        options += volumes
        opening = []
        if mounts and os.geteuid():  # The image's user is another one to the host.
            opening = ["run", "--rm", "--network=none", "--security-opt=no-new-privileges", "--user=0:0", *volumes]
            opening += ["--cap-drop=ALL", "--cap-add=FOWNER", "--cap-add=DAC_OVERRIDE", *bounds]
            opening += ["--log-driver=none", "--no-healthcheck", "--stop-timeout=0", "--pull=never"]
            opening += ["--entrypoint=chmod", "--", image, "-R", "a+rwX", *mounts.values()]
        lines = []
        for name, value in env.items():
            if not re.fullmatch(r"[^\s#=*][^\s=*]*", name):
                raise InputError(f"a container engine cannot set the variable {describe(name)}; rename it")
            line = f"{name}={value}"
            if "\n" in value or "\r" in value or len(line.encode()) > _LONGEST_LINE:
                options.append(f"--env={line}")
            else:
                lines.append(f"{line}\n")
        return Container(engine, self.env, options, image, [*command[1:], *args], "".join(lines), opening)


def _check_image(image: str) -> None:
    if not _REFERENCE.fullmatch(image) or _TRANSPORT.match(image) or ":/" in image or ".." in image:
        raise InputError(
            f"the image {describe(image)} is not the name of one in a registry; write [REGISTRY/]NAME[:TAG][@DIGEST]"
        )


def find_engine(choice: str, cgroups_version_1: bool) -> Engine | None:
    """Return the first engine that answers. One that was asked for by name has to. Blocks."""
    if choice == "auto":
        choice = os.environ.get(ENGINE_VARIABLE) or choice
    if choice not in (*_KINDS, "auto", "none"):
        raise InputError(f"{ENGINE_VARIABLE} is {describe(choice)}; set it to auto, podman, docker or none")
    for kind in _KINDS:
        if choice in (kind, "auto"):
            found = _probe(kind, cgroups_version_1)
            if isinstance(found, Engine):
                return found
            if choice == kind:
                raise InputError(f"{kind} cannot run containers here: {found}; mend that, or choose another engine")
            _log.info("not running images with %s: %s", kind, found)
    return None


def _probe(kind: str, cgroups_version_1: bool) -> Engine | str:
    if not (path := shutil.which(kind)):
        return "it is not installed"
    env = {name: value for name, value in os.environ.items() if _ENGINE_ENVIRONMENT.fullmatch(name)}
    try:
        answer = subprocess.run(
            [path, "info", "--format={{json .}}"],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=20,
        )
        facts = dict(json.loads(answer.stdout)) if answer.returncode == 0 else {}
    except (OSError, ValueError, TypeError, subprocess.SubprocessError) as error:
        return str(error)
    if host := facts.get("host"):  # Podman, under either name.
        can_limit = {"cpu", "memory"} <= set(host.get("cgroupControllers") or ())
        return Engine("podman", path, env, can_limit, cgroups_version_1 and os.geteuid() == 0)
    if facts.get("ServerVersion"):  # A docker client answers even with no engine behind it.
        return Engine("docker", path, env, bool(facts.get("MemoryLimit") and facts.get("CpuCfsQuota")), False)
    return " ".join([*answer.stderr.split(), *(facts.get("ServerErrors") or ())]) or "no engine answers"
