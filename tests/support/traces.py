"""Finds Alibaba's GPU cluster trace, which is not in this repository. docs/guide/replay.md gives its source."""

from pathlib import Path

FOLDER = Path(__file__).resolve().parents[3] / "shared" / "traces"
NODES = FOLDER / "openb_node_list_all_node.csv"
ABSENT = "the production trace is not in ../shared/traces"


def job_list(name: str) -> Path:
    return FOLDER / f"openb_pod_list_{name}.csv"
