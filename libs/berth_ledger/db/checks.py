"""Checks a ledger without making, upgrading or writing to it."""

import os
from pathlib import Path

from berth_core.errors import InputError, UnavailableError
from berth_ledger.db import schema, sqlite
from berth_ledger.db.open import ledger_url
from berth_runtime.config.schema import Config
from berth_runtime.doctor.report import Check, blocking, fault, fine, warning
from berth_runtime.state_dir import StateDir

_JOURNAL_BYTE = 18  # Of SQLite's header: 2 with a write-ahead log.


async def check_ledger(config: Config, *, in_use: bool = False) -> list[Check]:
    """`in_use` says that this process has the ledger open."""
    if (url := ledger_url(config)) is not None:
        return await blocking("ledger", lambda: _postgres(url), "Check the database's server and the network.")
    return await blocking("ledger", lambda: _sqlite(StateDir(config.state_dir).ledger, in_use), "Check its disk.")


def _sqlite(path: Path, in_use: bool) -> list[Check]:
    if not os.path.exists(path):
        if in_use:
            return [fault("ledger", f"{path} has been removed. Stop the services, and restore it from a backup.")]
        return [fine("ledger", f"{path} does not exist yet, and the services will make it")]
    if not os.access(path, os.R_OK | os.W_OK):
        return [fault("ledger", f"this user cannot write to {path}. Mend its owner or mode.")]
    at_rest = not in_use and not path.with_name(f"{path.name}-wal").exists()
    with sqlite.glance(path, at_rest=at_rest) as (transaction, version):
        if at_rest:  # Closing the file would drop the locks of a process that uses it.
            with path.open("rb") as stream:
                logged = stream.read(_JOURNAL_BYTE + 1)[_JOURNAL_BYTE:] == b"\2"
        else:
            logged = transaction.value("PRAGMA journal_mode") == "wal"
    if version < schema.VERSION:
        return [fine("ledger", f"{path} has format {version}, and the services will upgrade it")]
    if not logged:
        remedy = 'Stop the services, and run "PRAGMA journal_mode = WAL" on it.'
        return [warning("ledger", f"{path} has no write-ahead log, so readers hold up writers. {remedy}")]
    return [fine("ledger", f"{path} has format {version}")]


def _postgres(url: str) -> list[Check]:
    from berth_ledger.db import postgres
    from berth_ledger.db.postgres_connection import Server, StatementError

    server, problems = Server(url), []
    try:
        with postgres.glance(server) as (transaction, version):
            if version < schema.VERSION:
                found = f"has format {version}, and this Berth needs {schema.VERSION}" if version else "is empty"
                problems.append(f'{found}. Run "berth migrate --config FILE".')
            for setting in ("fsync", "full_page_writes"):
                if transaction.value(f"SHOW {setting}") != "on":
                    problems.append(f"has {setting} off, so a power cut can lose jobs. Turn it on in postgresql.conf.")
            if transaction.value("SELECT pg_is_in_recovery()"):
                problems.append("is a read-only standby. Point its address at the primary, or list both in the URL.")
            elif transaction.value("SHOW default_transaction_read_only") == "on":
                problems.append("is read-only. Name the primary server, with default_transaction_read_only off.")
            if version and not transaction.value("SELECT has_table_privilege('counters', 'UPDATE')"):
                problems.append("may not be written by its user. Name the user who owns its tables.")
            size = transaction.value("SELECT pg_size_pretty(pg_database_size(current_database()))")
    except (UnavailableError, StatementError) as error:
        raise InputError(f"{error}. Check the server, the ledger's URL and the rights of its user.") from None
    faults = [fault("ledger", f"{server} {problem}") for problem in problems]
    return faults or [fine("ledger", f"{server} has format {version}, syncs its writes and takes {size}")]
