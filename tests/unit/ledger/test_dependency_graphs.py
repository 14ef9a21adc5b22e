"""Random pipelines, checked after every write against rules that know nothing of counters, bits or edges."""

import contextlib
import random
from collections import Counter, namedtuple

from berth_core.errors import RefusedError
from berth_core.lifecycle.dependencies import Dependency, DependencyKind
from berth_core.model import EndReason, GroupPolicy, JobState, Phase, RunStatus, SuccessRule, Template
from berth_ledger.db.schema import Kind
from berth_ledger.idempotency import Request
from berth_ledger.jobs import cancels, runs, writes
from berth_ledger.jobs.dependencies import gates
from tests.support.core import make_shape

SUCCESS, FAILURE, ANY, EACH = DependencyKind
QUEUED, SUCCEEDED, FAILED, CANCELLED = JobState.QUEUED, JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED
ENDED = {SUCCEEDED, FAILED, CANCELLED}
POLICIES = [None, None, None, GroupPolicy(3, 3), GroupPolicy(3, 1), GroupPolicy(3, 2, max_failed_members=0)]
POLICIES += [GroupPolicy(2, 2, gang=True), GroupPolicy(3, 3, one_success_is_enough=True)]
POLICIES += [GroupPolicy(3, 2, success_rules=(SuccessRule(((0, 2),), 2),))]
ENDS = [EndReason.COMPLETED] * 4 + [EndReason.FAILED] * 2 + [EndReason.PREEMPTED]
Job = namedtuple("Job", "state runs gate kind group message")


