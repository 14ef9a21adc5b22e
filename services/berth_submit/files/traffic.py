"""Counts the bytes of chunks that go to the store and come from it."""

from typing import Literal

from berth_runtime.service import Service
from berth_runtime.telemetry.metric_names import STORE_BYTES


def count_bytes(
    service: Service, direction: Literal["read", "written"], by: Literal["clients", "nodes"], data: bytes
) -> None:
    service.counters[f"store_bytes_{direction}_by_{by}"] += len(data)
    service.metrics.count(STORE_BYTES, (direction, by), len(data))
