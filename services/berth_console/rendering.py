"""The templates, and the filters that they share."""

from collections.abc import Mapping
from datetime import UTC
from typing import Any

import jinja2
from google.protobuf.timestamp_pb2 import Timestamp
from markupsafe import Markup

from berth_api.v1.job_pb2 import JobState
from berth_core.model import CPU, GPU, GPU_SHARE, WHOLE_GPU
from berth_core.syntax.quantities import format_amounts, format_measured, is_bytes

templates = jinja2.Environment(
    loader=jinja2.PackageLoader("berth_console"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def moment(stamp: Timestamp) -> str:
    """The browser rewrites it for the reader's clock, so an unchanged page stays the same text."""
    if not stamp.seconds:
        return ""
    time = stamp.ToDatetime(UTC)
    return Markup('<time datetime="{}">{}</time>').format(f"{time:%Y-%m-%dT%H:%M:%SZ}", f"{time:%Y-%m-%d %H:%M} UTC")


def span(seconds: float) -> str:
    """Return a length of time in its two largest units."""
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = list(zip((*divmod(hours, 24), minutes, rest), "dhms", strict=True))
    first = next((place for place, (count, _) in enumerate(parts) if count), 3)
    return " ".join(f"{count}{unit}" for count, unit in parts[first : first + 2] if count) or "0s"


def amounts(by_resource: Mapping[str, int]) -> str:
    names = {"cpu": " CPU", "memory": "", "nvidia.com/gpu": " GPU"}
    quantities = sorted(format_amounts(by_resource).items())
    return ", ".join(text + names.get(name, f" {name}") for name, text in quantities if name != "pods")


def figures(by_resource: Mapping[str, int]) -> dict[str, float]:
    """Return CPU in cores, and whole GPUs and shares as one number."""
    found: dict[str, float] = {name: amount / 1000 if name == CPU else amount for name, amount in by_resource.items()}
    if share := found.pop(GPU_SHARE, 0):
        found[GPU] = found.get(GPU, 0) + share / WHOLE_GPU
    return found


def figure(number: float, resource: str) -> str:
    if is_bytes(resource):
        return format_measured(int(number))
    return f"{number:,.0f}" if number >= 1000 else f"{number:.3f}".rstrip("0").rstrip(".")


def sentence(text: Any) -> str:
    """The API's messages begin in lower case, as after "error:"."""
    return str(text)[:1].upper() + str(text)[1:]


templates.filters.update(
    moment=moment,
    span=span,
    amounts=amounts,
    figures=figures,
    figure=figure,
    sentence=sentence,
    count="{:,}".format,
    state=lambda number: JobState.Name(number).removeprefix("JOB_STATE_").lower(),
)
