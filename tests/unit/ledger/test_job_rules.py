"""podFailurePolicy and successPolicy, from a Job's file to the states in a real ledger."""

import time

import msgspec
import pytest

from berth_connectors.kubernetes.client.objects import Pod
from berth_connectors.kubernetes.runs.statuses import final_status
from berth_core.errors import InputError
from berth_core.model import EndReason, JobState, Phase, RunStatus
from berth_ledger.idempotency import Request
from berth_ledger.jobs import runs, writes
from berth_runtime.proto_codec import read_reports, write_reports
from tests.unit.core.jobspec.test_batch_jobs import accept, job

INDEXED = {"completions": 4, "parallelism": 4, "completionMode": "Indexed"}
GANG = INDEXED | {"own": {"annotations": {"berth/gang": "true"}}}
DISRUPTED = {"onPodConditions": [{"type": "DisruptionTarget"}]}
TWO = {"containers": [{"name": name, "image": "busybox"} for name in ("main", "helper")]}
SIDECAR = TWO | {"initContainers": [{"name": "proxy", "image": "busybox", "restartPolicy": "Always"}]}
on_sqlite = pytest.mark.parametrize("books", ["sqlite"], indirect=True)  # For tables that vary no statement.


def on(action, *values, operator="In", **more):
    return {"action": action, "onExitCodes": {"operator": operator, "values": list(values), **more}}


def failing(*rules, **spec):
    return job(podFailurePolicy={"rules": list(rules)}, **spec)


def succeeding(*rules, **spec):
    return job(successPolicy={"rules": list(rules)}, **INDEXED | spec)


class Submitted:
    def __init__(self, books, document):
        accepted = accept(document)
        self.books, self.policy = books, accepted.groups[0]
        (self.id,) = books.submit(retries=accepted.templates[0].retries, group=self.policy)

    def member(self, index):
        return self.books.job(self.id + 1 + index)

    def start(self, *indexes):
        ids = [self.id + 1 + index for index in indexes or range(self.policy.size)]
        gangs = [self.id] if self.policy.gang else []
        reserved = runs.Reserved("main", 1, "east", 10, ids, ["n"] * len(ids), [f"u{each}" for each in ids], gangs)
        assert self.books.write(runs.record, reserved).started == set(ids)

    def end(self, codes, reason=None, containers=()):
        """End the runs of several indexes in one write."""
        ids = [self.id + 1 + index for index in codes]
        reasons = [reason or (EndReason.FAILED if code else EndReason.COMPLETED) for code in codes.values()]
        ends = zip(reasons, codes.values(), strict=True)
        statuses = [RunStatus(Phase.ENDED, *each, failed_containers=containers) for each in ends]
        reports = read_reports(write_reports(ids, [f"u{each}" for each in ids], statuses))
        self.books.write(runs.apply_reports, "east", reports)

    def obey(self):
        stopped = [run.job_id - self.id - 1 for run in self.books.read(runs.open_runs, "east") if run.stop_reason]
        self.end(dict.fromkeys(stopped, 143), EndReason.CANCELLED)

    def retry(self):
        return self.books.write(writes.retry, Request("team", ""), self.id, False)

    @property
    def message(self):
        return self.books.job(self.id).row.message

    def picture(self):
        """The group's state, and the first letter of each member's, with X for cancelled."""
        states = [JobState(self.member(index).row.state) for index in range(self.policy.size)]
        letters = "".join("X" if state is JobState.CANCELLED else state.name[0] for state in states)
        return f"{JobState(self.books.job(self.id).row.state).name.lower()} {letters}"


@pytest.mark.parametrize("kind", [INDEXED, GANG])
def test_fail_job_stops_the_rest_with_retries_left_and_a_retry_starts_afresh(books, kind):
    group = Submitted(books, failing(on("Ignore", 7), on("FailJob", 42), **kind))
    group.start()
    group.end({2: 42})
    group.obey()
    assert group.picture() == "failed XXFX"
    assert "matched podFailurePolicy.rules[1] (FailJob)" in group.message
    assert group.retry() == 4
    group.start()
    group.end(dict.fromkeys(range(4), 0))
    assert group.picture() == "succeeded SSSS"


