"""The fleet and settings of the testbed published with Vela: 20,000 nodes in seven edge and three cloud clusters."""

import json
from pathlib import Path

# How many nodes, their CPUs, their GiB of memory.
EDGE = [(600, 4, 1), (400, 4, 2), (800, 4, 4), (200, 4, 8)]
CLOUD = [(1000, 2, 4), (600, 4, 8), (400, 8, 16)]
CLUSTERS = {f"edge-{number}": EDGE for number in range(1, 8)} | {f"cloud-{number}": CLOUD for number in range(1, 4)}
SETTINGS = {"percentageOfClustersToSample": 50, "nodesToSampleBp": 400, "commitCandidateNodes": 3}

JOB_CPUS = 4
JOB_GIB = 4
JOBS_THAT_FIT = 11_200

NODE_HEADER = "sn,cpu_milli,memory_mib,gpu,model"


def node_rows(cluster: str, times: int = 1) -> list[str]:
    sizes = [(cpus, gib) for count, cpus, gib in CLUSTERS[cluster] for _ in range(count * times)]
    return [f"{cluster}-{index:04},{cpus * 1000},{gib * 1024},0," for index, (cpus, gib) in enumerate(sizes)]


def write_nodes(path: Path, times: int = 1) -> Path:
    """Write the whole fleet, interleaved so that dealing it round ten clusters gives the testbed's own."""
    rounds = zip(*(node_rows(cluster, times) for cluster in CLUSTERS), strict=True)
    return _write(path, [NODE_HEADER, *(row for one_round in rounds for row in one_round)])


def write_cluster(path: Path, cluster: str) -> Path:
    return _write(path, [NODE_HEADER, *node_rows(cluster)])


def write_jobs(path: Path, count: int = JOBS_THAT_FIT) -> Path:
    rows = (f"job-{index:05},{JOB_CPUS * 1000},{JOB_GIB * 1024},0" for index in range(count))
    return _write(path, ["name,cpu_milli,memory_mib,num_gpu", *rows])


def write_settings(path: Path) -> Path:
    return _write(path, [json.dumps(SETTINGS)])


def _write(path: Path, lines: list[str]) -> Path:
    path.write_text("\n".join(lines) + "\n")
    return path
