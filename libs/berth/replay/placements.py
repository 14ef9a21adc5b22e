"""The placements file: CSV with a row for each placed job, in the order of submission."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from berth.replay.destinations import writing
from berth.replay.placement_watch import ON_A_NODE
from berth.replay.private_mesh import CALL_SECONDS, PrivateMesh
from berth_api.v1.submit_pb2 import ListJobsRequest
from berth_core.syntax.csv_tables import as_text


class Placement(NamedTuple):
    job: str  # Its name.
    cluster: str
    node: str


COLUMNS = Placement._fields


def fetch_placements_by_id(mesh: PrivateMesh) -> dict[str, Placement]:
    request = ListJobsRequest(filter=ON_A_NODE, page_size=1000)
    placements: dict[str, Placement] = {}
    while True:
        page = mesh.api.ListJobs(request, metadata=mesh.credential, timeout=CALL_SECONDS)
        placements |= {job.id: Placement(job.name, job.cluster, job.node) for job in page.jobs}
        if not page.next_page_token:
            return placements
        request.page_token = page.next_page_token


class _JournalLine(msgspec.Struct):
    job: int = 0
    gpus: tuple[int, ...] = ()


def read_devices(state_dir: Path) -> dict[str, tuple[int, ...]]:
    """Return, by job id, the device numbers that the simulated clusters gave out."""
    decoder = msgspec.json.Decoder(_JournalLine)
    lines = (
        line
        for journal in state_dir.glob("clusters/*/journal.jsonl")
        for line in decoder.decode_lines(journal.read_bytes().rpartition(b"\n")[0])
    )
    return {str(line.job): line.gpus for line in lines if line.gpus}


def devices_cell(numbers: Sequence[int]) -> str:
    return " ".join(map(str, numbers))


def write_placements(path: Path, rows: Iterable[Sequence[str]], columns: Sequence[str] = COLUMNS) -> None:
    with writing("--placements", path) as stream:
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows(map(as_text, row) for row in rows)
