"""Holding, releasing and updating, through the API's code on a real ledger."""

import asyncio
import contextlib
import json
import random
from collections import Counter

import pytest

from berth_api.v1 import cluster_agent_pb2 as agent_pb
from berth_api.v1 import job_pb2
from berth_api.v1 import submit_pb2 as pb
from berth_core.errors import InputError, RefusedError
from berth_core.jobspec.manifest import read_manifest
from berth_core.jobspec.pod import Fleet, read_pod
from berth_core.jobspec.presets import Preset, Presets
from berth_core.jobspec.updates.revision import Update, revise
from berth_core.model import GPU, Ability, EndReason, GroupPolicy, JobState, Phase, RunStatus, decode_shape
from berth_core.plugins.priority_sort import PrioritySort
from berth_ledger import leases
from berth_ledger.db.schema import Kind
from berth_ledger.events import event_log
from berth_ledger.events.feed import EventFeed
from berth_ledger.idempotency import Request, RequestReusedError
from berth_ledger.jobs import cancels, gangs, groups, history, retention, runs, updates, writes
from berth_ledger.jobs.templates import TemplateCache
from berth_ledger.sharing import holds, job_counts
from berth_runtime.config.schema import Config, Limits, Pool
from berth_runtime.errors import CallError
from berth_runtime.rpc.identity import Caller, caller
from berth_submit.api.cancel_retry import retry_job
from berth_submit.api.changes import change_jobs
from berth_submit.intake.job_limits import JobLimits
from berth_submit.pool.queue_cache import QueueCache
from berth_submit.store import Store
from tests.unit.services.test_gang_bind import GANG, MEMBERS, bind

POOLS = ["main", "spare"]
FLEET = Fleet(POOLS, "main", frozenset(Ability), Presets([Preset("large", {"cpu": 4000})]))
CONFIG = Config.model_validate({"pools": [{"name": name} for name in POOLS], "defaultPool": "main"})
ADA = Caller("ada", False, "laptop")
GIB = 2**30


def template(annotations=None, **resources):
    container = {"name": "main", "command": ["work"], "resources": resources or {"requests": {"cpu": "1"}}}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"annotations": annotations}}
    return read_pod(pod | {"spec": {"containers": [container]}}, FLEET).template


def submit(books, *templates, group=None, members=()):
    templates, listed = templates or [template()], {0: [("pod", each) for each in members]} if members else {}
    plans = {0: group} if group else {}
    submission = writes.Submission(Request("ada"), ["job"] * len(templates), templates, plans, members=listed)
    return books.write(writes.submit, submission)[0]


async def call(books, *ids, hold=None, dry_run=False, where=None, **update):
    caller.set(ADA)
    where = job_pb2.JobFilter(ids=map(str, ids), **where or {})
    request = pb.ChangeJobsRequest(filter=where, hold=hold, dry_run=dry_run, update=update)
    response = await change_jobs(CONFIG, Store(books.ledger, None, TemplateCache()), request, ADA)
    return list(map(int, response.ids)), response.count


def change(books, *ids, **options):
    return books.run(call(books, *ids, **options))


def retry(books, job_id, request_id="", **update):
    async def run():
        caller.set(ADA)
        store, limits = Store(books.ledger, None, TemplateCache()), JobLimits(Limits(), books.ledger)
        request = pb.RetryJobRequest(id=str(job_id), request_id=request_id, update=update)
        return (await retry_job(CONFIG, store, limits, request, ADA)).count

    return books.run(run())


def story(books, job_id):
    return [tuple(each) for change in books.read(history.of_job, job_id) for each in change.differences]


def priorities(books, ids):
    return [books.job(job_id).template.priority for job_id in ids]


