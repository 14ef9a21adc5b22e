"""A search gives the same jobs with the blocks' summaries as a look at every job does."""

import fnmatch
import random
from collections import Counter
from functools import partial

import pytest

from berth_core.model import EndReason, GroupPolicy, JobState, Phase, Rules, RunStatus, Template, decode_shape
from berth_core.syntax.name_patterns import NamePattern
from berth_core.syntax.selectors import parse_selector
from berth_ledger.db import blocks
from berth_ledger.idempotency import Request
from berth_ledger.jobs import cancels, groups, retention, runs, writes
from berth_ledger.jobs.reads import queries
from berth_ledger.jobs.reads.label_matcher import LabelMatcher
from berth_ledger.jobs.reads.queries import JobFilter
from berth_ledger.jobs.templates import TemplateCache
from berth_ledger.sharing import job_counts
from berth_submit.housekeeping import index_jobs
from tests.support.core import make_shape

NAMES = ["train", "train-1", "Train", "a%b", "a_b", "it's", "x[1]"]
GLOBS = ["train", "train*", "*1", "?rain", "[tT]rain", "[!t]*", "a%b", "a_b", "%", "it's", "x[[]1]", "x[", "' OR 1 --"]
LABELS = [{}, {"team": "a"}, {"team": "b", "n": "3"}]
SELECTORS = ["team=a", "team!=a", "team", "!team", "team in (b,c)", "n>2", "n>3", "team=a,n"]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 4)
    monkeypatch.setattr(blocks, "_BLOCKS_READ_AT_ONCE", 5)
    monkeypatch.setattr(queries, "_ROWS_SIFTED_AT_ONCE", 3)
    monkeypatch.setattr(queries, "_ROWS_SIFTED_PER_PAGE", 9)


def index(books):
    for _ in ("mark", "summarise"):
        books.run(index_jobs(books.ledger))


def find(transaction, wanted, limit=100, newest_first=False, fold=False):
    found, after, cache = [], 0, TemplateCache()
    while after is not None:
        ids, after = queries.find_jobs(transaction, cache, wanted, after, limit, newest_first, fold)
        assert len(ids) <= limit
        found += ids
    return found


def add_jobs(books, chance):
    shape, count = make_shape(Rules("main", labels=tuple(chance.choice(LABELS).items()))), chance.randint(1, 7)
    names, sweeps = [chance.choice(NAMES)] * count, {0: GroupPolicy(9, 9)} if chance.random() < 0.2 else {}
    request = Request(chance.choice(["ann", "anna"]), "", b"")
    return books.write(writes.submit, writes.Submission(request, names, [Template(b"{}", shape)] * count, sweeps))


def change_a_job(books, chance, job_id):
    uid = f"{job_id}-{chance.random()}"
    if chance.random() < 0.3:
        books.write(cancels.cancel, [job_id], "ann", "", "")
    elif books.record(job_id, uid).started and chance.random() < 0.6:
        books.report(job_id, uid, Phase.ENDED, chance.choice([EndReason.COMPLETED, EndReason.PREEMPTED]))


def searches(jobs, chance):
    """Yield filters, each with its meaning for one job."""
    for glob in GLOBS:
        yield JobFilter(name=NamePattern(glob)), lambda job, glob=glob: fnmatch.fnmatchcase(job.row.name, glob)
    for matcher in (LabelMatcher(parse_selector(text)) for text in SELECTORS):
        yield JobFilter(labels=matcher), lambda job, m=matcher: m.matches(decode_shape(job.template.shape).rules.labels)
    for state in JobState:
        yield JobFilter(states=[state]), lambda job, state=state: job.row.state == state
    moment = chance.choice(jobs).row.submitted_at
    yield JobFilter(since=moment), lambda job: job.row.submitted_at >= moment
    yield JobFilter(until=moment), lambda job: job.row.submitted_at < moment
    yield JobFilter(user="ann"), lambda job: job.row.owner == "ann"
    yield JobFilter(pool=jobs[0].row.pool), lambda job: True
    for place in (JobFilter(cluster="east"), JobFilter(node="n")):
        yield place, lambda job: bool(job.runs) and job.row.state != JobState.QUEUED


def test_a_search_finds_just_what_matches_as_jobs_come_and_change(books):
    chance = random.Random(17)
    for _ in range(2):
        last = max(add_jobs(books, chance)[-1] for _ in range(8))
        index(books)
        for job_id in chance.sample(range(1, last), 8):
            change_a_job(books, chance, job_id)
        jobs = books.read(queries.load_jobs, TemplateCache(), range(1, last + 20))
        for stage in ("partly summarised", "summarised"):
            for wanted, matches in searches(jobs, chance):
                backwards = chance.random() < 0.5
                expected = sorted((j.row.id for j in jobs if not j.members and matches(j)), reverse=backwards)
                assert books.read(find, wanted, chance.choice([4, 50]), backwards) == expected, (stage, wanted)
            index(books)


