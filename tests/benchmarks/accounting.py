"""A year of accounting for 1,000 users, reported through the API by each key, on both ledgers"""

import asyncio
import random
import statistics
import threading
import time
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path

import berth
from berth_core.model import GPU, Rules, Template
from berth_ledger.db import accounts
from berth_ledger.db.accounts import BLOCK_DAYS, DAY
from berth_ledger.db.database import Ledger
from berth_ledger.db.postgres import PostgresLedger
from berth_ledger.db.sqlite import SqliteLedger
from berth_ledger.jobs import templates
from tests.benchmarks.database import new_ledger
from tests.benchmarks.figures import Figure, WrongResultError
from tests.support.core import make_shape
from tests.support.mesh import Mesh

RUNS = 1
USERS, DAYS, PLACES_A_DAY = 1000, 365, 3
POOLS, CLUSTERS, PROJECTS, STAGES = 4, 8, 200, ("train", "eval", "etl")
KEYS = ("user", "person", "pool", "cluster", "day", "label:project", "label:stage")
TARGET_CALLS = 5000


def run(folder: Path, yardstick: float) -> list[Figure]:
    mesh = Mesh(folder / "sqlite", ledger="sqlite")
    mesh.state_dir.mkdir(mode=0o700)
    figures = _measure("SQLite", mesh, lambda: SqliteLedger(mesh.state_dir / "ledger.db"), yardstick)
    with new_ledger(folder) as url:
        mesh = Mesh(folder / "postgresql", env={"BERTH_LEDGER": url})
        return figures + _measure("PostgreSQL", mesh, lambda: PostgresLedger(url), yardstick)


async def _write_year(open_ledger, today: int) -> tuple[dict[str, Counter], int]:
    """Each day, each user runs jobs with two labels in 3 places. Return the CPU hours by each key, and the rows."""
    ledger: Ledger = open_ledger()
    kinds = [(f"project-{project}", stage) for project in range(PROJECTS) for stage in STAGES]
    rules = [Rules("main", labels=(("project", project), ("stage", stage))) for project, stage in kinds]
    shapes = [make_shape(each, cpu=4000, memory=2**33, **{GPU: 1}) for each in rules]
    ids = await ledger.write(templates.store, templates.encode([Template(b"{}", shape) for shape in shapes]))
    draw, sums = random.Random(1), {key: Counter() for key in KEYS}
    habits = [
        [
            (f"person-{user}-{draw.randrange(2)}", f"pool-{draw.randrange(POOLS)}", f"cluster-{cluster}", kind)
            for cluster, kind in zip(draw.sample(range(CLUSTERS), 5), draw.sample(range(len(kinds)), 5), strict=True)
        ]
        for user in range(USERS)
    ]
    year = range(today - DAYS, today)
    first = year[0] - year[0] % BLOCK_DAYS
    for day in range(first, first + BLOCK_DAYS):
        runs, by_key = [], {key: Counter() for key in KEYS}
        for number, usual in enumerate(habits):
            for person, pool, cluster, kind in draw.sample(usual, PLACES_A_DAY):
                user, start, hours = f"user-{number}", day * DAY, draw.uniform(0.1, 20)
                runs.append((user, person, pool, cluster, ids[kind], start, start, start + hours * 3600, hours, 2**30))
                for key, value in zip(KEYS, (user, person, pool, cluster, day, *kinds[kind]), strict=True):
                    by_key[key][value] += 4 * hours
        await ledger.write(accounts.add, runs)
        for copy in filter(year.__contains__, range(day, today, BLOCK_DAYS)):
            for key, some in by_key.items():
                sums[key].update({datetime.fromtimestamp(copy * DAY, UTC).date(): some[day]} if key == "day" else some)
    rest = ", ".join(("owner", "person", "pool", "cluster", "value", *accounts.AMOUNTS))
    sql = f"""INSERT INTO accounts SELECT label, grain, day + ?, {rest} FROM accounts
    WHERE label IN ? AND grain IN (0, 1, 2) AND day < ?"""
    for shift in range(BLOCK_DAYS, today - first, BLOCK_DAYS):  # Copying the first block is much faster than adding.
        values = shift, ["", "project", "stage"], first + BLOCK_DAYS
        await ledger.write(lambda transaction, values=values: transaction.execute(sql, *values))
    rows = await ledger.read(lambda transaction: transaction.value("SELECT count(*) FROM accounts"))
    await ledger.close()
    return sums, rows


def _measure(name: str, mesh: Mesh, open_ledger, yardstick: float) -> list[Figure]:
    today = int(time.time() // DAY)
    today -= (today + 2) % BLOCK_DAYS  # The year then has the most days outside whole blocks.
    sums, rows = asyncio.run(_write_year(open_ledger, today))
    first = datetime.fromtimestamp((today - DAYS) * DAY, UTC).date()
    last = first + timedelta(DAYS - 1)
    figures = [Figure(f"{name}: rows in the ledger", rows, "rows")]
    with mesh:
        client = mesh.client()
        for key in KEYS:
            seconds = []
            for _ in range(3):
                began = time.perf_counter()
                report = client.accounting(first, last, by=key)
                seconds.append(time.perf_counter() - began)
                found = {getattr(row, key.partition(":")[0]): row.cpu_hours for row in report.rows}
                if found.keys() != sums[key].keys() or any(abs(found[k] / sums[key][k] - 1) > 1e-9 for k in found):
                    raise WrongResultError(f"the sums by {key} on {name} are not those of the runs")
            figures.append(Figure(f"  by {key}", max(seconds) * yardstick, "yardstick calls", under=TARGET_CALLS))
        return figures + _largest(client, mesh.client(as_user="user-1"), first, last)


def _largest(client: berth.Client, bystander: berth.Client, first, last) -> list[Figure]:
    reports, waits, began = [], [], time.perf_counter()
    asking = threading.Thread(target=lambda: reports.append(client.accounting(first, last, by=["day", "user"])))
    asking.start()
    while asking.is_alive():
        asked = time.perf_counter()
        bystander.accounting(first, last, by="pool")
        waits.append(time.perf_counter() - asked)
        asking.join(0.1)
    if [len(report.rows) for report in reports] != [USERS * DAYS]:
        raise WrongResultError("the report by day and user lacks rows")
    return [
        Figure(f"  by day and user, {USERS * DAYS:,} rows", time.perf_counter() - began, "s", 1),
        Figure("  meanwhile, one user's own year: median", 1000 * statistics.median(waits), "ms"),
    ]
