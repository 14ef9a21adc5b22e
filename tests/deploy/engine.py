"""A container engine in a network namespace of its own, and the images that the Compose file names."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
INDEX_SETTINGS = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST")
_STAND_INS = Path(__file__).with_name("stand_ins")
_SETTINGS = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
default_sysctls = []
log_driver = "k8s-file"
[network]
network_backend = "netavark"
network_config_dir = "{folder}/networks"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
lock_type = "file"
pull_policy = "never"
tmp_dir = "{folder}/tmp"
"""
_STORAGE = """
[storage]
driver = "overlay"
graphroot = "{folder}/images"
runroot = "{folder}/run"
"""


class Engine:
    """A subclass has a `program`, the file of its `network` namespace, and its own ways to build and to run Compose."""

    def __init__(self, folder, env):
        self.folder = folder
        self._env = env

    def run(self, *command, env=None, check=True, online=False):
        """Run a command in the namespace, whose loopback gets the published ports. Only downloads run outside."""
        enter = [] if online else ["nsenter", f"--net={self.network}"]
        done = subprocess.run(
            [*enter, *map(str, command)],
            env=os.environ | self._env | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert not check or done.returncode == 0, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
        return done

    def __call__(self, *arguments, **options):
        return self.run(self.program, *arguments, **options).stdout

    def import_base(self):
        def bootstrap(file):
            root = self.folder / "base"
            packages = "--include=python3,python3-venv,ca-certificates"
            self.run("debootstrap", "--variant=minbase", packages, "bookworm", root, online=True)
            unwanted = ("var/cache/apt", "var/lib/apt/lists", "usr/share/doc", "usr/share/locale", "usr/share/man")
            self.run("tar", "-cf", file, "-C", root, *(f"--exclude=./{each}/*" for each in unwanted), ".")

        path = "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        self("import", "--change", path, self._cached("base.tar", bootstrap), "berth-base")

    def build_stand_in(self, service, tag):
        self.build(tag, "--file", _STAND_INS / f"{service}.Dockerfile", _STAND_INS)

    def _cached(self, name, make):
        file = Path(os.environ.get("DEPLOY_CACHE") or self.folder).absolute() / name
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            make(file.with_suffix(".part"))
            file.with_suffix(".part").rename(file)
        return file


class Podman(Engine):
    """With storage and settings of its own."""

    program = "podman"

    def __init__(self, folder):
        files = {"CONTAINERS_CONF": folder / "containers.conf", "CONTAINERS_STORAGE_CONF": folder / "storage.conf"}
        for file, text in zip(files.values(), (_SETTINGS, _STORAGE), strict=True):
            file.write_text(text.format(folder=folder))
        super().__init__(folder, {name: str(file) for name, file in files.items()})
        self.namespace = folder.name
        self.network = f"/run/netns/{self.namespace}"

    def compose(self, folder, *arguments):
        return self.run("podman-compose", "-p", "berth", "-f", folder / "compose.yaml", *arguments)

    def up(self, folder):
        """podman-compose 1.0 waits for no condition, so a service that starts too soon is restarted."""
        self.compose(folder, "up", "--detach", "--no-build")

    def container(self, service):
        return f"berth_{service}_1"

    def health(self, container):
        done = self.run("podman", "healthcheck", "run", container, check=False)
        return done.stdout.strip() if done.returncode else "healthy"

    def build(self, tag, *arguments):
        # Podman's own format has no place for a health check.
        options = ["--format=docker", "--network=host", "--pull-never", "--layers=false"]
        self("build", *options, "--tag", tag, *arguments, online=True)

    def build_berth(self):
        options = [f"--build-arg={name}" for name in INDEX_SETTINGS if os.environ.get(name)]
        if authority := os.environ.get("PIP_CERT"):
            options.append(f"--secret=id=pip-cert,src={authority}")
        self.build("berth", "--build-arg=BASE=berth-base", *options, ROOT)


def require(*programs):
    common = ("runc", "catatonit", "debootstrap", "ip", "iptables", "nsenter", "curl")
    missing = [str(name) for name in (*programs, *common) if not shutil.which(name)]
    assert not missing, f"install {', '.join(missing)}; docs/operating/deploy-compose.md lists the packages"
    assert os.geteuid() == 0, "debootstrap and network namespaces need root"


@contextlib.contextmanager
def private_engine():
    require("podman", "podman-compose")
    # Podman keeps one name server for all of root's networks, and it could not listen in the new namespace.
    running = {process.info["name"] for process in psutil.process_iter(["name"])}
    assert "aardvark-dns" not in running, "stop root's other podman containers first; podman shares their name server"
    with contextlib.ExitStack() as undo:
        # Podman takes no runroot of over 50 characters.
        engine = Podman(Path(tempfile.mkdtemp(prefix="berth-deploy-")))
        undo.callback(shutil.rmtree, engine.folder)
        undo.callback(engine.run, "umount", engine.folder / "images/overlay", check=False, online=True)
        engine.run("ip", "netns", "add", engine.namespace, online=True)
        undo.callback(engine.run, "ip", "netns", "delete", engine.namespace, online=True)
        engine.run("ip", "link", "set", "lo", "up")
        undo.callback(engine, "rm", "--all", "--force", "--time=0", check=False)
        undo.callback(engine, "pod", "rm", "--all", "--force", "--time=0", check=False)
        yield engine
