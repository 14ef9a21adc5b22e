"""What a job runs and what its runs used, as people read them."""

import re
import shlex
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from berth.cli.output import duration, harmless

if TYPE_CHECKING:
    from berth import ContainerDetails, Dependency, Job, JobDetails, Run

UNKNOWN = "unknown"
USE_HEADER = ("CPU-TIME", "PEAK-MEMORY", "PEAK-GPU-MEMORY")
CONDITIONS = {"success": "after", "failure": "after-failure", "any": "after-any", "each": "after-each"}

_MOST_AWAITED_SHOWN = 20
_ESCAPES = {"\\": "\\\\", "'": "\\'", "\n": "\\n", "\t": "\\t", "\r": "\\r"}


def detail_facts(job: "Job") -> Iterator[tuple[str, object]]:
    """Yield names and values. Where there are several containers, each one's are indented beneath its name."""
    if not (details := job.details):
        return
    indent = "  " if len(details.containers) > 1 else ""
    for container in details.containers:
        if indent:
            yield "Init container" if container.init else "Container", container.name
        for name, value in _container_facts(job, details, container).items():
            yield indent + name, value
    yield "Time limit", details.time_limit_seconds and duration(details.time_limit_seconds)
    yield "Upload", details.upload
    yield "Inputs", ", ".join(map("=".join, details.inputs.items()))
    yield "Keeps", shell_words(details.keep)
    yield "Checkpoint", "yes" if details.checkpoint else None
    yield "Waits", describe_dependencies(details.dependencies, details.dependencies_truncated)


def describe_dependencies(dependencies: Sequence["Dependency"], truncated: bool = False) -> str:
    parts = []
    for each in dependencies:
        more = len(each.jobs) - _MOST_AWAITED_SHOWN
        rest = f" and {'at least ' * truncated}{more:,} more" if more > 0 else ""
        parts.append(f"{CONDITIONS.get(each.kind, each.kind)} {','.join(each.jobs[:_MOST_AWAITED_SHOWN])}{rest}")
    return "; ".join(parts)


def shell_words(words: Sequence[str]) -> str:
    """Return one line that bash and zsh read back as these words, and that cannot steer a terminal."""
    return " ".join(shlex.quote(word) if harmless(word) == word else _with_escapes(word) for word in words)


def use_cells(run: "Run") -> tuple[str | None, ...]:
    if run.end_time is None or (run.start_time is None and run.use is None):
        return None, None, None
    if (use := run.use) is None:
        return UNKNOWN, UNKNOWN, UNKNOWN
    bound = ">=" if use.sampled else ""
    return (
        UNKNOWN if use.cpu_seconds is None else bound + duration(use.cpu_seconds),
        describe_memory(use.peak_memory_bytes, bound),
        describe_memory(use.peak_gpu_memory_bytes),
    )


def describe_memory(size: int | None, bound: str = "") -> str:
    from berth_core.syntax.quantities import format_measured

    return UNKNOWN if size is None else bound + format_measured(size)


def _container_facts(job: "Job", details: "JobDetails", container: "ContainerDetails") -> dict[str, object]:
    from berth_core.syntax.quantities import format_amount

    words = shell_words([*container.command, *container.args])
    return {
        "Command" if container.command else "Arguments": words,
        "Image": container.image,
        "Folder": _folder(job, details, container),
        "Limits": ", ".join(f"{name}={format_amount(name, amount)}" for name, amount in container.limits.items()),
        "Ports": ", ".join(container.ports),
        "Variables": ", ".join([*container.env_names, *(f"those of {each}" for each in container.env_sources)]),
    }


def _folder(job: "Job", details: "JobDetails", container: "ContainerDetails") -> str:
    named = container.working_dir or ""
    if named.startswith("/"):
        return named
    base = "a copy of its upload" if details.upload else "the image's" if container.image else "a new one"
    if details.caller_dir and not (container.image or details.upload or details.inputs or details.keep):
        if job.node == details.caller_host:
            base = details.caller_dir
        elif not job.node:
            base = f"{details.caller_dir} on {details.caller_host}, or {base} on another node"
    return f"{named}, in {base}" if named else base


def _with_escapes(word: str) -> str:
    def escape(match: re.Match[str]) -> str:
        if (character := match[0]) in _ESCAPES or harmless(character) == character:
            return _ESCAPES.get(character, character)
        return "".join(f"\\{byte:03o}" for byte in character.encode())

    return "$'" + re.sub(r"[^\w ]", escape, word) + "'"
