"""A mesh under `berth up`, and agents that join it as processes of their own."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import grpc

from berth.replay.private_mesh import PrivateMesh
from berth_api.v1.submit_pb2_grpc import SubmitServiceStub
from berth_runtime.config.loader import load_config
from berth_runtime.rpc.channel_options import CLIENT_OPTIONS
from berth_runtime.state_dir import StateDir
from tests.benchmarks.figures import WrongResultError
from tests.benchmarks.process_usage import cpu_seconds
from tests.support.joined import JoinedAgent
from tests.support.mesh import Mesh, wait_until

START_SECONDS = 900


class Fleet:
    def __init__(self, mesh: Mesh, channel: grpc.Channel) -> None:
        self.mesh = mesh
        self.calls = PrivateMesh(
            StateDir(mesh.state_dir), SubmitServiceStub(channel), (("authorization", f"Bearer {mesh.token}"),)
        )
        self._agents: list[JoinedAgent] = []

    def join(self, cluster: dict, address: str | None = None) -> None:
        self._agents.append(agent := JoinedAgent(self.mesh, cluster, address=address))
        journals = self.mesh.state_dir / "clusters"  # Where the checker looks.
        journals.mkdir(exist_ok=True)
        (journals / agent.name).symlink_to(agent.folder)

    def await_ready(self, count: int) -> None:
        def all_ready() -> bool:
            if ended := [agent.name for agent in self._agents if agent.process.poll() is not None]:
                raise WrongResultError(f"the agent of {ended[0]} has exited")
            with contextlib.suppress(grpc.RpcError):
                return sum(cluster.ready for cluster in self.calls.clusters()) == count
            return False

        wait_until(all_ready, START_SECONDS, interval=0.25)

    def cpu_seconds(self) -> dict[str, float]:
        """Return each service's CPU time so far, with the agents as one."""
        used = {"agents": sum(cpu_seconds(agent.process.pid) for agent in self._agents)}
        for name, pid in self.mesh.pids().items():
            service = "agents" if name.startswith("agent") else name
            used[service] = used.get(service, 0) + cpu_seconds(pid)
        return used


@contextlib.contextmanager
def fleet(folder: Path, config: dict, *, tls: bool = False) -> Iterator[Fleet]:
    mesh = Mesh(folder, dict(config))
    if tls:
        (folder / "tls.yaml").write_text(mesh.cli("certs", "certs").stdout)
        mesh.config["tls"] = load_config(folder / "tls.yaml").tls.model_dump(by_alias=True, exclude_unset=True)
    with mesh:
        if tls:
            trust = grpc.ssl_channel_credentials((folder / "certs" / "ca.crt").read_bytes())
            channel = grpc.secure_channel(mesh.address, trust, CLIENT_OPTIONS)
        else:
            channel = grpc.insecure_channel(mesh.address, CLIENT_OPTIONS)
        with channel:
            yield Fleet(mesh, channel)
