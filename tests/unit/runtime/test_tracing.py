import os
import subprocess
import sys

import pytest

from berth_core.errors import InputError
from berth_runtime.telemetry.tracing import Tracer
from tests.support.otlp import Receiver

ONE_SPAN = """
from berth_runtime.telemetry.tracing import Tracer
tracer = Tracer("submit")
tracer.start("step", {1: ""}).end()
tracer.close()
"""


def test_each_exporter_of_a_list_gets_every_span_once():
    with Receiver() as receiver:
        env = os.environ | receiver.env | {"OTEL_TRACES_EXPORTER": "otlp, Console,otlp"}
        printed = subprocess.check_output([sys.executable, "-c", ONE_SPAN], env=env, text=True)
    assert ([span.name for span in receiver.spans], printed.count('"name": "step"')) == (["step"], 1)


def test_an_unknown_exporter_in_a_list_is_named(monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console,zipkin")
    with pytest.raises(InputError, match='names "zipkin"'):
        Tracer("submit")