@pytest.mark.parametrize(
    ("before", "update", "after"),
    [
        ({"limits": {"memory": "1Gi"}}, {"memory": "2Gi"}, {"memory": "2Gi"}),
        ({"requests": {"memory": "1024Mi"}, "limits": {"memory": "1Gi"}}, {"memory": "2Gi"}, {"memory": "2Gi"}),
        ({"requests": {"memory": "1Gi"}, "limits": {"memory": "8Gi"}}, {"memory": "2Gi"}, {"memory": "8Gi"}),
        ({"requests": {"memory": "1Gi"}}, {"memory": "2Gi"}, None),
        ({"limits": {GPU: "1"}}, {GPU: "2"}, {GPU: "2"}),
        ({"requests": {"cpu": "1"}}, {GPU: "2"}, {GPU: "2"}),
    ],
)
def test_a_limit_that_was_the_request_follows_it(before, update, after):
    revised = revise(template(**before), Update(requests=update), FLEET).template
    resources = json.loads(revised.pod)["spec"]["containers"][0]["resources"]
    assert (resources["requests"].items() >= update.items(), resources.get("limits")) == (True, after)


def test_an_updated_job_equals_one_that_was_submitted_so():
    revised = revise(template(), Update(7, "spare", {"cpu": "2"}), FLEET).template
    assert revised == template({"berth/priority": "7", "berth/pool": "spare"}, requests={"cpu": "2"})
    assert not revise(template({"berth/plan": "large"}), Update(requests={"cpu": "2"}), FLEET).differences


def test_a_suspended_job_is_held_and_an_update_keeps_its_retries():
    pod = {"spec": {"containers": [{"name": "main", "command": ["work"]}], "restartPolicy": "Never"}}
    file = {"apiVersion": "batch/v1", "kind": "Job", "spec": {"backoffLimit": 3, "suspend": True, "template": pod}}
    (job,) = read_manifest(json.dumps(file).encode(), "job.json", FLEET)
    assert job.held
    assert revise(job.template, Update(priority=1), FLEET).template.retries == job.template.retries == 3


def test_one_job_that_is_refused_leaves_all_as_they_were(books):
    free = submit(books, template(), template(requests={"memory": "1Gi"}, limits={"memory": "2Gi"}))
    with pytest.raises(InputError, match=r"nothing was changed: requests.memory: 4Gi is above the limit of 2Gi"):
        change(books, where={"user": "ada"}, requests={"memory": "4Gi"})
    for update, problem in [({"pool": "spar"}, 'pool: there is no pool.*"spare"'), ({"priority": 10**9}, "priority")]:
        with pytest.raises(InputError, match=problem):
            change(books, free, **update)
    books.record(free + 1, "u")
    for wish in ({"priority": 9}, {"hold": True}):
        with pytest.raises(RefusedError, match=f"job {free + 1} has started.*cancel it"):
            change(books, free, free + 1, **wish)
    assert change(books, where={"user": "ada"}, priority=9, dry_run=True) == ([free], 1)
    assert story(books, free) == []


def test_a_repeat_changes_nothing_even_once_the_job_runs(books):
    job_id = submit(books)
    assert [change(books, job_id, hold=True, priority=9) for _ in range(2)] == [([job_id], 1), ([], 0)]
    assert not books.record(job_id, "early").started
    assert change(books, job_id, hold=False) == ([job_id], 1)
    assert books.record(job_id, "u").started
    assert change(books, job_id, hold=False, priority=9) == ([], 0)
    assert story(books, job_id) == [("priority", "50", "9"), ("held", "false", "true"), ("held", "true", "false")]


def test_the_rest_of_a_sweep_changes_in_pieces(books, monkeypatch):
    monkeypatch.setattr(updates, "JOBS_PER_PIECE", 2)
    sweep = submit(books, group=GroupPolicy(5, 2))
    members = range(sweep + 1, sweep + 6)
    books.record(members[0], "u")
    assert change(books, members[3], priority=1) == ([members[3]], 1)
    assert change(books, sweep, members[1], priority=9) == ([sweep], 4)
    assert priorities(books, [sweep, *members]) == [9, 50, 9, 9, 9, 9]
    assert change(books, sweep, hold=True) == ([sweep], 4)
    books.report(members[0], "u", Phase.ENDED, EndReason.COMPLETED)
    assert not any(books.record(member, "no").started for member in members)
    assert change(books, sweep, hold=False) == ([sweep], 4)
    assert [bool(books.record(member, f"u{member}").started) for member in members[1:]] == [True, True, False, False]
    assert story(books, sweep) == [("priority", "50", "9"), ("held", "false", "true"), ("held", "true", "false")]


