"""A real S3 server, SeaweedFS, on loopback ports.

`Mesh(folder, {"store": shared_s3().new_store()})` is a mesh on S3. TEST_STORE=s3 makes every mesh of a run one.
"""

import atexit
import functools
import itertools
import json
import random
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.support.kubernetes.programs import find
from tests.support.programs import skip_without

BUCKET = "berth"
_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def _free_ports(count):
    """Below those that the kernel hands out, since the server takes a while to bind them, and apart from Berth's."""
    ports = []
    with ExitStack() as held:
        while len(ports) < count:
            with suppress(OSError):
                listener = held.enter_context(socket.create_server(("127.0.0.1", random.randrange(30_200, 31_000))))
                ports.append(listener.getsockname()[1])
    return ports


class S3:
    """As a context manager it starts a new server with one bucket, and at the end stops it and removes its data."""

    def __init__(self):
        skip_without("weed", "setpriv")
        self.key_id, self.secret = secrets.token_hex(10), secrets.token_hex(20)
        self._ports = dict(zip(_PORTS, _free_ports(len(_PORTS)), strict=True))
        self.endpoint = f"http://127.0.0.1:{self._ports['s3.port']}"
        self._names = itertools.count()
        self._process = None

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="berth-s3-"))
        self.credentials_file = self.folder / "credentials"
        self.credentials_file.write_text(
            f"[default]\naws_access_key_id = {self.key_id}\naws_secret_access_key = {self.secret}\n"
        )
        key = {"accessKey": self.key_id, "secretKey": self.secret}
        # It makes a bucket at an administrator's first write. The tests' own key is no administrator's.
        self._admin = {"accessKey": secrets.token_hex(10), "secretKey": secrets.token_hex(20)}
        identities = [
            {"name": "berth", "credentials": [key], "actions": ["Read", "Write", "List"]},
            {"name": "admin", "credentials": [self._admin], "actions": ["Admin", "Read", "Write", "List"]},
        ]
        (self.folder / "s3.json").write_text(json.dumps({"identities": identities}))
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def new_store(self):
        """Return the `store` section of a configuration, with a prefix that nothing else uses."""
        return {
            "bucket": f"s3://{BUCKET}/store-{next(self._names)}",
            "endpoint": self.endpoint,
            "credentialsFile": str(self.credentials_file),
        }

    def objects(self, store=None):
        """Return an obstore client for the objects of a section that `new_store` gave."""
        return S3Store(
            BUCKET,
            prefix=store and store["bucket"].rpartition("/")[2],
            aws_endpoint_url_s3=self.endpoint,
            access_key_id=self._admin["accessKey"],
            secret_access_key=self._admin["secretKey"],
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def start(self):
        from tests.support.mesh import wait_until

        options = {
            **self._ports,
            "dir": self.folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "s3.ip.bind": "127.0.0.1",
            "s3.config": self.folder / "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": self.folder / "s3.sock",
            "filer.localSocket": self.folder / "filer.sock",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 100,
            "volume.minFreeSpace": "0",
        }
        # A test process that is killed runs no exit handlers.
        command = [find("setpriv"), "--pdeathsig", "KILL", find("weed"), f"-logdir={self.folder}", "server", "-s3"]
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [*command, *(f"-{name}={value}" for name, value in options.items())],
                cwd=self.folder,
                env={"HOME": str(self.folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"},
                stdout=log,
                stderr=log,
            )
        wait_until(self._answers, interval=0.1)

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            for part in ("master", "volume", "filer", "s3"):  # No option moves these.
                Path(f"/tmp/seaweedfs-{part}-grpc-{self._ports[f'{part}.port.grpc']}.sock").unlink(missing_ok=True)

    def _answers(self):
        assert self._process.poll() is None, (self.folder / "log").read_text()
        try:
            for _ in range(2):  # It takes one write at once, and holds the next until it is 15 s old.
                self.objects().put("ready", b"yes")
        except (BaseError, OSError):
            return False
        return True


@functools.cache
def shared_s3():
    """Return this process's one server, for tests that never stop it."""
    server = S3().__enter__()
    atexit.register(server.__exit__)
    return server
