"""The spans of a job's attempts, when word of one comes late."""

from types import SimpleNamespace

from berth_api.v1 import attempt_pb2
from berth_core.queue.backoff import Outcome
from berth_runtime.telemetry.tracing import Tracer
from berth_submit.pool.waits import Waits
from tests.support.otlp import Receiver

JOB = 7


def test_an_attempt_has_its_number_though_its_wait_was_told_before_its_outcome_came(monkeypatch):
    cache = SimpleNamespace(
        traceparents={JOB: f"00-{'ab' * 16}-{'cd' * 8}-01"},
        pool=SimpleNamespace(name="default"),
        queue=SimpleNamespace(not_before={}),
        is_loaded=True,
    )
    with Receiver() as receiver:
        for name, value in receiver.env.items():
            monkeypatch.setenv(name, value)
        waits = Waits(tracer := Tracer("submit"), cache)
        spans = waits.start_attempts({JOB: JOB}, 1, 100.0)
        waits.end_attempts(spans, attempt_pb2.Outcome(kind=Outcome.NO_ROOM, job_ids=[JOB]), {}, 100.0)
        spans = waits.start_attempts({JOB: JOB}, 1, 101.0)
        waits.take(JOB, 102.0)
        waits.end_attempts(spans, attempt_pb2.Outcome(kind=Outcome.LEFT_QUEUE, job_ids=[JOB]), {}, 101.0)
        tracer.close()
    assert [span.attributes.get("berth.attempt") for span in receiver.spans] == [1, 2]