def test_a_member_stands_for_its_gang_whose_members_keep_what_is_not_named(books):
    unlike = [template(requests={"cpu": "1"}), template(requests={"cpu": "3"})]
    gang = submit(books, group=GroupPolicy(2, 2, gang=True), members=unlike)
    books.write(holds.put, [holds.Hold(gang + rank, gang, 1, "main", "east", "n", 0.0) for rank in (1, 2)])
    assert change(books, gang + 2, pool="spare", requests={"memory": "1Gi"}) == ([gang], 2)
    jobs = [books.job(gang + rank) for rank in (1, 2)]
    asked = [dict(decode_shape(job.template.shape).requests) for job in jobs]
    assert [(each["cpu"], each["memory"]) for each in asked] == [(1000, GIB), (3000, GIB)]
    assert {job.row.pool for job in [*jobs, books.job(gang)]} == {"spare"}
    assert books.read(holds.of_pool, "main") == []


def test_a_retry_changes_only_what_it_queues_and_is_safe_to_repeat(books):
    sweep = submit(books, group=GroupPolicy(2, 2))
    for member, reason in ((sweep + 1, EndReason.COMPLETED), (sweep + 2, EndReason.OUT_OF_MEMORY)):
        books.record(member, f"u{member}")
        books.report(member, f"u{member}", Phase.ENDED, reason)
    with pytest.raises(InputError, match="no pool"):
        retry(books, sweep, pool="none")
    assert [retry(books, sweep, "r", pool="spare") for _ in range(2)] == [1, 1]
    with pytest.raises(RequestReusedError):
        retry(books, sweep, "r", pool="main")
    assert [books.job(sweep + each).row.pool for each in range(3)] == ["spare", "main", "spare"]
    assert books.read(job_counts.by_pool, "ada") == {"spare": {"ada": 1}}
    assert story(books, sweep) == [("pool", "main", "spare")]


def test_the_history_is_bounded_and_goes_with_the_job(books, monkeypatch):
    monkeypatch.setattr(history, "KEPT_CHANGES", 2)
    job_id = submit(books)
    for priority in (1, 2, 3):
        change(books, job_id, priority=priority)
    assert story(books, job_id) == [("priority", "1", "2"), ("priority", "2", "3")]
    books.write(cancels.cancel, [job_id], "ada", "")
    books.write(retention.remove_jobs, -1)
    assert story(books, job_id) == []


def test_a_template_that_an_update_takes_while_retention_looks_stays(books):
    job_id = submit(books)
    for priority in (1, 2):
        change(books, job_id, priority=priority)
    began, (used, last_job, _) = books.read(event_log.latest), books.read(retention.templates_in_use, 0)
    change(books, job_id, priority=1)
    books.write(retention.remove_templates, list({1, 2, 3} - used), last_job, began)
    assert (books.read(retention.templates_after, 0), priorities(books, [job_id])) == ([2, 3], [1])


@pytest.mark.parametrize("refusal", [None, agent_pb.REFUSAL_KIND_REJECTED])
@pytest.mark.parametrize("is_gang", [False, True])
def test_a_job_that_is_updated_in_flight_is_neither_started_nor_failed_as_it_was(books, monkeypatch, is_gang, refusal):
    submit(books, *[template()] * (1 if is_gang else 3), group=GroupPolicy(2, 2, gang=True) if is_gang else None)
    write = books.ledger.write

    async def update_first(*arguments):
        monkeypatch.undo()
        await call(books, MEMBERS[0], requests={"cpu": "2"})
        return await write(*arguments)

    monkeypatch.setattr(books.ledger, "write", update_first)
    fields = {"held": True, "gang": {"id": GANG}} if is_gang else {"held": False}
    agents, _ = bind(books, [refusal] if refusal else [], stored=False, **fields)
    other = JobState.QUEUED if is_gang else JobState.FAILED if refusal else JobState.COMMITTING
    assert [books.job(job_id).row.state for job_id in MEMBERS] == [JobState.QUEUED, other]
    assert refusal or "u2" in agents.abort.call_args.args[1].uids


