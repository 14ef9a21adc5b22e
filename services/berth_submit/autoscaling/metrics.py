"""Autoscaling's metrics, each also kept among the service's status counters."""

import collections
from collections.abc import Mapping

from prometheus_client import Counter, Gauge

_ACTIONS = Counter("berth_autoscale_actions", "Autoscaling actions that have ended.", ["group", "action", "outcome"])
_WANTED = Gauge("berth_autoscale_wanted_hosts", "The size that a host group is advised to have.", ["group"])


class Metrics:
    def __init__(self, counters: collections.Counter[str]) -> None:
        self._counters = counters
        self._shown: set[str] = set()

    def count_action(self, group: str, action: str, outcome: str) -> None:
        _ACTIONS.labels(group, action, outcome).inc()
        self._counters[f"autoscale_actions/{group}/{action}/{outcome}"] += 1

    def show_wanted(self, sizes: Mapping[str, int]) -> None:
        """Groups that are left out lose their gauge, so that only the process that evaluates one reports it."""
        for group in self._shown - sizes.keys():
            _WANTED.remove(group)
            del self._counters[f"autoscale_wanted_hosts/{group}"]
        for group, size in sizes.items():
            _WANTED.labels(group).set(size)
            self._counters[f"autoscale_wanted_hosts/{group}"] = size
        self._shown = set(sizes)