class World:
    def __init__(self, transaction, seed, seen):
        self.transaction, self.random, self.seen = transaction, random.Random(seed), seen
        self.first = transaction.value("SELECT value FROM counters WHERE name = 'job'") + 1
        self.jobs, self.policies, self.conditions = {}, {}, {}
        self.held, self.cancelled_by_user = set(), set()

    def look(self):
        sql = "SELECT id, state, runs, held, kind, group_id, message FROM jobs WHERE id >= ? ORDER BY id"
        self.jobs = {row[0]: Job(*row[1:]) for row in self.transaction.query(sql, self.first)}

    def members(self, group):
        return [job_id for job_id, job in self.jobs.items() if job.group == group]

    def is_gang(self, job_id):
        return bool(self.policies.get(job_id) and self.policies[job_id].gang)

    def unit(self, job_id):
        return self.jobs[job_id].group if self.is_gang(self.jobs[job_id].group) else job_id

    def outlook(self, job_id, own_only=False):
        """Return "yes", "not yet" or "never". A sweep that is under way has passed its conditions but for EACH."""
        group, answers = self.jobs[job_id].group, {"yes"}
        for kind, named in self.conditions[group or job_id]:
            if kind == EACH and group:
                states = {self.jobs[self.members(each)[self.members(group).index(job_id)]].state for each in named}
            elif kind == EACH or (group and (own_only or self.jobs[group].state == JobState.RUNNING)):
                continue
            else:
                states = {self.jobs[self.unit(each)].state for each in named}
            if kind in (SUCCESS, EACH) and states & {FAILED, CANCELLED}:
                answers.add("never")
            elif states - ENDED:
                answers.add("not yet")
            elif kind == FAILURE and FAILED not in states:
                answers.add("never")
        return next(answer for answer in ("never", "not yet", "yes") if answer in answers)

    def may_start(self, job_id):
        return self.outlook(job_id) == "yes" and not self.held & {job_id, self.jobs[job_id].group}

    def submit(self):
        rng, count = self.random, self.random.randint(1, 4)
        policies, order, dependencies = rng.choices(POLICIES, k=count), rng.sample(range(count), count), {}
        sweeps = [each for each, policy in self.policies.items() if policy and not policy.gang]
        for place, at in enumerate(order):
            for kind in rng.choices([SUCCESS, SUCCESS, FAILURE, ANY, EACH, EACH], k=rng.randint(0, 2)):
                old, new = list(self.jobs), order[:place]
                if kind == EACH:
                    if not policies[at] or policies[at].gang:
                        continue
                    old, new = sweeps, [each for each in new if policies[each] and not policies[each].gang]
                some = [rng.sample(among, min(len(among), rng.randint(0, 2))) for among in (old, new)]
                dependencies.setdefault(at, []).append(Dependency(kind, *some))
        templates = [Template(b"{}", make_shape(cpu=1), retries=rng.randint(0, 1)) for _ in policies]
        groups = {at: policy for at, policy in enumerate(policies) if policy}
        held = [at for at in order if rng.random() < 0.1]
        submission = writes.Submission(Request("team", ""), ["job"] * count, templates, groups)
        ids = writes.submit(self.transaction, submission._replace(dependencies=dependencies, held=held))
        self.held.update(ids[at] for at in held)
        for at, job_id in enumerate(ids):
            named = [(kind, [*old, *(ids[each] for each in new)]) for kind, old, new in dependencies.get(at, [])]
            self.policies[job_id], self.conditions[job_id] = policies[at], [each for each in named if each[1]]

    def start(self, share=0.5):
        """Offer runs to queued jobs whether or not they are gated, as a queue that is out of date would."""
        queued = [each for each, job in self.jobs.items() if job.state == QUEUED and job.kind != Kind.GROUP]
        units = {unit for unit in sorted(set(map(self.unit, queued))) if self.random.random() < share}
        ids, gang_ids = [each for each in queued if self.unit(each) in units], list(filter(self.is_gang, units))
        uids = [f"{each}.{self.jobs[each].runs + 1}" for each in ids]
        reserved = runs.Reserved("main", 1, "east", 10, ids, ["n"] * len(ids), uids, gang_ids)
        for job_id in runs.record(self.transaction, reserved).started:
            assert self.may_start(job_id), job_id
            self.seen.update(kind for kind, _ in self.conditions[self.jobs[job_id].group or job_id])

    def end(self, share=0.6, reasons=ENDS):
        live = [each for each, job in self.jobs.items() if job.state == JobState.COMMITTING]
        reports = [
            (RunStatus(Phase.ENDED, self.random.choice(reasons)), [each], [f"{each}.{self.jobs[each].runs}"])
            for each in live
            if self.random.random() < share
        ]
        runs.apply_reports(self.transaction, "east", reports)

    def pick(self, states):
        return self.random.choice([each for each, job in self.jobs.items() if job.state in states] or [self.first])

    def cancel(self):
        unit = self.unit(self.pick(set(JobState) - ENDED))
        if self.jobs[unit].state not in ENDED:
            cancels.cancel(self.transaction, [unit], "team", "")
            self.cancelled_by_user.update(each for each in self.members(unit) if self.jobs[each].state not in ENDED)
            self.cancelled_by_user.add(unit)

    def retry(self):
        unit = self.unit(self.pick({FAILED, CANCELLED}))
        try:
            with contextlib.suppress(writes.StillStoppingError):
                if writes.retry(self.transaction, Request("team", ""), unit, False):
                    self.cancelled_by_user -= {unit, self.jobs[unit].group, *self.members(unit)}
        except RefusedError:
            assert "never" in map(self.outlook, [unit, *self.members(unit)])
            self.seen["refused"] += 1

    def hold(self):
        self.held.update(gates.suspend(self.transaction, [self.pick({QUEUED})]))

    def release(self):
        self.held -= set(gates.resume(self.transaction, self.random.sample(sorted(self.held), len(self.held) // 2)))

    def do(self, action, *arguments):
        before = self.jobs
        action(*arguments)
        self.look()
        for job_id, job in self.jobs.items():
            was = before[job_id].state if job_id in before else QUEUED
            self.check(job_id, job)
            if job_id in self.cancelled_by_user:
                assert not (was == CANCELLED and job.state == QUEUED), job_id
            if job.state == CANCELLED and "it waited" in (job.message or "") and job_id not in self.cancelled_by_user:
                assert self.outlook(job_id) == "never" or (job.group and was == CANCELLED) or self.members(job_id)
            self.seen["came back"] += was == CANCELLED and job.state == QUEUED and "it waited" in str(before[job_id])

    def check(self, job_id, job):
        members = [self.jobs[each] for each in self.members(job_id)]
        if members:
            assert (job.state in ENDED) == all(each.state in ENDED for each in members), job_id
        if job.state != QUEUED or self.is_gang(job.group):
            return
        assert self.outlook(job_id) != "never", job_id
        if members and not self.is_gang(job_id):
            return
        if not self.may_start(job_id):
            assert job.gate, job_id
        elif job.group:
            siblings = [self.jobs[each] for each in self.members(job.group)]
            under_way = sum(each.state not in ENDED and not each.gate for each in siblings)
            parallelism = self.policies[job.group].parallelism
            assert under_way == parallelism if job.gate else under_way <= parallelism, job_id
        else:
            assert not job.gate, job_id


def play(transaction, seed, seen):
    world = World(transaction, seed, seen)
    world.do(world.submit)
    weights = {world.submit: 2, world.start: 4, world.end: 4, world.cancel: 1, world.retry: 3}
    weights |= {world.hold: 1, world.release: 1}
    for action in world.random.choices(list(weights), list(weights.values()), k=45):
        world.do(action)
    world.do(lambda: world.held.difference_update(gates.resume(transaction, list(world.held))))
    for _ in range(3 * len(world.jobs)):
        if all(job.state in ENDED for job in world.jobs.values()):
            return
        world.do(world.start, 1)
        world.do(world.end, 1, [EndReason.COMPLETED])
    raise AssertionError(f"with the seed {seed}, some job waits for ever")


def test_no_job_starts_before_its_condition_holds_and_none_waits_for_ever(books, request):
    seen = Counter()
    for seed in range(6) if "postgres" in request.node.name else range(10, 50):
        books.write(play, seed, seen)
    assert all(seen[each] for each in [*DependencyKind, "refused", "came back"]), seen
