"""Keeps a job in its pool, and on nodes that can run its kind of work."""

from collections.abc import Iterable

from berth_core.framework.interface import Filter, Rejection
from berth_core.framework.node_table import Mask, Nodes
from berth_core.model import POOL_LABEL, Ability, Shape

NO_GPU_SHARES = "do not share GPUs"
_LACKS = {
    Ability.PROCESSES: ("do not run plain processes", "Give the job an image, or add a cluster that runs processes."),
    Ability.CONTAINERS: ("do not run containers", "Remove the job's image, or add a cluster that runs containers."),
    Ability.POD_FEATURES: (
        "do not support Pod features such as volumes and sidecars",
        "Remove those fields from the job, or add a Kubernetes cluster.",
    ),
    Ability.HOST_ACCESS: (
        "do not allow pods access to the host",
        "Remove the job's privileges and host paths, or ask the operator to set allowHostAccess.",
    ),
    Ability.FILES: (
        "do not carry uploads, results and checkpoints",
        "Upgrade their workers, or ask the operator what their cluster lacks, which berth doctor says.",
    ),
    Ability.INTERACTIVE: (
        "do not run interactive jobs",
        "Upgrade their workers and agent, or ask the operator to set allowExec on their cluster.",
    ),
    Ability.GPU_SHARES: (
        NO_GPU_SHARES,
        "Ask for a whole GPU, or ask the operator to set gpuShareNamespace on a Kubernetes cluster, "
        "to upgrade an older agent and its workers, or to start an MPS daemon that is missing.",
    ),
    Ability.UNKNOWN_FIELDS: (
        "do not take fields that Berth does not know",
        "Remove those fields from the job, or add a Kubernetes cluster.",
    ),
}
_OWNER_UNKNOWN = ("began to map users to Unix accounts after this job was submitted", "Submit the job again.")


class NodePool(Filter):
    static = True
    ignores_amounts = True

    def applies(self, shape: Shape, nodes: Nodes) -> bool:
        default = nodes.catalog.default_pool
        return any((pool or default) != shape.rules.pool for pool in nodes.label(POOL_LABEL).values)

    def filter(self, shape: Shape, nodes: Nodes) -> Iterable[Rejection]:
        wanted = shape.rules.pool
        yield Rejection(
            ~in_pool(wanted, nodes),
            f'are not in the pool "{wanted}"',
            f"Submit the job to another pool, or give a node the label {POOL_LABEL}={wanted}.",
        )


class NodeAbilities(Filter):
    static = True
    ignores_amounts = True

    def applies(self, shape: Shape, nodes: Nodes) -> bool:
        able = all(abilities.issuperset(shape.rules.needs) for abilities in nodes.attribute("abilities").values)
        return not able or any(users is not None for users in nodes.attribute("users").values)

    def filter(self, shape: Shape, nodes: Nodes) -> Iterable[Rejection]:
        column = nodes.attribute("abilities")
        for need in shape.rules.needs:
            yield Rejection(~column.map(frozenset([need]).issubset), *_LACKS[need])
        user = shape.rules.user
        yield Rejection(
            nodes.attribute("users").map(lambda users: users is not None and user not in users),
            *(_no_account(user) if user else _OWNER_UNKNOWN),
        )


def in_pool(pool: str, nodes: Nodes) -> Mask:
    return nodes.label(POOL_LABEL).map(lambda label: (label or nodes.catalog.default_pool) == pool)


def _no_account(user: str) -> tuple[str, str]:
    return f'have no Unix account for the user "{user}"', "Ask the operator to map this user to one."
