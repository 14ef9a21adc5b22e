"""The shipped units, as systemd reads them."""

import sys
from pathlib import Path

from berth_connectors.local.cgroups import RUNS_CGROUP_VARIABLE
from tests.support.programs import run, skip_without

UNITS = Path(__file__).parents[2] / "deploy" / "systemd"


def test_systemd_finds_no_fault_in_the_units(tmp_path):
    skip_without("systemd-analyze")
    for unit in UNITS.iterdir():  # It checks that the programs exist.
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/berth/", f"{sys.prefix}/"))
    done = run("systemd-analyze", "verify", *tmp_path.iterdir())  # Most faults are only warnings.
    assert [line for line in (done.stdout + done.stderr).splitlines() if "berth-" in line] == []


def test_the_worker_names_the_cgroup_of_the_unit_for_runs_and_delegates_none_of_its_own():
    worker = (UNITS / "berth-worker.service").read_text()
    unit = Path(worker.partition(f"Environment={RUNS_CGROUP_VARIABLE}=")[2].split()[0]).name
    assert "\nDelegate=" in (UNITS / unit).read_text()
    assert "\nDelegate=" not in worker