@on_sqlite
@pytest.mark.parametrize(
    ("rules", "reason", "code", "picture", "failures"),
    [
        ([on("Count", 3), on("FailJob", 3)], EndReason.FAILED, 3, "running Q", 1),
        ([on("FailJob", 3)], EndReason.FAILED, 4, "running Q", 1),
        ([on("FailJob", 3, operator="NotIn")], EndReason.OUT_OF_MEMORY, 137, "failed F", 1),
        ([on("FailJob", 3, operator="NotIn")], EndReason.TIME_LIMIT, 0, "running Q", 1),
        ([on("FailJob", 3, operator="NotIn")], EndReason.NODE_LOST, None, "running Q", 1),
        ([on("FailJob", 3, operator="NotIn")], EndReason.PREEMPTED, 143, "running Q", 0),
        ([on("FailJob", 3, containerName="main")], EndReason.FAILED, 3, "failed F", 1),
        ([DISRUPTED | {"action": "Ignore"}, on("FailJob", 137)], EndReason.EVICTED, 137, "running Q", 0),
        ([DISRUPTED | {"action": "FailJob"}], EndReason.NODE_LOST, None, "failed F", 1),
        ([DISRUPTED | {"action": "Ignore"}], EndReason.DELETED, 143, "running Q", 1),
    ],
)
def test_the_first_rule_that_matches_decides(books, rules, reason, code, picture, failures):
    group = Submitted(books, failing(*rules))
    group.start()
    group.end({0: code}, reason)
    assert (group.picture(), books.job(group.id).members.group.failed_runs) == (picture, failures)


@on_sqlite
@pytest.mark.parametrize(
    ("name", "picture"),
    [({"containerName": "main"}, "running Q"), ({"containerName": "helper"}, "failed F"), ({}, "failed F")],
)
def test_a_rule_sees_every_container_unless_it_names_one(books, name, picture):
    group = Submitted(books, failing(on("FailJob", 42, **name), pod=TWO))
    group.start()
    ended = [
        {"name": name, "state": {"terminated": {"exitCode": code}}} for name, code in [("main", 1), ("helper", 42)]
    ]
    pod = {
        "metadata": {"name": "p", "uid": "u"},
        "spec": TWO,
        "status": {"phase": "Failed", "containerStatuses": ended},
    }
    status = final_status(msgspec.convert(pod, Pod), 0.0, interrupted=False, node_is_lost=False, cause=None)
    group.end({0: status.exit_code}, containers=status.failed_containers)
    assert group.picture() == picture


@pytest.mark.parametrize("kind", [INDEXED, GANG])
def test_ignored_failures_cost_nothing_but_wait_ever_longer(books, kind):
    group = Submitted(books, failing(on("Ignore", 7), backoffLimit=0, **kind))
    started = () if group.policy.gang else (0,)
    for delay in (1, 2, 4):
        group.start(*started)
        before = time.time()
        group.end({0: 7})
        group.obey()
        waiting = books.job(group.id) if group.policy.gang else group.member(0)
        assert waiting.row.state == JobState.QUEUED
        assert waiting.row.not_before > before + delay - 0.01
        assert "podFailurePolicy.rules[0] (Ignore)" in (group.message or waiting.runs[-1].message)
    group.start(*started)
    group.end({0: 1})
    group.obey()
    assert group.picture() == "failed FXXX"


def test_a_work_queue_does_not_retry_an_ignored_failure_after_a_success(books):
    group = Submitted(books, failing(on("Ignore", 7), parallelism=2))
    group.start()
    group.end({0: 0})
    group.end({1: 7})
    assert group.picture() == "succeeded SF"


def test_fail_index_skips_a_members_retries_and_counts_towards_max_failed_indexes(books):
    group = Submitted(books, failing(on("FailIndex", 42), backoffLimitPerIndex=3, maxFailedIndexes=1, **INDEXED))
    group.start()
    group.end({0: 42, 1: 1})
    assert group.picture() == "running FQCC"
    group.end({2: 42})
    group.obey()
    assert group.picture() == "failed FFFX"


