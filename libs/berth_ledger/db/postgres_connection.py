"""One connection to PostgreSQL, which never waits without a limit and never reveals the password."""

import contextlib
import select
import threading
import time
from collections.abc import Iterable
from typing import Any

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import Loader, Transformer
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import DiagnosticField, ExecStatus
from psycopg.pq.abc import PGresult

from berth_core.errors import InputError, UnavailableError
from berth_ledger.db.database import CallerLeftError, LedgerFullError, Row

STATEMENT_SECONDS = 30
LOCK_SECONDS = 2
STALL_SECONDS = 3
_LOOK_SECONDS = 0.05
_DEFAULTS = {
    "application_name": "berth",
    "connect_timeout": 5,
    "target_session_attrs": "read-write",  # Among several hosts, this finds the primary.
    "keepalives_idle": 2,
    "keepalives_interval": 1,
    "keepalives_count": 3,
    "tcp_user_timeout": 5000,
}
_SETTINGS = {
    "synchronous_commit": "on",
    "standard_conforming_strings": "on",
    "extra_float_digits": 3,
    "statement_timeout": f"{STATEMENT_SECONDS}s",
    "lock_timeout": f"{LOCK_SECONDS}s",
    "idle_in_transaction_session_timeout": f"{STALL_SECONDS}s",
    "tcp_keepalives_idle": 2,
    "tcp_keepalives_interval": 1,
    "tcp_keepalives_count": 3,
    "tcp_user_timeout": 5000,
    # Every statement is written for an index, and a queue's statistics are out of date within seconds.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "random_page_cost": 1.1,
    "max_parallel_workers_per_gather": 0,
    "jit": "off",
}
_CHECK_IN = b"""SELECT date_part('epoch', clock_timestamp()),
pg_is_in_recovery() OR current_setting('default_transaction_read_only')::boolean"""
# Classes of SQLSTATE that are about the server or its set-up, and not about the statement.
_SERVER_TROUBLE = ("08", "25", "40", "42501", "53", "55", "57", "58", "XX")


class LockBusyError(UnavailableError):
    """Another transaction held a lock for longer than LOCK_SECONDS."""


class ReadOnlyError(UnavailableError):
    """The server is a standby, or has been closed to writes."""

    def __init__(self, server: "Server") -> None:
        super().__init__(f"the ledger {server} cannot be used (its server is read-only, and not the primary)")


class StatementError(Exception):
    """The server refused a statement for what it says."""


class Server:
    """Where a URL leads. As text, it is fit for a message."""

    def __init__(self, url: str) -> None:
        scheme, _, rest = url.partition("://")
        credentials = rest.rpartition("@")[0]
        try:
            given = conninfo_to_dict(url)
        except (psycopg.Error, UnicodeError):  # Its words would quote the URL.
            given = None
        # With a bare "@" or "/" in a password, part of it would be taken for the host, and shown.
        if given is None or scheme not in ("postgresql", "postgres") or "@" in credentials or "/" in credentials:
            raise InputError(
                "the ledger's URL cannot be read. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
                'with any "@", "/" or "%" in the password as %40, %2F or %25.'
            )
        self.parameters: dict[str, Any] = {**_DEFAULTS, **given, "client_encoding": "UTF8"}

    def __str__(self) -> str:
        host, port, name = (self.parameters.get(key, "") for key in ("host", "port", "dbname"))
        return f"postgresql://{host}{f':{port}' if port else ''}/{name}"


class _NumberLoader(Loader):
    """Sums come as `numeric`. SQLite gives plain numbers for them."""

    def load(self, data: Buffer) -> float:
        text = bytes(data)
        return float(text) if b"." in text else int(text)


