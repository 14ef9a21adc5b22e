"""The ledgers and the agents' and workers' folders that a release wrote open whole, and their jobs finish."""

import pytest

from tests.compatibility.builds import TODAY, Edit, planted
from tests.compatibility.upgrade import upgrade_breaks
from tests.support.postgres import shared_postgres


def empty_database():
    return shared_postgres().new_database(migrated=False)


def migration(statements):
    return Edit("berth_ledger", r"^(?=VERSION = len\(MIGRATIONS\))", f"MIGRATIONS = [*MIGRATIONS, {statements!r}]\n")


@pytest.mark.parametrize("ledger", ["sqlite", "postgres"])
def test_stored_state_opens_whole_and_its_jobs_finish_once(release, tmp_path, ledger):
    assert upgrade_breaks(release, TODAY, tmp_path, empty_database() if ledger == "postgres" else None) == []


def test_a_migration_is_reported_for_a_lost_row_and_not_for_a_new_column(release, tmp_path):
    lossy = migration("ALTER TABLE jobs ADD COLUMN planted TEXT; DELETE FROM tokens WHERE revoked_at IS NOT NULL")
    assert upgrade_breaks(release, planted(tmp_path / "source", lossy), tmp_path) == ["tokens/lost is gone"]


def test_runs_that_are_not_picked_up_and_limits_that_postgres_loses_are_reported(release, tmp_path):
    edits = Edit("berth_connectors", '/ "runs"', '/ "live-runs"'), migration("DELETE FROM limits")
    breaks = upgrade_breaks(release, planted(tmp_path / "source", *edits), tmp_path, empty_database())
    assert "ends-unseen-here ended as failed" in breaks
    assert "running-here started 2 times" in breaks
    assert any(line.startswith("the worker is refused") for line in breaks)
    assert "quota/amounts/count is gone" in breaks
