"""Fills the form from an earlier job, and says what could not be carried over."""

import re
import shlex
from collections.abc import Iterator, Mapping

from berth_api.v1.job_pb2 import ContainerDetails, Job
from berth_console.api import RefusalError
from berth_console.pages.submitting.form import RESOURCE_FIELDS
from berth_console.rendering import span
from berth_core.jobspec.annotations import CALLER_DIR, CALLER_HOST
from berth_core.jobspec.pod_spec.resources import needs_equal_limit
from berth_core.syntax.quantities import format_amounts

_DEFAULT_PRIORITY = 50
_MOST_NAMED = 20


def copy_of(job: Job) -> tuple[dict[str, str], list[str]]:
    """Return the fields, and sentences on what they lack."""
    details, group = job.details, job.group
    main = next((each for each in details.containers if not each.init), None)
    if job.redacted or main is None:
        raise RefusalError(403, f"job {job.id} is another user's, so what it runs cannot be copied")
    words = [*main.command, *main.args] if main.command else []
    is_script = len(words) == 3 and words[:2] == ["sh", "-c"]
    requests = format_amounts(job.requests)
    limits = {name: amount for name, amount in main.limits.items() if not needs_equal_limit(name)}
    caller = {CALLER_HOST: details.caller_host, CALLER_DIR: details.caller_dir} if details.caller_dir else {}
    seconds = details.time_limit_seconds
    typed = {name: requests.pop(resource, "") for resource, name in RESOURCE_FIELDS.items()} | {
        "command": words[2] if is_script else shlex.join(words),
        "shell": "on" * is_script,
        "name": job.name,
        "image": main.image,
        "pool": job.pool,
        "time_limit": "" if not seconds else f"{seconds}s" if seconds % 60 or seconds > 86_400 else span(seconds),
        # With no "=", each must be given a value or be removed.
        "env": "\n".join(main.env_names),
        "grid": "\n".join(group.grid_keys),
        "working_dir": main.working_dir,
        "priority": "" if job.priority == _DEFAULT_PRIORITY else str(job.priority),
        "requests": _pairs(requests),
        "limits": _pairs(format_amounts(limits)),
        "labels": _pairs(job.labels),
        "annotations": _pairs(caller),
        "inputs": _pairs(details.inputs),
        "upload": details.upload,
        "keep": "\n".join(details.keep),
        "checkpoint": "on" * details.checkpoint,
        "count": str(group.size) if group.size and not group.grid_keys else "",
        "parallelism": str(group.parallelism) if group.parallelism < group.size else "",
        "gang": "on" * group.gang,
    }
    return typed, list(_missing(job, main))


def _missing(job: Job, main: ContainerDetails) -> Iterator[str]:
    details = job.details
    if main.env_names:
        yield "The values of its variables, which Berth never shows. Give each a value below, or remove it."
    if job.group.grid_keys:
        yield "The values of its grid. Give each key its values below."
    if job.HasField("group"):
        yield "The group's limits on failures, its deadline and its topology, and how members differ from the first."
    if job.group_id:
        values = "".join(f", {each.key}={each.value}" for each in job.values)
        yield f"Its place in group {job.group_id}: JOB_COMPLETION_INDEX={job.index}{values}."
    if main.args and not main.command:
        yield f"The arguments for its image's own command: {shlex.join(main.args)}. Write the whole command below."
    if any(re.search(r"\$\(\w+\)|\r", word) for word in (*main.command, *main.args)):
        yield "A manifest's expansion of $(NAME), and carriage returns, in its command. Check the command below."
    if others := [each.name for each in details.containers if each.name != main.name]:
        yield f"Its other containers: {', '.join(others)}. The requests below are those of all together."
    if main.env_sources:
        yield f"The variables from {', '.join(main.env_sources)}."
    if main.ports:
        yield f"Its ports: {', '.join(main.ports)}."
    if ids := [each for dependency in details.dependencies for each in dependency.jobs]:
        more = " and more" * (len(ids) > _MOST_NAMED)
        yield f"Its waiting for other jobs: {', '.join(ids[:_MOST_NAMED])}{more}."
    if details.caller_host:
        yield f'The PATH that "berth run" had on {details.caller_host}.'
    yield (
        "Its retries, selectors, tolerations, plan, annotations, volumes and other settings of a Pod, and whether it "
        "is movable or runs at most once. Berth does not report these, so set again any that it had."
    )


def _pairs(pairs: Mapping[str, str]) -> str:
    return "\n".join(f"{key}={value}" for key, value in sorted(pairs.items()))