def start(transaction, job_id, step):
    pool = transaction.value("SELECT pool FROM jobs WHERE id = ?", job_id)
    members = gangs.waiting_members(transaction, gangs.among(transaction, [job_id]), pool)
    ids = list(members.get(job_id, [job_id]))
    runs.record(transaction, runs.Reserved(pool, 1, "east", 10, ids, ids, [f"{step}-{each}" for each in ids], members))


def end_a_run(transaction, dice):
    for run in sorted(runs.open_runs(transaction, "east"))[::2]:
        status = RunStatus(Phase.ENDED, dice.choice([EndReason.COMPLETED, EndReason.FAILED, EndReason.MOVED]))
        runs.apply_reports(transaction, "east", [(status, [run.job_id], [run.uid])])


def check_counts(transaction):
    rows = transaction.query(
        f"""SELECT pool, shape, finished_at IS NULL AND kind != {Kind.GROUP:d}
        FROM jobs j JOIN templates t ON t.id = j.template_id"""
    )
    assert all(pool == decode_shape(shape).rules.pool for pool, shape, _ in rows)
    kept = {pool: counts["ada"] for pool, counts in job_counts.by_pool(transaction, "ada").items()}
    assert kept == Counter(pool for pool, _, counts in rows if counts)


def contents(cache):
    ranking = cache.queue.ranking
    waiting = {job_id: (entry.sort_key, entry.claim.key_queue.key) for job_id, entry in ranking.waiting.items()}
    return waiting, {job_id: entry.claim.amounts for job_id, entry in ranking.running.items()}


def test_the_queues_and_the_counts_equal_a_recount_after_any_changes(books):
    dice, changed = random.Random(1), 0
    books.write(leases.acquire, ["pool/spare"], "seat", "holder")
    for group in (None, None, None, GroupPolicy(5, 2), GroupPolicy(3, 3), GroupPolicy(2, 2, gang=True)):
        submit(books, group=group)
    store = Store(books.ledger, EventFeed(books.ledger), TemplateCache())

    async def load(pool):
        await (cache := QueueCache(store, PrioritySort({}), Pool(name=pool), 1)).load()
        return cache

    async def follow():
        caches = [await load(pool) for pool in POOLS]
        return caches, asyncio.gather(store.feed.follow(), *(cache.follow() for cache in caches))

    async def compare(cache):
        await cache.catch_up()
        cache.queue.validate_state()
        assert contents(cache) == contents(await load(cache.pool.name))

    async def stop(following):
        following.cancel()
        await asyncio.gather(following, return_exceptions=True)

    caches, following = books.run(follow())
    for step in range(50):
        job_id = dice.randint(1, 16)
        update = dice.choice([{"pool": dice.choice(POOLS)}, {"priority": step}, {"requests": {"cpu": str(step + 1)}}])
        with contextlib.suppress(RefusedError, CallError):
            match dice.choice(["update"] * 3 + ["hold", "release", "start", "start", "end", "cancel", "retry"]):
                case "update":
                    changed += change(books, job_id, **update)[1]
                case "hold" | "release" as wish:
                    changed += change(books, job_id, hold=wish == "hold")[1]
                case "start":
                    for each in dice.sample(range(1, 17), 3):
                        books.write(start, each, step)
                case "end":
                    books.write(end_a_run, dice)
                case "cancel":
                    books.write(cancels.cancel, [job_id], "ada", "")
                case "retry":
                    for each in range(1, 7):
                        retry(books, each, **update)
        books.read(check_counts)
        for cache in caches:
            books.run(compare(cache))
    books.run(stop(following))
    assert changed > 15


def test_a_groups_deadline_does_not_run_while_it_is_held(books):
    sweep = submit(books, group=GroupPolicy(2, 2, deadline_seconds=100))

    def deadline():
        return books.read(groups.sizes_and_deadlines, [sweep])[sweep][1]

    first = deadline()
    change(books, sweep, hold=True)
    assert deadline() == 0
    change(books, sweep, hold=False)
    assert deadline() > first > 0
