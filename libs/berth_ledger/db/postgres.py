"""The ledger in a PostgreSQL database, shared by the processes of any number of machines."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from berth_core.errors import InputError, UnavailableError
from berth_ledger.db import postgres_statements, schema, sqlite
from berth_ledger.db.database import Ledger, Row, Topic, Transaction
from berth_ledger.db.postgres_connection import (
    LOCK_SECONDS,
    STALL_SECONDS,
    Link,
    LockBusyError,
    ReadOnlyError,
    Server,
    StatementError,
)

log = logging.getLogger(__name__)

UNCONFIRMED = "unconfirmed_copy"  # A table that a copy of a SQLite ledger has until its source is retired.
_BUSY_SECONDS = 20
_START_SECONDS = 10
_ANSWER_SECONDS = LOCK_SECONDS + 3
_LOCK = int.from_bytes(b"brth")
_BEGIN_READING = b"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
# A snapshot for the whole transaction would be taken before the lock is granted, and miss the last holder's work.
_BEGIN_WRITING = b"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock(%d)" % _LOCK
# No timeout of the server's ends a session whose client has stopped reading in the middle of a long answer.
_EVICT = f"""SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE locktype = 'advisory' AND objid = {_LOCK} AND granted AND datname = current_database()
AND wait_event = 'ClientWrite' AND state_change < clock_timestamp() - interval '{STALL_SECONDS} s'""".encode()
_OTHER_SERVICES = """SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()
AND pid <> pg_backend_pid() AND application_name IN ('berth', current_setting('application_name'))"""


class Unconfirmed(NamedTuple):
    source: str
    token: str


class PostgresTransaction(Transaction):
    """Statements that return nothing travel with the next one that does, or with the commit."""

    def __init__(self, link: Link, now: float) -> None:
        self.link = link
        self.now = now
        self._unsent: list[bytes] = []

    def query(self, sql: str, *parameters: object) -> list[Row]:
        self.require_caller()
        self.execute(sql, *parameters)
        statements, self._unsent = self._unsent, []
        return self.link.run(b"\n;".join(statements), left=self.left)

    def execute(self, sql: str, *parameters: object) -> None:
        self._unsent.append(postgres_statements.statement(self.link.adapters, sql, parameters))

    def insert(self, table: str, columns: Sequence[str], rows: Sequence[Row], on_conflict: str = "") -> None:
        if rows:
            insertion = postgres_statements.insertion(self.link.adapters, table, columns, rows)
            self._unsent.append(b"%b %b" % (insertion, on_conflict.encode()))


class PostgresLedger(Ledger):
    def __init__(self, url: str) -> None:
        """Raises InputError unless the database answers, and holds a ledger in this Berth's format."""
        self._server = Server(url)
        self._links: dict[int, Link] = {}  # By thread.
        with _opened(self._server) as link, _transaction(_begin(link, writing=False)) as transaction:
            version, marked = _version(transaction, self._server), unconfirmed(transaction)
        if marked:  # Its source is retired, and the command that copied it ended just before this step.
            with writing(self._server) as transaction:
                transaction.execute(f"DROP TABLE IF EXISTS {UNCONFIRMED}")
        if version < schema.VERSION:
            found = f"has format {version}, and this Berth needs {schema.VERSION}" if version else "is empty"
            raise InputError(
                f'the ledger {self._server} {found}. It was not changed; run "berth migrate --config FILE" first.'
            )
        super().__init__()

    def transaction(self, *, writing: bool) -> contextlib.AbstractContextManager[Transaction]:
        thread = threading.get_ident()
        if (link := self._links.get(thread)) and not link.closed:
            try:
                return _transaction(_begin(link, writing=writing))
            except UnavailableError:
                # A restart or a switchover shows only now. No work has run yet, so it is safe to begin again.
                if not link.closed:
                    raise
        link = self._links[thread] = Link(self._server)
        return _transaction(_begin(link, writing=writing))

    @contextlib.contextmanager
    def listen(self, topic: Topic, wake: Callable[[], None]) -> Iterator[None]:
        ended = threading.Event()

        def notify() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(lambda: None if ended.is_set() else wake())

        threading.Thread(target=self._listen, args=(topic, notify, ended), name="ledger-listener", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    async def close(self) -> None:
        await super().close()
        self._links.clear()  # A link closes once the last thread that uses it has let go.

    def _listen(self, topic: Topic, notify: Callable[[], None], ended: threading.Event) -> None:
        while not ended.is_set():
            with contextlib.suppress(UnavailableError), contextlib.closing(Link(self._server)) as link:
                link.run(f"LISTEN berth_{topic}".encode(), _ANSWER_SECONDS)
                notify()  # For what was announced while nobody listened.
                while not ended.is_set():
                    if link.notified(1):
                        notify()
                    else:  # A server that has turned read-only is silent for good.
                        link.check_in(_ANSWER_SECONDS)
            ended.wait(0.25)


def migrate(url: str, *, if_unused: bool = False) -> tuple[str, int]:
    """Make or upgrade a ledger, wholly or not at all. Return its name for a message, and its format before."""
    server = Server(url)
    with writing(server) as transaction:
        if if_unused and 0 < _version(transaction, server) < schema.VERSION and transaction.value(_OTHER_SERVICES):
            raise InputError(
                f"the ledger {server} needs format {schema.VERSION}, and services of an older Berth are using it. "
                "Stop them (with Helm, --set stopped=true), take a backup, and repeat this. Jobs go on running."
            )
        return str(server), upgrade(transaction, server)


def upgrade(transaction: Transaction, server: Server) -> int:
    """Return the format before."""
    if (encoding := transaction.value("SHOW server_encoding")) != "UTF8":
        raise InputError(f"{server} has the encoding {encoding}. Create the database with ENCODING 'UTF8'.")
    version = _version(transaction, server)
    if version < schema.VERSION:
        schema.migrate(transaction, version, schema.POSTGRES_TYPES)
    return version


@contextlib.contextmanager
def writing(server: Server) -> Iterator[PostgresTransaction]:
    """Yield a transaction on a connection of its own, for a command. The server's failures become InputError."""
    with _opened(server) as link, _transaction(_begin(link, writing=True)) as transaction:
        yield transaction


@contextlib.contextmanager
def glance(server: Server) -> Iterator[tuple[Transaction, int]]:
    """Yield a view that cannot write, and the format. It does not wait for a server that is starting."""
    try:
        link = Link(server)
    except ReadOnlyError:
        link = Link(server, any_server=True)
    with contextlib.closing(link), _transaction(_begin(link, writing=False)) as transaction:
        yield transaction, _version(transaction, server)


@contextlib.contextmanager
def _opened(server: Server) -> Iterator[Link]:
    try:
        with contextlib.closing(_await_server(server)) as link:
            yield link
    except (UnavailableError, StatementError) as error:
        raise InputError(f"{error}. Check the server, the ledger's URL and the rights of its user.") from None


def _await_server(server: Server) -> Link:
    """Wait a little for a server that is starting or switching over, but not for one that has refused us."""
    deadline = time.monotonic() + _START_SECONDS
    while True:
        try:
            return Link(server)
        except UnavailableError as error:
            starting = any(sign in str(error) for sign in ("refused", "closed", "the database system"))
            if not (starting or isinstance(error, ReadOnlyError)) or time.monotonic() > deadline:
                raise
        time.sleep(0.2)


def tables(transaction: Transaction) -> list[str]:
    return [
        name for (name,) in transaction.query("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")
    ]


def unconfirmed(transaction: Transaction) -> Unconfirmed | None:
    if UNCONFIRMED not in tables(transaction):
        return None
    return next(map(Unconfirmed._make, transaction.query(f"SELECT source, token FROM {UNCONFIRMED}")), None)


def _version(transaction: Transaction, server: Server) -> int:
    if (mark := unconfirmed(transaction)) and not sqlite.has_retired_for(Path(mark.source), mark.token):
        raise InputError(
            f"the ledger {server} is a copy of {mark.source}, which is not known to be retired. "
            f'On the machine that has that file, repeat "berth migrate --from {mark.source}".'
        )
    return schema.stored_version(transaction, tables(transaction), str(server))


def _begin(link: Link, *, writing: bool) -> PostgresTransaction:
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            now = link.check_in(_ANSWER_SECONDS, after=_BEGIN_WRITING if writing else _BEGIN_READING)
            return PostgresTransaction(link, now)
        except Exception as error:
            _roll_back(link)
            if not isinstance(error, LockBusyError) or time.monotonic() > deadline:
                raise
        if link.run(_EVICT, _ANSWER_SECONDS):
            log.warning("ended the write of a process that had stalled with the ledger's lock")


@contextlib.contextmanager
def _transaction(transaction: PostgresTransaction) -> Iterator[PostgresTransaction]:
    try:
        yield transaction
        for topic in transaction.topics:
            transaction.execute(f"NOTIFY berth_{topic}")
        transaction.query("COMMIT")
    except BaseException:
        _roll_back(transaction.link)
        raise


def _roll_back(link: Link) -> None:
    if not link.closed:
        with contextlib.suppress(UnavailableError):
            link.run(b"ROLLBACK", _ANSWER_SECONDS)
