"""Serves /metrics. Only a service that has a metrics address imports this."""

import asyncio
import contextlib
import json
import logging
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.core import Metric as Family
from prometheus_client.registry import Collector

from berth_core.errors import InputError
from berth_runtime.rpc.addresses import dialable
from berth_runtime.service import Service
from berth_runtime.telemetry.metric_names import INFO, Metric
from berth_runtime.telemetry.metrics import Metrics, Reading

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 10.0


@contextlib.contextmanager
def serving_metrics(service: Service, address: str) -> Iterator[None]:
    """With port 0, take any port, and name it in a file that Prometheus can discover."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Collector(service.metrics))
    host, _, port = address.rpartition(":")
    try:
        server, _ = start_http_server(int(port), host.strip("[]"), registry)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "that is not a host's name"
        raise InputError(f"cannot serve metrics on {address}: {cause}. Choose another with --metrics-listen.") from None
    address = f"{host}:{server.server_port}"
    log.info("serves metrics on http://%s/metrics", address)
    info = [Reading(INFO, (service.name, version("berth-scheduler")), 1)]
    with contextlib.ExitStack() as stack:
        stack.callback(server.server_close)
        stack.callback(server.shutdown)
        stack.enter_context(service.metrics.reporting(lambda: info))
        if int(port) == 0:
            stack.callback(_announce(service, dialable(address)).unlink, missing_ok=True)
        yield


def _announce(service: Service, address: str) -> Path:
    name = f"agent-{service.cluster}" if service.cluster else service.name
    file = service.state.metrics_targets / f"{name}.json"
    draft = file.with_suffix(".new")
    try:
        file.parent.mkdir(exist_ok=True)
        # The port changes with each start, so the name is what keeps a series whole.
        draft.write_text(json.dumps([{"targets": [address], "labels": {"instance": name}}]) + "\n")
        draft.replace(file)
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}. Give --metrics-listen a port other than 0.") from None
    return file


class _Collector(Collector):
    """Called on the HTTP server's threads, while what it reads belongs to the event loop."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._loop = asyncio.get_running_loop()

    def collect(self) -> list[Family]:
        return asyncio.run_coroutine_threadsafe(self._read(), self._loop).result(_ANSWER_SECONDS)

    async def _read(self) -> list[Family]:
        numbers: dict[Metric, CounterMetricFamily | GaugeMetricFamily] = {}
        for (metric, labels), value in (await self._metrics.read()).items():
            if metric not in numbers:
                kind = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
                numbers[metric] = kind(metric.name, metric.help, labels=metric.labels)
            numbers[metric].add_metric(labels, value)
        histograms: dict[Metric, HistogramMetricFamily] = {}
        for (metric, labels), histogram in self._metrics.histograms.items():
            if metric not in histograms:
                histograms[metric] = HistogramMetricFamily(metric.name, metric.help, labels=metric.labels)
            buckets = zip([*map(str, metric.bounds), "+Inf"], histogram.counts.cumsum().tolist(), strict=True)
            histograms[metric].add_metric(labels, list(buckets), histogram.sum)
        return [*numbers.values(), *histograms.values()]