class Link:
    """For one thread at a time. Raises UnavailableError for the failures of the server and the network."""

    def __init__(self, server: Server, *, any_server: bool = False) -> None:
        """Without `any_server`, it stays only with a server that takes writes."""
        self._server = server
        self._any_server = any_server
        parameters: dict[str, Any] = server.parameters | ({"target_session_attrs": "any"} if any_server else {})
        try:
            self._connection = psycopg.connect(autocommit=True, **parameters)
        except psycopg.Error as error:
            if "session is read-only" in str(error):
                raise ReadOnlyError(server) from None
            raise self._unavailable(str(error)) from None
        self._connection.adapters.register_loader("numeric", _NumberLoader)
        self._wire = self._connection.pgconn
        self._wire.notify_handler = None
        self.adapters = Transformer(self._connection)
        self.run("; ".join(f"SET {name} = '{value}'" for name, value in _SETTINGS.items()).encode())

    @property
    def closed(self) -> bool:
        return self._connection.closed

    def close(self) -> None:
        self._connection.close()

    def run(
        self, statements: bytes, seconds: float = STATEMENT_SECONDS + 2, left: threading.Event | None = None
    ) -> list[Row]:
        """Return the last statement's rows. None is run after one that fails. `left` ends one that takes long."""
        try:
            result = self._exchange(statements, time.monotonic() + seconds, left)
        except (psycopg.OperationalError, TimeoutError) as error:
            self.close()
            raise self._unavailable(str(error)) from None
        if result.status == ExecStatus.FATAL_ERROR:
            raise self._failure(result)
        if not result.ntuples:
            return []
        self.adapters.set_pgresult(result)
        return self.adapters.load_rows(0, result.ntuples, tuple)

    def copy(self, statement: str, rows: Iterable[Row]) -> None:
        """Feed a COPY. Not for services: the server's timeouts do not end a client that stalls in it."""
        try:
            with self._connection.cursor() as cursor, cursor.copy(statement.encode()) as stream:
                for row in rows:
                    stream.write_row(row)
        except psycopg.Error as error:
            raise self._failure(error.pgresult) if error.pgresult else self._unavailable(str(error)) from None

    def check_in(self, seconds: float, after: bytes = b"") -> float:
        """Run `after`, and return the server's time. Hang up on a server that has turned read-only."""
        ((now, read_only),) = self.run(b"%b; %b" % (after, _CHECK_IN), seconds)
        if read_only and not self._any_server:
            self.close()  # The address may lead to the primary by the next connection.
            raise ReadOnlyError(self._server)
        return float(now)

    def notified(self, seconds: float) -> bool:
        """Wait for notifications, and return whether any came."""
        try:
            if not self._wire.notifies():
                self._wait(select.POLLIN, time.monotonic() + seconds)
                return bool(list(iter(self._wire.notifies, None)))
        except TimeoutError:
            return False
        except psycopg.OperationalError as error:
            raise self._unavailable(str(error)) from None
        return True

    def _exchange(self, statements: bytes, deadline: float, left: threading.Event | None) -> PGresult:
        wire, results = self._wire, list[PGresult]()
        wire.send_query(statements)
        while wire.flush():
            self._wait(select.POLLIN | select.POLLOUT, deadline)
        while True:
            while wire.is_busy():
                self._wait(select.POLLIN, deadline, left)
            if (result := wire.get_result()) is None:
                return results[-1]
            results.append(result)
            if result.error_field(DiagnosticField.SEVERITY_NONLOCALIZED) in (b"FATAL", b"PANIC"):
                self.close()
                return result

    def _wait(self, events: int, deadline: float, left: threading.Event | None = None) -> None:
        poll = select.poll()
        poll.register(self._wire.socket, events)
        while not poll.poll((_LOOK_SECONDS if left else max(deadline - time.monotonic(), 0)) * 1000):
            if left is None or time.monotonic() > deadline:
                raise TimeoutError("no answer in time")
            if left.is_set():
                with contextlib.suppress(psycopg.Error):
                    self._connection.cancel_safe(timeout=LOCK_SECONDS)
                self.close()  # A request to cancel can come late, and would then end another user's statement.
                raise CallerLeftError
        self._wire.consume_input()

    def _failure(self, result: PGresult) -> Exception:
        code = (result.error_field(DiagnosticField.SQLSTATE) or b"08").decode()
        # The other fields can quote a job's contents.
        words = (result.error_field(DiagnosticField.MESSAGE_PRIMARY) or b"no connection").decode(errors="replace")
        if code == "53100" and not self.closed:  # After a crash for want of room, a commit's outcome is unknown.
            return LedgerFullError(self._server)
        if code == "55P03":
            return LockBusyError(f"the ledger {self._server} is busy with another process's write")
        return self._unavailable(words) if self.closed or code.startswith(_SERVER_TROUBLE) else StatementError(words)

    def _unavailable(self, words: str) -> UnavailableError:
        line = words.partition("\n")[0].rpartition("failed: ")[2]
        return UnavailableError(f"the ledger {self._server} cannot be used ({' '.join(line.split())})")
