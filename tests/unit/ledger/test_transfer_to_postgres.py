import asyncio
import contextlib
from unittest import mock

import apsw
import psycopg
import pytest

from berth_core.errors import InputError
from berth_ledger.db import schema, sqlite, transfer
from berth_ledger.db.postgres import UNCONFIRMED, PostgresLedger, migrate
from berth_ledger.db.sqlite import SqliteLedger
from tests.support.postgres import shared_postgres

REQUEST = "INSERT INTO requests (owner, request_id, digest, first_id, id_count, received_at) VALUES (?, ?, ?, ?, ?, ?)"


@pytest.fixture(scope="module")
def database():
    return shared_postgres().new_database(migrated=False)


@pytest.fixture
def url(database):
    ask(database, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return database


@pytest.fixture
def file(tmp_path):
    """A ledger of the first format."""
    path = tmp_path / "ledger.db"
    edit(path, "PRAGMA journal_mode = WAL; BEGIN;" + schema.MIGRATIONS[0].format_map(schema.SQLITE_TYPES) + "; COMMIT")
    edit(path, "UPDATE counters SET value = 1 WHERE name = 'format'")
    return path


def edit(path, sql, *parameters):
    with contextlib.closing(apsw.Connection(str(path))) as connection:
        return connection.execute(sql, parameters).fetchall()


def ask(url, sql):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else None


def served(file, url):
    """Return which of the two a service would take."""

    async def opens(kind, where):
        try:
            await kind(where).close()
        except InputError:
            return False
        return True

    kinds = {"sqlite": (SqliteLedger, file), "postgres": (PostgresLedger, url)}
    found = [name for name, kind in kinds.items() if asyncio.run(opens(*kind))]
    for connection in apsw.connections():  # A service's connections end with its process.
        if connection.filename == str(file):
            connection.close()
    return found


def crash_at(step, file, url):
    with mock.patch.object(transfer, step, side_effect=SystemExit), pytest.raises(SystemExit):
        transfer.transfer(file, url)


def test_the_first_format_is_copied_with_values_that_only_sqlite_takes(file, url, monkeypatch):
    monkeypatch.setattr(transfer, "_ROWS_PER_COPY", 2)
    texts = ["", "\\N", "\\.", "a\tb\r\nc", "é\U0001f600"]
    rows = [("ada", text, text.encode() + b"\0\xff", -(2**62) + i, i, 1e9 + i / 7) for i, text in enumerate(texts)]
    for row in [*rows, ("a\0b", b"bytes", "text", 6.6, 9, 5)]:
        edit(file, REQUEST, *row)
    migrate(url)  # Tables that were never served count as empty.

    assert transfer.transfer(file, url).rows["requests"] == 6
    copied = ask(url, "SELECT owner, request_id, digest, first_id, id_count, received_at FROM requests ORDER BY 5")
    assert copied == [*rows, ("a\ufffdb", "bytes", b"text", 7, 9, 5.0)]
    assert ask(url, "SELECT id FROM identity") == edit(file, "SELECT id FROM identity")
    assert served(file, url) == ["postgres"]
    assert transfer.transfer(file, url).rows == {}

    ask(url, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    with pytest.raises(InputError, match="was already taken to"):
        transfer.transfer(file, url)
    edit(file, f"DROP TABLE {sqlite.RETIRED}")  # The manual's way back.
    assert served(file, url) == ["sqlite"]


@pytest.mark.parametrize(
    ("step", "usable"), [("_copy_table", "sqlite"), ("_retire", "sqlite"), ("_confirm", "postgres")]
)
def test_a_crash_leaves_one_ledger_to_serve_and_a_repeat_finishes(file, url, step, usable):
    crash_at(step, file, url)
    assert served(file, url) == [usable]
    if usable == "sqlite":
        edit(file, REQUEST, "ada", "since the crash", b"", 1, 1, 0)
    transfer.transfer(file, url)
    assert ask(url, "SELECT count(*) FROM requests") == [(usable == "sqlite",)]
    assert ask(url, f"SELECT to_regclass('{UNCONFIRMED}')") == [(None,)]


def test_an_abandoned_copy_is_not_served_when_its_source_retires_for_another(file, url):
    crash_at("_retire", file, url)
    other = shared_postgres().new_database(migrated=False)
    transfer.transfer(file, other)
    with pytest.raises(InputError, match="was already taken to"):
        transfer.transfer(file, url)
    assert served(file, url) == []


def test_a_refusal_changes_neither_ledger(file, url, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "notes").write_text("not a database " * 100)
    for name, cause in {"missing": "there is no ledger", "empty": "is empty", "notes": "not a database"}.items():
        with pytest.raises(InputError, match=cause):
            transfer.transfer(tmp_path / name, url)

    edit(file, REQUEST, "ada", "r", b"", 1, 2**40, 0)
    with pytest.raises(InputError, match=r'a row of the table "requests".*out of range'):
        transfer.transfer(file, url)
    assert ask(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == []
    edit(file, "UPDATE requests SET id_count = 1")

    migrate(url)
    ask(url, "CREATE FUNCTION lose() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'")
    ask(url, "CREATE TRIGGER lose BEFORE INSERT ON requests FOR EACH ROW EXECUTE FUNCTION lose()")
    with pytest.raises(InputError, match="has 1 rows, and its copy had 0"):
        transfer.transfer(file, url)

    ask(url, "INSERT INTO cordons (cluster, node) VALUES ('a', 'b')")
    with pytest.raises(InputError, match="is not empty"):
        transfer.transfer(file, url)
    assert ask(url, "SELECT cluster FROM cordons") == [("a",)]
    assert edit(file, "SELECT value FROM counters WHERE name = 'format'") == [(1,)]
