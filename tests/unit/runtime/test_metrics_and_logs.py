import asyncio
import json
import os
import subprocess
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from berth_core.errors import UnavailableError
from berth_runtime.telemetry.logs import readable
from berth_runtime.telemetry.metric_names import QUEUED, WAIT
from berth_runtime.telemetry.metrics import Histogram, Metrics

AWKWARD = 'a "name" %s\n{"level": "error"}\x1b[2J\u2028é'
LOGGING = f"""
import logging
from berth_runtime.telemetry.logs import about, remember_traces, start_logging
start_logging("agent", "east")
remember_traces({{7: "00-{"ab" * 16}-{"cd" * 8}-01"}})
logging.warning("%s", {AWKWARD!r}, extra=about(7))
"""


def python(code, **env):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.floats(-1, 1e6) | st.sampled_from(WAIT.bounds), min_size=1)))
def test_a_bucket_counts_the_values_up_to_its_bound(batches):
    histogram = Histogram(WAIT.bounds)
    for batch in batches:
        histogram.add(batch)
    values = [value for batch in batches for value in batch]
    expected = [sum(value <= bound for value in values) for bound in (*WAIT.bounds, float("inf"))]
    assert histogram.counts.cumsum().tolist() == expected


def test_a_scrape_does_without_the_ledger_and_forgets_a_pool_that_was_lost():
    async def out_of_reach():
        raise UnavailableError("the ledger is down")

    metrics = Metrics(enabled=True)
    with metrics.reporting(lambda: [(QUEUED, ("main",), 3)]), metrics.asking(out_of_reach):
        assert asyncio.run(metrics.read()) == {(QUEUED, ("main",)): 3}
    assert asyncio.run(metrics.read()) == {}


def test_services_do_not_import_the_prometheus_client_by_themselves():
    names = ("submit", "sampler", "decision", "commit", "rebalancer", "agent")
    modules = ["berth_runtime.launch", "berth_submit.autoscaling.scaler", *(f"berth_{name}.main" for name in names)]
    assert python(f"import sys, {', '.join(modules)}; print('prometheus_client' in sys.modules)").stdout == "False\n"


def test_a_users_text_stays_inside_one_json_line():
    (line,) = python(LOGGING, BERTH_LOG_FORMAT="").stderr.splitlines()
    fields = json.loads(line)
    del fields["time"]
    source = {"level": "warning", "service": "agent", "cluster": "east"}
    assert fields == source | {"message": AWKWARD, "job_id": "7", "trace_id": "ab" * 16}
    assert readable(line) == r'a "name" %s\n{"level": "error"}\x1b[2J\u2028é'


def test_a_users_text_stays_inside_one_plain_line():
    (line,) = python(LOGGING, BERTH_LOG_FORMAT="text").stderr.splitlines()
    assert line.isprintable()
    assert line.endswith(f"é job_id=7 trace_id={'ab' * 16}")


def test_a_full_disk_is_named_in_one_line_and_other_faults_keep_their_stack():
    code = """
import errno, logging
from berth_runtime.telemetry.logs import start_logging
start_logging("agent")
full = OSError(errno.ENOSPC, "No space left on device")
for error in full, ExceptionGroup("", [full]), ExceptionGroup("", [full, KeyError()]), OSError(errno.EIO, ""):
    logging.error("%s failed", "100%", exc_info=error)
"""
    lines = map(json.loads, python(code, BERTH_LOG_FORMAT="json").stderr.splitlines())
    named, other = ("100% failed (the disk is full; free some space)", False), ("100% failed", True)
    assert [(line["message"], "exception" in line) for line in lines] == [named, named, other, other]


def test_other_lines_are_readable_as_they_are():
    for line in ("error: no such file", "12", "{", '{"name": "a span"}', '{"message": 3}'):
        assert readable(line) == line
