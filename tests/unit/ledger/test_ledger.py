import asyncio

import apsw
import pytest

from berth_api.v1 import attempt_pb2, cluster_agent_pb2, job_pb2
from berth_connectors.interface import RefusalKind
from berth_core.errors import InputError, UnavailableError
from berth_core.model import EndReason, JobState, Phase, RecordedUse
from berth_core.queue.backoff import Outcome
from berth_ledger import clusters, leases
from berth_ledger.db import schema
from berth_ledger.db.sqlite import SqliteLedger
from berth_ledger.events import event_log
from berth_ledger.idempotency import RequestReusedError
from berth_ledger.jobs import cancels, runs
from tests.support.books import Books


def test_a_request_id_belongs_to_its_user_and_its_content(books):
    first = books.submit(2, request_id="r", digest=b"a")
    assert books.submit(2, request_id="r", digest=b"a") == first == [1, 2]
    assert books.submit(2, request_id="r", digest=b"a", owner="other") == [3, 4]
    with pytest.raises(RequestReusedError, match="submitted jobs 1 to 2"):
        books.submit(2, request_id="r", digest=b"b")


def test_a_job_gets_one_live_run_and_only_under_the_current_lease_and_agent(books):
    (job_id,) = books.submit()
    assert books.record(job_id, "u0", fence=0).turned_back == {job_id}
    assert books.record(job_id, "u0", incarnation=9).turned_back == {job_id}
    assert books.record(job_id, "u1") == ({job_id}, set())
    assert books.record(job_id, "u2") == (set(), set())
    assert [run.uid for run in books.job(job_id).runs] == ["u1"]


def test_a_run_that_was_told_another_number_is_turned_back(books):
    (job_id,) = books.submit(retries=1)
    stale = runs.Reserved("main", 1, "east", 10, [job_id], ["n"], ["second"], earlier_runs={})
    books.record(job_id, "first")
    use = RecordedUse(1.5, 2**40, None, sampled=True)
    books.report(job_id, "first", Phase.ENDED, EndReason.FAILED, 1, "", 0.0, 0.0, "", use)
    with pytest.raises(runs.RunSinceError):
        books.write(runs.record, stale)
    assert books.write(runs.record, stale._replace(earlier_runs={job_id: 1})).started == {job_id}
    figures = [(run.cpu_seconds, run.peak_memory_bytes, run.use_is_sampled) for run in books.job(job_id).runs]
    assert figures == [(1.5, 2**40, 1), (None, None, None)]


def test_a_report_changes_only_the_run_that_it_names_and_never_goes_back(books):
    (job_id,) = books.submit(retries=1)
    books.record(job_id, "first")
    books.report(job_id, "first", Phase.ENDED, EndReason.FAILED, 1)
    books.record(job_id, "second")
    books.report(job_id, "second", Phase.RUNNING)
    books.report(job_id, "first", Phase.GONE)
    books.report(job_id, "second", Phase.PLACED)
    assert books.report(job_id, "first", Phase.RUNNING) == [(job_id, "first")]
    assert books.job(job_id).row.state == JobState.RUNNING
    assert [JobState(event.kind).name for event in books.read(event_log.after, 0, 99)] == [
        *("QUEUED", "COMMITTING") * 2,
        "RUNNING",
    ]


@pytest.mark.parametrize(
    ("started", "cancelled", "ending", "state", "reason"),
    [
        (True, False, (Phase.ENDED, EndReason.COMPLETED), JobState.SUCCEEDED, EndReason.COMPLETED),
        (True, True, (Phase.ENDED, EndReason.COMPLETED), JobState.SUCCEEDED, EndReason.COMPLETED),
        (True, False, (Phase.ENDED, EndReason.TIME_LIMIT), JobState.FAILED, EndReason.TIME_LIMIT),
        (True, True, (Phase.ENDED, EndReason.CANCELLED), JobState.CANCELLED, EndReason.CANCELLED),
        (True, False, (Phase.GONE,), JobState.FAILED, EndReason.DELETED),
        (False, False, (Phase.GONE,), JobState.QUEUED, EndReason.RESERVATION_LOST),
        (False, True, (Phase.GONE,), JobState.CANCELLED, EndReason.CANCELLED),
        (False, False, (Phase.ENDED, EndReason.REFUSED), JobState.QUEUED, EndReason.REFUSED),
    ],
)
def test_what_the_end_of_a_run_makes_of_a_job_with_no_retries(books, started, cancelled, ending, state, reason):
    (job_id,) = books.submit()
    books.record(job_id, "u")
    if started:
        books.report(job_id, "u", Phase.RUNNING)
    if cancelled:
        books.write(cancels.cancel, [job_id], "team", "")
        assert books.job(job_id).row.finished_at is None
        assert books.read(runs.unsettled_runs, "east", 1e6) == [runs.OpenRun(job_id, "u", EndReason.CANCELLED)]
    books.report(job_id, "u", *ending)
    job = books.job(job_id)
    assert (job.row.state, job.runs[0].end_reason) == (state, reason)
    assert books.read(runs.open_runs, "east") == []


