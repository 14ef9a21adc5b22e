"""Autoscaling's metrics, each also kept among the service's status counters."""

from collections.abc import Mapping

from berth_runtime.service import Service
from berth_runtime.telemetry.metric_names import AUTOSCALE_ACTIONS, WANTED_HOSTS
from berth_runtime.telemetry.metrics import Reading


class ScalingMetrics:
    def __init__(self, service: Service) -> None:
        self._metrics = service.metrics
        self._counters = service.counters
        self._wanted: Mapping[str, int] = {}

    def count_action(self, group: str, action: str, outcome: str) -> None:
        self._metrics.count(AUTOSCALE_ACTIONS, (group, action, outcome))
        self._counters[f"autoscale_actions/{group}/{action}/{outcome}"] += 1

    def show_wanted(self, sizes: Mapping[str, int]) -> None:
        """Groups that are left out lose their gauge, so that only the process that evaluates one reports it."""
        for group in self._wanted.keys() - sizes.keys():
            del self._counters[f"autoscale_wanted_hosts/{group}"]
        for group, size in sizes.items():
            self._counters[f"autoscale_wanted_hosts/{group}"] = size
        self._wanted = sizes

    def read(self) -> list[Reading]:
        return [Reading(WANTED_HOSTS, (group,), size) for group, size in self._wanted.items()]
