"""What the reader of a timed replay's figures should know."""

from collections import Counter
from collections.abc import Sequence

from pydantic.alias_generators import to_camel

from berth.replay.timed.figures import Run
from berth.replay.timed.history import LoggedJob, some_of
from berth_core.error_text import counted
from berth_core.model import CPU, PODS, Node
from berth_runtime.config.schema import Config

_HONOURED = {
    *("pools", "default_pool", "default_requests", "cluster_strategy"),
    *("nodes_to_sample_bp", "sampling_strategy", "commit_candidate_nodes"),
    *("plugins", "sampling_plugins", "binding_plugins", "plugins_config"),
}


def about_settings(config: Config) -> list[str]:
    keys = sorted(map(to_camel, config.model_fields_set - _HONOURED))
    plugins = config.for_pool(config.default_pool_name).plugins
    keys += (f"plugins.{to_camel(key)}" for key in ("sample_nodes", "reserve") if key in plugins.model_fields_set)
    notes = [f"a timed replay does not act on {', '.join(keys)}."] if keys else []
    if any(pool.preemption for pool in config.pools):
        notes.append("preemption has no effect, since it goes by shares, and a replay's users have none.")
    if len(config.pools) > 1:
        notes.append(f'every job goes to the default pool, "{config.default_pool_name}".')
    return notes


def about_refusals(refusals: Sequence[tuple[str, str]]) -> list[str]:
    """Each refusal is a job's name and the cause."""
    if not refusals:
        return []
    names = [name for name, _ in refusals]
    return [
        f"Berth would refuse {counted(len(names), 'job')}, which the figures leave out: {some_of(names)}. "
        f"For the first, {refusals[0][1]}."
    ]


def about_unplaced(jobs: Sequence[LoggedJob], nodes: Sequence[Node]) -> list[str]:
    if not jobs:
        return []
    note = (
        f"even the empty fleet has no room for {counted(len(jobs), 'job')}, which the figures leave out: "
        f"{some_of([job.name for job in jobs])}."
    )
    cpus = [node.capacity.get(CPU, 0) for node in nodes]
    largest, total = max(cpus), sum(cpus)
    if any(largest < job.needs.cpu_milli <= total for job in jobs):
        note += " Only a gang spans nodes: use --gangs with a .swf log, or the column members in CSV."
    return [note]


def about_pod_slots(runs: Sequence[Run], nodes: Sequence[Node]) -> list[str]:
    """One node that stands for a whole machine may run out of slots long before it runs out of CPUs."""
    capacities = {node.name: node.capacity for node in nodes}
    pods, cpus = Counter[str](), Counter[str]()
    events = [(time, sign, run) for run in runs for time, sign in ((run.start, 1), (run.end, -1))]
    for _, sign, run in sorted(events, key=lambda event: event[:2]):
        for _, node in run.places:
            pods[node] += sign
            cpus[node] += sign * run.requests.get(CPU, 0)
            if sign > 0 and pods[node] == capacities[node][PODS] and cpus[node] < capacities[node].get(CPU, 0):
                return [
                    f"the node {node} used all its {pods[node]:,} pod slots while it had CPUs free. "
                    "To let it run more jobs at once, give it more in the column pods of --nodes."
                ]
    return []
