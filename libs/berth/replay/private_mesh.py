"""A mesh that lives for one replay."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import grpc

from berth.replay.errors import ReplayError
from berth_api.v1.fleet_pb2 import Cluster
from berth_api.v1.submit_pb2 import ListClustersRequest
from berth_api.v1.submit_pb2_grpc import SubmitServiceStub
from berth_runtime.rpc.channel_options import CLIENT_OPTIONS
from berth_runtime.state_dir import StateDir

START_SECONDS = 600
STOP_SECONDS = 30
CALL_SECONDS = 120


@dataclass(frozen=True)
class PrivateMesh:
    state: StateDir
    api: SubmitServiceStub
    credential: tuple[tuple[str, str], ...]

    def clusters(self) -> list[Cluster]:
        request = ListClustersRequest()
        clusters: list[Cluster] = []
        while True:
            page = self.api.ListClusters(request, metadata=self.credential, timeout=CALL_SECONDS)
            clusters += page.clusters
            if not page.next_page_token:
                return clusters
            request.page_token = page.next_page_token


@contextlib.contextmanager
def private_mesh(config: Mapping[str, object], folder: Path) -> Iterator[PrivateMesh]:
    """Run `berth up` with its state in `folder`, and yield once every cluster takes jobs."""
    state = StateDir(folder)
    config_file, log = folder / "replay-config.json", folder / "replay.log"
    services = config.get("services", {"rebalancer": []})  # A replay moves nothing.
    assert isinstance(services, Mapping)
    config = {**config, "services": {"console": [], **services}}
    config_file.write_text(json.dumps(config, indent=2, default=str), encoding="utf-8")
    options = ["--config", str(config_file), "--state-dir", str(folder), "--listen", "127.0.0.1:0"]
    with open(log, "wb") as output:
        # In a session of its own it misses the terminal's Ctrl-C, so that it is stopped once, in order.
        supervisor = subprocess.Popen(
            [sys.executable, "-P", "-m", "berth", "up", *options],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            # With the operator's BERTH_LEDGER, the replay's jobs would land in a real queue.
            env={name: value for name, value in os.environ.items() if not name.startswith("BERTH_")},
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        _await_ready_line(supervisor, log, deadline)
        with grpc.insecure_channel(state.address.read_text().strip(), options=CLIENT_OPTIONS) as channel:
            credential = (("authorization", f"Bearer {state.token.read_text().strip()}"),)
            mesh = PrivateMesh(state, SubmitServiceStub(channel), credential)
            _await_clusters(mesh, deadline)
            yield mesh
    except grpc.RpcError as error:
        raise ReplayError(f"a call to the replay's mesh failed: {error.details()}{_last_words(log)}") from None
    finally:
        _stop(supervisor)


def _await_ready_line(supervisor: subprocess.Popen[bytes], log: Path, deadline: float) -> None:
    while not any(line.startswith(b"ready") for line in log.read_bytes().splitlines()):
        if supervisor.poll() is not None:
            raise ReplayError(f"the replay's mesh did not start.{_last_words(log)}")
        if time.monotonic() > deadline:
            raise ReplayError(f"the replay's mesh was not ready after {START_SECONDS} s.{_last_words(log)}")
        time.sleep(0.05)


def _await_clusters(mesh: PrivateMesh, deadline: float) -> None:
    while late := [cluster for cluster in mesh.clusters() if not cluster.ready]:
        if time.monotonic() > deadline:
            raise ReplayError(f'cluster "{late[0].name}" was not ready after {START_SECONDS} s: {late[0].message}')
        time.sleep(0.05)


def _last_words(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines()[-10:]
    return "".join(f"\n  {line.removeprefix('error: ')}" for line in lines if not line.startswith("ready"))


def _stop(supervisor: subprocess.Popen[bytes]) -> None:
    supervisor.terminate()
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            supervisor.wait(STOP_SECONDS)
    finally:
        supervisor.kill()  # Its services die with it.
        supervisor.wait()
