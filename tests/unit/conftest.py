import asyncio

import pytest

from berth_ledger.db.postgres import PostgresLedger
from berth_ledger.db.sqlite import SqliteLedger
from tests.support.books import Books
from tests.support.postgres import shared_postgres


@pytest.fixture(params=["sqlite", "postgres"])
def books(request, tmp_path):
    url = shared_postgres().new_database() if request.param == "postgres" else None
    with asyncio.Runner() as runner:
        books = Books(runner, lambda: PostgresLedger(url) if url else SqliteLedger(tmp_path / "ledger.db"))
        yield books
        runner.run(books.ledger.close())
