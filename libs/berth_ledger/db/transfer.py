"""Takes a SQLite ledger into PostgreSQL, with its identity.

Two ledgers with one identity could run a job twice, so one write decides which of them may be served:

1. The copy is committed with a mark, for which services refuse it.
2. The source is retired. Services now refuse the source, and take the copy if they can see that.
3. The copy's mark is removed.
"""

import contextlib
import itertools
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import apsw

from berth_core.errors import InputError
from berth_ledger.db import postgres, schema, sqlite
from berth_ledger.db.database import Transaction
from berth_ledger.db.postgres import UNCONFIRMED, PostgresTransaction
from berth_ledger.db.postgres_connection import Server, StatementError
from berth_ledger.db.postgres_statements import storable
from berth_ledger.db.sqlite import RETIRED, SqliteTransaction

_ROWS_PER_COPY = 10_000  # libpq would otherwise hold in memory all that a slow server has not taken yet.
_PATIENCE_SECONDS = 600
_IDENTITY = "SELECT id FROM identity"
# How to read a column for each of PostgreSQL's types, since SQLite lets any column hold any type.
_WHOLE = "CASE typeof({0}) WHEN 'real' THEN CAST(round({0}) AS INTEGER) ELSE {0} END"
_READINGS = {
    "text": "CASE WHEN instr(CAST({0} AS BLOB), x'00') THEN storable(CAST({0} AS TEXT)) ELSE CAST({0} AS TEXT) END",
    "bytea": "CAST({0} AS BLOB)",
    "integer": _WHOLE,
    "bigint": _WHOLE,
}


class Transfer(NamedTuple):
    target: str
    rows: dict[str, int]  # By table. Empty if an earlier call copied them.


def transfer(path: Path, url: str) -> Transfer:
    """Safe to repeat. Raises InputError if it is refused or fails."""
    path, server, rows = path.resolve(), Server(url), {}
    server.parameters["tcp_user_timeout"] = _PATIENCE_SECONDS * 1000  # A busy server may read nothing for a while.
    with _alone_with(path) as source:
        if not (retired := sqlite.retirement(source)):
            # An upgrade is committed only with the retirement, so after a failure the older Berth can still serve it.
            version = sqlite.version_of(source, path)
            if not version:
                raise InputError(f"{path} is empty. Name the mesh's state folder, or the ledger.db in it.")
            if version < schema.VERSION:
                schema.migrate(source, version, schema.SQLITE_TYPES)
            retired = sqlite.Retirement(str(server), secrets.token_hex(16))
            rows = _copy(source, path, server, retired.token)
            _retire(source, retired)
        identity = source.value(_IDENTITY)
    _confirm(server, path, identity, retired)
    return Transfer(str(server), rows)


@contextlib.contextmanager
def _alone_with(path: Path) -> Iterator[SqliteTransaction]:
    """Every service keeps a shared lock on the file while it lives, so this lock is refused while any does."""
    if not path.is_file():
        raise InputError(f"there is no ledger at {path}. Name the mesh's state folder, or the ledger.db in it.")
    try:
        with contextlib.closing(apsw.Connection(str(path), flags=apsw.SQLITE_OPEN_READWRITE)) as connection:
            connection.create_scalar_function("storable", lambda *texts: str(storable(texts[0])), 1)
            connection.set_busy_timeout(200)
            for pragma in ("locking_mode = EXCLUSIVE", "synchronous = FULL", "fullfsync = ON"):
                connection.execute(f"PRAGMA {pragma}").fetchall()
            if connection.readonly("main"):
                raise InputError(f"this user cannot write to {path}, which must be retired. Mend its owner or mode.")
            connection.execute("BEGIN EXCLUSIVE")
            yield SqliteTransaction(connection)
            connection.execute("COMMIT")
    except apsw.BusyError:
        raise InputError(
            f'the ledger {path} is in use, and nothing was copied. Stop its services, as "berth down" does, and '
            "repeat this. Jobs keep running meanwhile."
        ) from None
    except (apsw.Error, UnicodeDecodeError) as error:
        raise InputError(f"cannot use the ledger {path}: {error}. Check the file and its disk, and repeat.") from None


