"""The placements file: CSV with a row for each placed job, in the order of submission."""

import csv
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from berth.replay.placement_watch import ON_A_NODE
from berth.replay.private_mesh import CALL_SECONDS, PrivateMesh
from berth_api.v1.submit_pb2 import ListJobsRequest
from berth_core.errors import InputError

Placement = tuple[str, str, str]
COLUMNS = ("job", "cluster", "node")
# An apostrophe is escaped too, so that a reader can always drop a leading one.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def check_destination(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse now what would otherwise fail, or do harm, once the replay is over."""
    if os.path.isdir(path):
        problem = "it is a folder"
    elif not os.path.isdir(path.parent):
        problem = f"the folder {path.parent} does not exist"
    elif not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        problem = "permission is denied"
    elif os.path.isfile(path) and any(path.samefile(source) for source in inputs):
        problem = "it is one of the replay's inputs"
    else:
        return
    raise InputError(f"--placements {path} cannot be written: {problem}. Name another file.")


def fetch_placements(mesh: PrivateMesh) -> list[Placement]:
    request = ListJobsRequest(filter=ON_A_NODE, page_size=1000)
    placements: list[Placement] = []
    while True:
        page = mesh.api.ListJobs(request, metadata=mesh.credential, timeout=CALL_SECONDS)
        placements += [(job.name, job.cluster, job.node) for job in page.jobs]
        if not page.next_page_token:
            return placements
        request.page_token = page.next_page_token


def write_placements(path: Path, placements: Sequence[Placement]) -> None:
    try:
        with open(path, "w", encoding="utf-8", newline="") as stream:
            writer = csv.writer(stream, lineterminator="\n")
            writer.writerow(COLUMNS)
            writer.writerows(map(_as_text, placement) for placement in placements)
    except OSError as error:
        raise InputError(f"--placements {path} cannot be written: {error.strerror}. Name another file.") from None


def _as_text(cell: str) -> str:
    return f"'{cell}" if cell.startswith(_FORMULA_STARTS) else cell
