"""The index of jobs: a summary of each block of ids, by which a search skips the blocks that hold no match.

A summary that exists is true, since any event of a job deletes its block's. A block with none is searched row by row.
Summaries are made in the background, once a block has been left alone, so placing a job keeps no index up to date.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from berth_core.model import JobState, decode_shape
from berth_core.syntax.name_patterns import stem
from berth_ledger.db.database import Transaction
from berth_ledger.db.schema import RUNS_PER_JOB, Kind

BLOCK = 4096  # Part of the ledger's format.
_BLOCKS_READ_AT_ONCE = 32
_TEMPLATES_READ_AT_ONCE = 100
_MOST_LABEL_CHARACTERS = 2**19
_FIRST_FAILURE = f"SELECT id FROM jobs WHERE state = {JobState.FAILED:d} AND {{}} ORDER BY finished_at, id LIMIT 1"
_COUNTS_BY_KEY = msgspec.json.Decoder(dict[str, msgspec.Raw])

Tests = Mapping[str, Callable[[Any], bool]]  # By field of a summary, the cheapest first. False rules a block out.
LabelValues = dict[str, set[str | None]]  # By key. None stands for the jobs that lack it.


class Summary(NamedTuple):
    """Each text but the JSON has its distinct values, with a line break on both sides of each."""

    earliest: float
    latest: float
    states: str
    owners: str
    pools: str
    clusters: str
    nodes: str
    first_failure: int | None
    counts: str  # JSON with the jobs by state: under "" all, and under "user=NAME", "pool=NAME" and "cluster=NAME".
    labels: str | None  # LabelValues as JSON, or None if they are too many.
    stems: str
    names: str


class Survey(NamedTuple):
    unmarked: list[int]
    marked: list[tuple[int, float]]  # With the time of the mark, which a change to the block would have deleted.
    emptied: list[int]


def forget(transaction: Transaction, job_ids: Iterable[int]) -> None:
    """Call this in any write that changes what a summary holds, unless it emits an event for the jobs."""
    transaction.execute("DELETE FROM job_blocks WHERE id IN ?", list({job_id // BLOCK for job_id in job_ids}))


def has_any(*values: object) -> Callable[[str], bool]:
    return lambda lines: any(f"\n{value}\n" in lines for value in values)


def label_values(labels: str) -> LabelValues:
    return msgspec.json.decode(labels, type=LabelValues)


def worth_reading(
    transaction: Transaction, tests: Tests, first: int, last: int, *, backwards: bool
) -> Iterator[tuple[int, int]]:
    """Yield, in order, the first and last ids of the ranges between these two that may hold a match."""
    edge = f"SELECT id FROM jobs WHERE id BETWEEN ? AND ? ORDER BY id {'DESC' if backwards else ''} LIMIT 1"
    step = -1 if backwards else 1
    while (job_id := transaction.value(edge, first, last)) is not None:
        blocks = range(job_id // BLOCK, job_id // BLOCK + step * _BLOCKS_READ_AT_ONCE, step)
        left = [block for block in blocks if first // BLOCK <= block <= last // BLOCK]
        for field, test in tests.items():
            rows = transaction.query(f"SELECT id, {field} FROM job_blocks WHERE id IN ?", left) if left else []
            ruled_out = {block for block, value in rows if value is not None and not test(value)}
            left = [block for block in left if block not in ruled_out]
        for block in left:
            yield max(first, block * BLOCK), min(last, (block + 1) * BLOCK - 1)
        first, last = (first, blocks[-1] * BLOCK - 1) if backwards else ((blocks[-1] + 1) * BLOCK, last)


def counts(transaction: Transaction, first: int, last: int, keys: Sequence[str] = ()) -> dict[int, int] | None:
    """Count by state a whole block's jobs that fall under all these keys. Return None if no summary can tell."""
    if first % BLOCK or last != first + BLOCK - 1:
        return None
    if (stored := transaction.value("SELECT counts FROM job_blocks WHERE id = ?", first // BLOCK)) is None:
        return None
    by_key = _COUNTS_BY_KEY.decode(stored)
    if any(key not in by_key for key in ("", *keys)):
        return {}
    whole, *parts = (msgspec.json.decode(by_key[key], type=dict[int, int]) for key in ("", *keys))
    narrower = [part for part in parts if part != whole]
    return None if len(narrower) > 1 else (narrower or [whole])[0]


def count_members(transaction: Transaction, first: int, last: int) -> tuple[dict[int, int], int | None]:
    """Return how many of a group's members are in each state, and the one that failed first."""
    total, failures = Counter[int](), []
    for block in range(first // BLOCK, last // BLOCK + 1):
        ends = max(first, block * BLOCK), min(last, (block + 1) * BLOCK - 1)
        if (some := counts(transaction, *ends)) is not None:
            failures.append(transaction.value("SELECT first_failure FROM job_blocks WHERE id = ?", block))
        else:
            sql = "SELECT state, count(*) FROM jobs WHERE id BETWEEN ? AND ? GROUP BY state"
            if JobState.FAILED in (some := dict(transaction.query(sql, *ends))):
                failures.append(transaction.value(_FIRST_FAILURE.format("id BETWEEN ? AND ?"), *ends))
        total.update(some)
    ids = list(filter(None, failures))
    return dict(total), transaction.value(_FIRST_FAILURE.format("id IN ?"), ids) if ids else None


def survey(transaction: Transaction) -> Survey:
    """Say what there is to do. The newest block is still being filled, and is left out."""
    next_block = f"SELECT j.id / {BLOCK} FROM jobs j WHERE j.id >= (used.block + 1) * {BLOCK} ORDER BY j.id LIMIT 1"
    rows = transaction.query(
        f"""WITH RECURSIVE used (block) AS (SELECT CAST(-1 AS BIGINT) UNION ALL
        SELECT ({next_block}) FROM used WHERE block IS NOT NULL) SELECT block FROM used WHERE block >= 0"""
    )
    used = {block for (block,) in rows}
    known = transaction.query("SELECT id, marked_at, earliest FROM job_blocks ORDER BY id")
    return Survey(
        sorted(used - {max(used, default=0)} - {block for block, _, _ in known}),
        [(block, marked_at) for block, marked_at, earliest in known if earliest is None and block in used],
        [block for block, _, _ in known if block not in used],
    )


def mark(transaction: Transaction, found: Survey) -> None:
    transaction.execute("DELETE FROM job_blocks WHERE id IN ?", found.emptied)
    taken = {block for (block,) in transaction.query("SELECT id FROM job_blocks WHERE id IN ?", found.unmarked)}
    rows = [(block, transaction.now) for block in found.unmarked if block not in taken]
    transaction.insert("job_blocks", ("id", "marked_at"), rows)


def summarise(transaction: Transaction, block: int) -> Summary | None:
    """Return None if the block has no job left."""
    first, end = block * BLOCK, (block + 1) * BLOCK
    jobs = "FROM jobs WHERE id >= ? AND id < ?"
    rows = transaction.query(f"SELECT DISTINCT submitted_at, state, owner, pool, template_id {jobs}", first, end)
    if not rows:
        return None
    times, states, owners, pools, template_ids = zip(*rows, strict=True)
    places = transaction.query(
        "SELECT DISTINCT cluster, node FROM runs WHERE id >= ? AND id < ?", first * RUNS_PER_JOB, end * RUNS_PER_JOB
    )
    clusters, nodes = (place[0] for place in places), (place[1] for place in places)
    names = transaction.value(f"SELECT string_agg(name, ?) {jobs}", "\n", first, end)
    labels = _labels(transaction, list(set(template_ids)))
    lines = _lines(states), _lines(owners), _lines(pools), _lines(clusters), _lines(nodes)
    failure = transaction.value(_FIRST_FAILURE.format("id BETWEEN ? AND ?"), first, end - 1)
    stems, whole_names = _lines(stem(names).split("\n")), _lines(names.split("\n"))
    return Summary(min(times), max(times), *lines, failure, _counts(transaction, block), labels, stems, whole_names)


def store(transaction: Transaction, summaries: Sequence[tuple[int, float, Summary]]) -> None:
    """Each comes with its block and a mark that is older than it. It is dropped unless that mark is still there."""
    changes = ", ".join(f"{field} = ?" for field in Summary._fields)
    for block, marked_at, summary in summaries:
        transaction.execute(
            f"UPDATE job_blocks SET {changes} WHERE id = ? AND marked_at = ?", *summary, block, marked_at
        )


def _lines(values: Iterable[object]) -> str:
    return "\n".join(["", *map(str, set(values)), ""])


def _counts(transaction: Transaction, block: int) -> str:
    rows = transaction.query(
        f"""SELECT j.owner, j.pool, r.cluster, j.state, count(*) FROM jobs j
        LEFT JOIN runs r ON r.id = j.id * {RUNS_PER_JOB} + j.runs AND j.state != {JobState.QUEUED:d}
        WHERE j.id >= ? AND j.id < ? AND j.kind != {Kind.GROUP:d} GROUP BY j.owner, j.pool, r.cluster, j.state""",
        block * BLOCK,
        (block + 1) * BLOCK,
    )
    by_key: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for owner, pool, cluster, state, count in rows:
        for key in ("", f"user={owner}", f"pool={pool}", f"cluster={cluster or ''}"):
            by_key[key][state] += count
    return msgspec.json.encode(by_key).decode()


def _labels(transaction: Transaction, template_ids: list[int]) -> str | None:
    values: defaultdict[str, set[str | None]] = defaultdict(set)
    uses, size = Counter[str](), 0
    for start in range(0, len(template_ids), _TEMPLATES_READ_AT_ONCE):
        some = template_ids[start : start + _TEMPLATES_READ_AT_ONCE]
        for (shape,) in transaction.query("SELECT shape FROM templates WHERE id IN ?", some):
            for key, value in decode_shape(shape).rules.labels:
                size += (key not in values) * len(key)
                size += (value not in values[key]) * (len(value) + 3)
                values[key].add(value)
                uses[key] += 1
            if size > _MOST_LABEL_CHARACTERS:
                return None
    for key, count in uses.items():
        if count < len(template_ids):
            values[key].add(None)
    return msgspec.json.encode(values).decode()