@on_sqlite
@pytest.mark.parametrize("kind", [INDEXED, GANG])
@pytest.mark.parametrize(
    ("rule", "order", "picture"),
    [
        ({"succeededIndexes": "0"}, [3, 0], "SXXS"),
        ({"succeededCount": 2}, [3, 1], "XSXS"),
        ({"succeededIndexes": "0,2-3", "succeededCount": 2}, [1, 3, 0], "SSXS"),
        ({"succeededIndexes": "1-2"}, [2, 0, 1], "SSSX"),
    ],
)
def test_a_group_that_meets_a_success_rule_stops_the_rest_and_stays_succeeded(books, kind, rule, order, picture):
    group = Submitted(books, succeeding({"succeededCount": 4}, rule, **kind))
    group.start()
    for index in order:
        assert not group.message
        group.end({index: 0})
    assert group.picture().startswith("running")
    group.obey()
    assert group.retry() == 0
    assert (group.picture(), group.message) == (f"succeeded {picture}", "it has met successPolicy.rules[1]")


@pytest.mark.parametrize("kind", [INDEXED, GANG])
@pytest.mark.parametrize(("ends", "state"), [([{0: 0, 1: 1}], "failed"), ([{0: 0}, {1: 1}], "succeeded")])
def test_a_failure_comes_first_unless_the_success_was_already_known(books, kind, ends, state):
    group = Submitted(books, succeeding({"succeededIndexes": "0"}, backoffLimit=0, **kind))
    group.start()
    for codes in ends:
        group.end(codes)
    group.obey()
    assert group.picture().startswith(state)


@pytest.mark.parametrize(("kind", "picture"), [(INDEXED, "succeeded SXSX"), (GANG, "running CCSC")])
def test_earlier_successes_count_after_a_retry_unless_a_gang_runs_them_again(books, kind, picture):
    group = Submitted(books, succeeding({"succeededCount": 2}, backoffLimit=0, **kind))
    group.start()
    group.end({0: 0, 1: 1})
    group.obey()
    group.retry()
    group.start(*() if group.policy.gang else (2,))
    group.end({2: 0})
    assert group.picture() == picture


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (failing(on("Fail", 1)), "rules[0].action"),
        (failing(on("FailIndex", 1)), "needs backoffLimitPerIndex"),
        (failing({"action": "Count"}), "exactly one of"),
        (failing(on("Count", 1) | DISRUPTED), "exactly one of"),
        (failing(on("Count", 0)), "exit code 0"),
        (failing(on("Count")), "from 1 to 255"),
        (failing(on("Count", 2, 1)), "lowest first"),
        (failing(on("Count", "1")), "values[0]"),
        (failing(on("Count", 1, containerName="mian")), 'did you mean "main"'),
        (failing(on("Count", 1, container="main")), "unknown field"),
        (failing(on("Count", 1, containerName="proxy"), pod=SIDECAR), "sidecar"),
        (failing({"action": "FailJob", "onPodConditions": [{"type": "ConfigIssue"}]}), 'condition "ConfigIssue"'),
        (failing({"action": "Count", "onPodConditions": [{"type": "DisruptionTarget", "status": "False"}]}), "status"),
        (failing(*[on("Count", 1)] * 21), "the limit is 20"),
        (failing(pod={"restartPolicy": "OnFailure"}), "needs Never"),
        (failing(podReplacementPolicy="TerminatingOrFailed"), "needs Failed"),
        (succeeding(), "no rule"),
        (succeeding({}), "it is empty"),
        (succeeding({"succeededCount": 1}, completionMode="NonIndexed"), "no indexes"),
        (succeeding({"succeededCount": 3, "succeededIndexes": "0-1"}), "from 0 to 2"),
        (succeeding({"succeededIndexes": "0-4"}), "no index 4"),
        (succeeding({"succeededIndexes": "0-2,2"}), "out of order"),
        (succeeding({"succeededIndexes": "0;1"}), "neither an index"),
        (succeeding({"succeededIndexes": 0}), "in quotes"),
    ],
)
def test_a_bad_rule_is_refused_with_its_cause(document, words):
    with pytest.raises(InputError) as raised:
        accept(document)
    assert words in str(raised.value)