def test_counts_and_folded_listings_agree_with_a_look_at_every_job(books, monkeypatch):
    monkeypatch.setattr(queries, "_BLOCKS_COUNTED_BY_SIFTING", 100)
    chance = random.Random(5)
    for owner in ("ann", "bob", "ann"):
        books.submit(2, owner=owner)
        sweep = writes.Submission(
            Request(owner, "", b""), ["train", "x"], [Template(b"{}", make_shape())] * 2, {0: GroupPolicy(11, 11)}
        )
        books.write(writes.submit, sweep)
    for stage in ("not summarised", "partly summarised", "summarised"):
        if stage != "summarised":
            for job in chance.sample(books.read(find, JobFilter(states=[JobState.QUEUED])), 7):
                if books.record(job, f"uid-{job}").started and chance.random() < 0.7:
                    books.report(job, f"uid-{job}", Phase.ENDED, EndReason.FAILED)
        everything = books.read(queries.load_jobs, TemplateCache(), range(1, 50))
        jobs = [job for job in everything if not job.members]
        for group, counts, failure in (job.members for job in everything if job.members):
            assert counts == books.read(groups.counts, group)
            failed = [job for job in jobs if job.row.group_id == group.id and job.row.state == JobState.FAILED]
            assert failure == min(failed, key=lambda job: job.row.finished_at, default=None)
        both = JobFilter(user="ann", cluster="east"), lambda job: job.row.owner == "ann" and bool(job.runs)
        for wanted, matches in [(JobFilter(), bool), both, *searches(jobs, chance)]:
            rows, backwards = [job.row for job in jobs if matches(job)], chance.random() < 0.5
            tops = list(dict.fromkeys(row.group_id or row.id for row in rows))[:: -1 if backwards else 1]
            assert books.read(find, wanted, chance.choice([1, 4, 50]), backwards, True) == tops, (stage, wanted)
            expected = Counter(job.state for job in ([each.row for each in jobs] if wanted.states else rows))
            assert books.read(queries.count_jobs, TemplateCache(), wanted) == (expected, False), (stage, wanted)
        index(books)


def test_a_count_that_must_read_too_many_jobs_says_that_it_stopped(books, monkeypatch):
    monkeypatch.setattr(queries, "_BLOCKS_COUNTED_BY_SIFTING", 2)
    monkeypatch.setattr(queries, "_BLOCKS_COUNTED", 2)
    books.submit(19)
    count = partial(books.read, queries.count_jobs, TemplateCache())
    assert count(JobFilter(name=NamePattern("*"))) == ({JobState.QUEUED: 8}, True)
    assert count(JobFilter()) == ({JobState.QUEUED: 19}, False)


def test_only_blocks_that_may_match_are_read(books):
    books.submit(40)
    books.submit(1, owner="rare")
    books.submit(40)
    index(books)

    def ranges(transaction, tests):
        return list(blocks.worth_reading(transaction, tests, 1, 79, backwards=True))

    assert books.read(ranges, {"owners": blocks.has_any("rare")}) == [(40, 43)]
    assert books.read(ranges, {"names": NamePattern("*other*").may_be_among}) == []


def test_a_summary_is_dropped_if_its_block_changed_while_it_was_made(books):
    books.submit(12)
    books.run(index_jobs(books.ledger))
    made = [(block, at, books.read(blocks.summarise, block)) for block, at in books.read(blocks.survey).marked]
    books.write(cancels.cancel, [5], "team", "", "")
    books.run(index_jobs(books.ledger))  # Another process marks it anew.
    books.write(blocks.store, made)
    assert books.read(find, JobFilter(states=[JobState.CANCELLED])) == [5]


def test_a_run_is_found_on_a_node_that_its_cluster_names_later(books):
    books.submit(12)
    books.record(5, "uid")
    running = RunStatus(Phase.RUNNING)
    books.write(runs.apply_reports, "east", [(running, [5], ["uid"])])
    index(books)
    books.write(runs.apply_reports, "east", [(RunStatus(Phase.RUNNING, node="late"), [5], ["uid"])])
    assert books.read(find, JobFilter(node="late")) == [5]


def test_a_job_is_found_in_the_pool_that_it_has_moved_to(books):
    def move(transaction):
        job_counts.add(transaction, [5], -1)
        transaction.execute("UPDATE jobs SET pool = 'spare' WHERE id = 5")
        job_counts.add(transaction, [5], 1)

    books.submit(12)
    index(books)
    books.write(move)
    assert books.read(find, JobFilter(pool="spare")) == [5]


def test_summaries_go_with_their_jobs(books):
    ids = books.submit(12)
    books.write(cancels.cancel, ids, "team", "", "")
    index(books)
    books.write(retention.remove_jobs, -1)
    index(books)
    assert books.read(lambda transaction: transaction.query("SELECT id FROM job_blocks")) == []


def test_jobs_that_are_no_longer_kept_are_not_counted(books):
    ids = books.submit(12)
    sweep = writes.Submission(Request("team", "", b""), ["s"], [Template(b"{}", make_shape())], {0: GroupPolicy(9, 9)})
    books.write(cancels.cancel, [ids[5], *books.write(writes.submit, sweep)], "team", "", "")
    books.submit(8)
    index(books)
    books.write(retention.remove_jobs, -1)
    assert books.read(queries.count_jobs, TemplateCache(), JobFilter()).by_state == {JobState.QUEUED: 19}


def test_a_pattern_of_many_stars_fails_without_trying_every_split():
    assert not NamePattern("*a" * 125 + "*b").matches("a" * 253)