def test_a_lease_passes_to_another_seat_only_once_it_has_lapsed(books):
    assert books.write(leases.acquire, ["pool/main"], "seat", "holder") == {"pool/main": 1}
    assert books.write(leases.acquire, ["pool/main"], "elsewhere", "rival") == {}
    assert books.write(leases.acquire, ["pool/main"], "seat", "restarted") == {"pool/main": 2}
    books.write(leases.release, "restarted")
    assert books.write(leases.acquire, ["pool/main"], "elsewhere", "rival") == {"pool/main": 3}


def test_an_older_agent_and_one_that_lacks_the_open_runs_are_refused(books):
    books.record(*books.submit(), "u")
    assert "a later agent" in books.write(clusters.accept_agent, "east", 1, 9, "store", [])
    assert "lacks the state" in books.write(clusters.accept_agent, "east", 1, 11, "another store", [])
    with pytest.raises(UnavailableError, match="another Commit"):
        books.write(clusters.accept_agent, "east", 0, 11, "store", [])
    assert not books.read(clusters.is_superseded, "east", 10)


def test_a_failing_write_takes_no_other_with_it(books):
    def fail(transaction):
        transaction.take_numbers("job", 100)
        raise ZeroDivisionError

    def take(transaction):
        return transaction.take_numbers("job", 1)[0]

    async def together():
        return await asyncio.gather(*map(books.ledger.write, [take, fail, take] * 10), return_exceptions=True)

    assert [result for result in books.run(together()) if isinstance(result, int)] == list(range(1, 21))


@pytest.mark.parametrize("books", ["sqlite"], indirect=True)
def test_a_later_version_upgrades_a_ledger_whole_and_an_earlier_one_then_refuses_it(books, tmp_path, monkeypatch):
    (job_id,) = books.submit()
    before = books.job(job_id)
    with monkeypatch.context() as later, asyncio.Runner() as runner:
        later.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, "ALTER TABLE jobs ADD COLUMN extra TEXT"])
        later.setattr(schema, "VERSION", schema.VERSION + 1)
        upgraded = Books(runner, lambda: SqliteLedger(tmp_path / "ledger.db"))
        assert upgraded.job(job_id) == before
        assert upgraded.read(lambda transaction: transaction.query("SELECT extra FROM jobs")) == [(None,)]
    with pytest.raises(InputError, match="upgrade Berth"):
        SqliteLedger(tmp_path / "ledger.db")


@pytest.mark.parametrize("kind", ["text", "another database"])
def test_a_file_that_is_no_ledger_is_refused_untouched(tmp_path, kind):
    path = tmp_path / "ledger.db"
    if kind == "text":
        path.write_text("not a database, though long enough to be taken for one\n" * 20)
    else:
        apsw.Connection(str(path)).execute("CREATE TABLE notes (text)")
    before = path.read_bytes()
    with pytest.raises(InputError, match=r"ledger\.db"):
        SqliteLedger(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("ours", "wire", "prefix"),
    [
        (JobState, job_pb2.JobState, "JOB_STATE_"),
        (EndReason, job_pb2.EndReason, "END_REASON_"),
        (Phase, cluster_agent_pb2.RunPhase, "RUN_PHASE_"),
        (RefusalKind, cluster_agent_pb2.RefusalKind, "REFUSAL_KIND_"),
        (Outcome, attempt_pb2.OutcomeKind, "OUTCOME_KIND_"),
    ],
)
def test_enums_are_numbered_as_in_the_protos(ours, wire, prefix):
    assert {prefix + each.name: each.value for each in ours} | {prefix + "UNSPECIFIED": 0} == dict(wire.items())


@pytest.mark.parametrize(("closed", "recorded"), [(clusters.WHOLE_CLUSTER, False), ("n", False), ("another", True)])
def test_nothing_is_recorded_behind_a_cordon(books, closed, recorded):
    (job_id,) = books.submit()
    books.write(clusters.set_cordon, "east", closed, True)
    assert books.record(job_id, "u") == (({job_id}, set()) if recorded else (set(), {job_id}))