def _copy(source: SqliteTransaction, path: Path, server: Server, token: str) -> dict[str, int]:
    with postgres.writing(server) as target:
        for timeout in ("statement_timeout", "idle_in_transaction_session_timeout", "tcp_user_timeout"):
            target.query(f"SET LOCAL {timeout} = {_PATIENCE_SECONDS * 1000}")
        target.query("SET LOCAL enable_seqscan = on")
        seeded = _seeded_rows()
        if earlier := postgres.unconfirmed(target):
            # The source may have been served since, so it is copied afresh.
            if earlier.source != str(path) or source.last_number("job") < target.last_number("job"):
                raise _not_empty(server)
            target.query(f"DROP TABLE {UNCONFIRMED}")
        elif any(name not in seeded or _count(target, name) > seeded[name] for name in postgres.tables(target)):
            raise _not_empty(server)
        postgres.upgrade(target, server)
        target.query(f"TRUNCATE {', '.join(seeded)}")
        rows = {table: _copy_table(source, target, table) for table in seeded}
        target.execute(f"CREATE TABLE {UNCONFIRMED} (source TEXT NOT NULL, token TEXT NOT NULL)")
        target.execute(f"INSERT INTO {UNCONFIRMED} VALUES (?, ?)", str(path), token)
    return rows


def _seeded_rows() -> dict[str, int]:
    """Return the schema's tables, each with the number of rows that it has in a ledger that was never served."""
    with contextlib.closing(apsw.Connection(":memory:")) as connection:
        new = SqliteTransaction(connection)
        schema.migrate(new, 0, schema.SQLITE_TYPES)
        return {table: new.value(f"SELECT count(*) FROM {table}") for table in sqlite.tables(new)}


def _copy_table(source: SqliteTransaction, target: PostgresTransaction, table: str) -> int:
    columns = target.query(
        """SELECT '"' || column_name || '"', data_type FROM information_schema.columns
        WHERE table_schema = current_schema() AND table_name = ?""",
        table,
    )
    readings = ", ".join(_READINGS.get(kind, "{0}").format(f"{table}.{name}") for name, kind in columns)
    statement = f"COPY {table} ({', '.join(name for name, _ in columns)}) FROM STDIN (FREEZE)"
    rows = source.stream(f"SELECT {readings} FROM {table}")
    try:
        for first in rows:
            target.link.copy(statement, itertools.chain([first], itertools.islice(rows, _ROWS_PER_COPY - 1)))
    except StatementError as error:
        raise InputError(
            f'PostgreSQL refused a row of the table "{table}": {error}. Nothing was copied, and the SQLite ledger '
            "can still be served. Mend that row, or let retention remove it, and repeat this."
        ) from None
    held, copied = source.value(f"SELECT count(*) FROM {table}"), _count(target, table)
    if copied != held:
        raise InputError(
            f'the table "{table}" has {held:,} rows, and its copy had {copied:,}, so the copy was undone. '
            'Run "PRAGMA integrity_check" on the SQLite ledger, and give Berth a database with no triggers.'
        )
    target.link.run(f"ANALYZE {table}".encode(), _PATIENCE_SECONDS)
    return copied


def _count(target: PostgresTransaction, table: str) -> int:
    return int(target.link.run(f"SELECT count(*) FROM {table}".encode(), _PATIENCE_SECONDS)[0][0])


def _retire(source: Transaction, retired: sqlite.Retirement) -> None:
    source.execute(f"CREATE TABLE IF NOT EXISTS {RETIRED} (target TEXT NOT NULL, token TEXT NOT NULL)")
    source.insert(RETIRED, retired._fields, [retired])


def _confirm(server: Server, path: Path, identity: str, retired: sqlite.Retirement) -> None:
    with postgres.writing(server) as target:
        mark = postgres.unconfirmed(target)
        if mark and mark.token == retired.token:
            target.execute(f"DROP TABLE {UNCONFIRMED}")
        elif mark or "identity" not in postgres.tables(target) or target.value(_IDENTITY) != identity:
            raise InputError(
                f"the ledger {path} was already taken to {retired.target}, and {server} does not hold that copy. "
                'Use that database, or see "Going back" in the manual\'s page on the ledger.'
            )


def _not_empty(server: Server) -> InputError:
    return InputError(f"{server} is not empty, and nothing was copied. Create a new database, and give its URL.")
