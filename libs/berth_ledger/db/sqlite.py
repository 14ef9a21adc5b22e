"""The ledger in one SQLite file, shared by the processes of one machine."""

import contextlib
import functools
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Concatenate, NamedTuple

import apsw
import msgspec

from berth_core.errors import InputError, UnavailableError
from berth_ledger.db import schema
from berth_ledger.db.database import CallerLeftError, Ledger, LedgerFullError, P, Row, T, Topic, Transaction
from berth_ledger.db.sqlite_notify import PipeNotifier

RETIRED = "retired"  # A table that only a ledger which was taken to PostgreSQL has.
_BUSY_SECONDS = 20
_ROWS_PER_INSERT = 250
_STEPS_PER_LOOK = 200_000  # Of SQLite's virtual machine: a few milliseconds.
_FAILURES = (apsw.BusyError, apsw.IOError, apsw.CantOpenError, apsw.ReadOnlyError, apsw.CorruptError, apsw.NotADBError)


class Retirement(NamedTuple):
    target: str
    token: str  # Names the one copy that takes over.


@functools.lru_cache(maxsize=512)
def _translate(sql: str) -> str:
    return sql.replace("IN ?", "IN (SELECT value FROM json_each(?))")


class SqliteTransaction(Transaction):
    def __init__(self, connection: apsw.Connection) -> None:
        self._connection = connection
        self.now = time.time()

    def stop_when(self, left: threading.Event) -> None:
        super().stop_when(left)
        self._connection.set_progress_handler(left.is_set, _STEPS_PER_LOOK)

    def query(self, sql: str, *parameters: object) -> list[Row]:
        self.require_caller()
        bound: list[Any] = [
            msgspec.json.encode(each).decode() if isinstance(each, list) else each for each in parameters
        ]
        return self._connection.execute(_translate(sql), bound).fetchall()

    def stream(self, sql: str) -> Iterator[Row]:
        return iter(self._connection.execute(sql))

    def insert(self, table: str, columns: Sequence[str], rows: Sequence[Row], on_conflict: str = "") -> None:
        marks = f"({', '.join('?' * len(columns))})"
        sql, size = f"INSERT INTO {table} ({', '.join(columns)}) VALUES {marks}", _ROWS_PER_INSERT
        # Each statement lets go of the GIL, and must then wait for it, with the write lock held, if a thread is busy.
        if whole := len(rows) // size * size:
            values = (tuple(itertools.chain.from_iterable(rows[at : at + size])) for at in range(0, whole, size))
            self._connection.executemany(sql + f", {marks}" * (size - 1) + on_conflict, values)
        self._connection.executemany(sql + on_conflict, rows[whole:])


class SqliteLedger(Ledger):
    def __init__(self, path: Path) -> None:
        """Open the file, making or upgrading it as needed. Raises InputError if it cannot be used."""
        self._path = path
        self._local = threading.local()
        self._notifier = PipeNotifier(path.with_name(f"{path.name}-listeners"))
        try:
            # Jobs' environments may hold secrets. SQLite gives its other files the same mode.
            with contextlib.suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
            self._upgrade()
        except (UnavailableError, OSError, apsw.Error) as error:
            raise InputError(
                f"cannot open the ledger {path}: {error}. Restore it, or use another state folder."
            ) from None
        super().__init__()

    def _upgrade(self) -> None:
        with self.transaction(writing=False) as transaction:
            if version_of(transaction, self._path) == schema.VERSION:
                return
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                self._connection().execute("PRAGMA journal_mode = WAL").fetchall()
                break
            except apsw.BusyError:  # Two first starts can meet here, where SQLite does not wait by itself.
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        with self.transaction(writing=True) as transaction:
            schema.migrate(transaction, version_of(transaction, self._path), schema.SQLITE_TYPES)

    @contextlib.contextmanager
    def transaction(self, *, writing: bool) -> Iterator[Transaction]:
        try:
            connection = self._connection()
            connection.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
            try:
                transaction = SqliteTransaction(connection)
                yield transaction
                connection.execute("COMMIT")
            finally:
                connection.set_progress_handler(None)
                if connection.in_transaction:
                    connection.execute("ROLLBACK")
        except apsw.InterruptError:
            raise CallerLeftError from None
        except apsw.FullError:
            raise LedgerFullError(self._path) from None
        except _FAILURES as error:
            raise UnavailableError(f"the ledger cannot be used ({error})") from None
        for topic in transaction.topics:
            self._notifier.notify(topic)

    async def read_briefly(
        self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        # On the event loop itself: with a write-ahead log, a reader waits for no writer.
        with self.transaction(writing=False) as transaction:
            return work(transaction, *args, **kwargs)

    def listen(self, topic: Topic, wake: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
        return self._notifier.listen(topic, wake)

    def _connection(self) -> apsw.Connection:
        connection: apsw.Connection | None = getattr(self._local, "connection", None)
        if connection is None:
            connection = apsw.Connection(str(self._path))
            connection.set_busy_handler(_wait_for_lock)
            for pragma in ("synchronous = FULL", "fullfsync = ON", "temp_store = MEMORY", "cache_size = -16000"):
                connection.execute(f"PRAGMA {pragma}")
            # Many users' jobs lie on many pages. Rarer checkpoints copy each of those once for several writes.
            connection.execute("PRAGMA wal_autocheckpoint = 6000").fetchall()
            connection.execute(f"PRAGMA journal_size_limit = {32 * 2**20}").fetchall()
            self._local.connection = connection
        return connection


@contextlib.contextmanager
def glance(path: Path, *, at_rest: bool) -> Iterator[tuple[Transaction, int]]:
    """Yield a view that cannot write, and the format. For a file `at_rest`, SQLite makes no other file beside it."""
    with _looking_at(path, at_rest) as transaction:
        yield transaction, version_of(transaction, path)


def has_retired_for(path: Path, token: str) -> bool:
    """Whether this file is known to have given way to the copy with this token."""
    with contextlib.suppress(InputError), _looking_at(path, at_rest=False) as transaction:
        return (retired := retirement(transaction)) is not None and retired.token == token
    return False


@contextlib.contextmanager
def _looking_at(path: Path, at_rest: bool) -> Iterator[Transaction]:
    flags = apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
    try:
        with contextlib.closing(apsw.Connection(f"{path.as_uri()}?immutable={at_rest:d}", flags=flags)) as connection:
            connection.set_busy_handler(_wait_for_lock)
            yield SqliteTransaction(connection)
    except apsw.Error as error:
        raise InputError(f"cannot read the ledger {path}: {error}. Restore it from a backup.") from None


def tables(transaction: Transaction) -> list[str]:
    return [name for (name,) in transaction.query("SELECT name FROM sqlite_schema WHERE type = 'table'")]


def retirement(transaction: Transaction) -> Retirement | None:
    if RETIRED not in tables(transaction):
        return None
    return next(map(Retirement._make, transaction.query(f"SELECT target, token FROM {RETIRED}")), None)


def version_of(transaction: Transaction, path: Path) -> int:
    if retired := retirement(transaction):
        raise InputError(
            f"the ledger {path} was taken to {retired.target}, and serving both could run a job twice. "
            'Give that database\'s URL as "ledger" in the configuration, or in BERTH_LEDGER.'
        )
    return schema.stored_version(transaction, tables(transaction), str(path))


def _wait_for_lock(tries: int) -> bool:
    # SQLite's own handler soon sleeps for 100 ms at a time, though another's write lasts only a few.
    time.sleep(0.0005 if tries < 100 else 0.005)
    return tries < _BUSY_SECONDS / 0.005
