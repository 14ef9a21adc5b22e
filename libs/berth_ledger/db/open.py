"""Chooses the ledger: PostgreSQL if a URL is given, and otherwise SQLite in the state folder."""

import os

from berth_ledger.db.database import Ledger
from berth_ledger.db.sqlite import SqliteLedger
from berth_runtime.config.schema import Config
from berth_runtime.state_dir import StateDir


def ledger_url(config: Config) -> str | None:
    return os.environ.get("BERTH_LEDGER") or config.ledger


def open_ledger(config: Config, state: StateDir) -> Ledger:
    """Open the ledger that a configuration names. Raises InputError if it cannot be used."""
    if (url := ledger_url(config)) is None:
        return SqliteLedger(state.ledger)
    from berth_ledger.db.postgres import PostgresLedger

    return PostgresLedger(url)
