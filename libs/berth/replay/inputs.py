"""All that a replay needs, read and checked before anything starts."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from berth.replay.fleet import write_clusters
from berth.replay.job_list import read_jobs
from berth.replay.private_mesh import PrivateMesh, private_mesh
from berth.replay.settings import read_settings
from berth.replay.workload import Workload
from berth_core.errors import InputError
from berth_core.model import Node
from berth_core.syntax.node_files import read_nodes


@dataclass(frozen=True)
class ReplayInputs:
    nodes: list[Node]
    cluster_count: int
    workload: Workload
    settings: dict[str, object]
    shared_gpus: bool = False

    @contextlib.contextmanager
    def mesh(self, folder: Path) -> Iterator[PrivateMesh]:
        clusters = write_clusters(self.nodes, self.cluster_count, folder / "replay-nodes")
        with private_mesh(self.settings | {"clusters": clusters}, folder) as mesh:
            yield mesh


def read_inputs(
    nodes_file: Path, jobs_file: Path, cluster_count: int, config_file: Path | None, *, shared_gpus: bool = False
) -> ReplayInputs:
    nodes = read_fleet(nodes_file, cluster_count)
    workload = read_jobs(content_of(jobs_file, "--jobs"), str(jobs_file), shared_gpus=shared_gpus)
    return ReplayInputs(nodes, cluster_count, workload, read_settings(config_file), shared_gpus)


def read_fleet(nodes_file: Path, cluster_count: int) -> list[Node]:
    nodes = read_nodes(content_of(nodes_file, "--nodes"), str(nodes_file))
    if len(nodes) < cluster_count:
        raise InputError(
            f"{nodes_file} has too few nodes ({len(nodes):,}) for --clusters {cluster_count}. "
            "Give each cluster at least one."
        )
    return nodes


def content_of(path: Path, option: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{option} {path} cannot be read: {error.strerror}. Check the path.") from None
