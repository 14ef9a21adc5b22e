import asyncio

import pytest

from berth_ledger.sqlite import SqliteLedger
from tests.support.books import Books


@pytest.fixture
def books(tmp_path):
    with asyncio.Runner() as runner:
        books = Books(runner, lambda: SqliteLedger(tmp_path / "ledger.db"))
        yield books
        runner.run(books.ledger.close())
