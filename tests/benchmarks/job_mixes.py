"""Job lists with other mixes than the trace's, drawn at random from its default list."""

import random
from collections import Counter
from itertools import accumulate
from typing import Literal, NamedTuple

from tests.support.placement_checker import Job, Node, whole_gpus

Order = Literal["first", "shuffled", "spread"]


class Mix(NamedTuple):
    """The shares are those by which the trace names its lists: `cpu200` has 20%, and `multigpu30` 30%."""

    seed: int
    # Where the CPU-only jobs and the added multi-GPU jobs go. With "first" and "spread", the others keep their order.
    order: Order
    cpu_only: float = 0.0  # Of the jobs. With 0, as in the default list.
    multi_gpu: float = 0.0  # Of the GPU time asked for. With 0, as in the default list.

    def __str__(self) -> str:
        shares = {"CPU-only": self.cpu_only, "multi-GPU": self.multi_gpu}
        parts = [f"{share:.0%} {kind}" for kind, share in shares.items() if share]
        return ", ".join([*parts, self.order, f"seed {self.seed}"])


def resample(rows: list[dict], mix: Mix) -> list[dict]:
    dice, kept, added = random.Random(mix.seed), rows, []
    if mix.multi_gpu:
        large = [row for row in rows if whole_gpus(row) > 1]
        of_large, of_all = (sum(map(_gpu_milli, each)) for each in (large, rows))
        missing = (of_all - of_large) * mix.multi_gpu / (1 - mix.multi_gpu) - of_large
        added += dice.choices(large, k=round(missing / of_large * len(large)))
    if mix.cpu_only:
        kept = [row for row in rows if whole_gpus(row)]
        count = round((len(kept) + len(added)) * mix.cpu_only / (1 - mix.cpu_only))
        added += dice.choices([row for row in rows if not whole_gpus(row)], k=count)
    dice.shuffle(added)
    listed = added + kept
    if mix.order == "shuffled":
        dice.shuffle(listed)
    elif mix.order == "spread":
        turns = [iter(added)] * len(added) + [iter(kept)] * len(kept)
        dice.shuffle(turns)
        listed = [next(each) for each in turns]
    return [row | {"name": f"job-{number}"} for number, row in enumerate(listed)]


def up_to_full_demand(rows: list[dict], fleet_gpus: int) -> list[dict]:
    """Return the longest prefix that asks for no more GPUs than the fleet has."""
    demands = accumulate(map(whole_gpus, rows))
    return [row for row, demand in zip(rows, demands, strict=True) if demand <= fleet_gpus]


def _gpu_milli(row: dict) -> int:
    return int(row["num_gpu"]) * int(row["gpu_milli"])


def most_gpus_possible(nodes: list[Node], jobs: list[Job]) -> int:
    """Return a bound on the GPUs that any scheduler could allocate, even one that is shown the whole list.

    Take any size of job. The nodes hold only so many jobs with at least its GPUs and CPU, and the rest are left out.
    """
    sizes = Counter((gpus, cpu) for cpu, _, gpus, _ in (job.needs for job in jobs) if gpus)
    kinds = Counter((gpus, cpu) for cpu, _, gpus, _ in (node.capacity for node in nodes))
    lost = 0
    for gpus, cpu in sizes:
        wanted = sum(count for size, count in sizes.items() if size[0] >= gpus and size[1] >= cpu)
        slots = sum(count * min(kind[0] // gpus, kind[1] // cpu if cpu else wanted) for kind, count in kinds.items())
        lost = max(lost, gpus * (wanted - slots))
    return sum(gpus * count for (gpus, _), count in sizes.items()) - lost
