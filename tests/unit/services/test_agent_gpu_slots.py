import asyncio
from types import SimpleNamespace

from berth_agent.cluster import Cluster
from berth_agent.runs import Runs
from berth_connectors.interface import FoundRun, Launch, Resident, RunTemplate
from berth_core.model import GPU, GPU_SHARE, NO_SLOT, EndReason, Phase, RunStatus
from berth_core.placement.pipeline import Pipeline
from berth_runtime.config.schema import LocalCluster
from tests.support.core import make_node, make_shape


def test_a_found_run_keeps_its_slot_through_changes_and_launches_get_theirs():
    slots = {}

    async def create(launches):
        slots.update((launch.key, launch.gpu_slot) for launch in launches)
        return [f"uid-{launch.key}" for launch in launches]

    async def scenario():
        cluster = Cluster(LocalCluster(name="here", connector="local"), "default", 1)
        runs = Runs(cluster, SimpleNamespace(create=create), 60)

        async def reserve(key, resource, amount):
            launches = [Launch(key, 2, key, "n", RunTemplate(make_shape(**{resource: amount}), b"", "ann"))]
            await runs.create(launches, runs.take_room(launches, {}, Pipeline(), has_hold=False))

        runs.nodes_changed([make_node("n", cpu=1, **{GPU: 2})])
        runs.runs_found([FoundRun("old", 1, "n", make_shape(**{GPU_SHARE: 600}), RunStatus(Phase.RUNNING), 11)])
        runs.residents_changed([Resident("old", "n", make_shape(cpu=1, **{GPU_SHARE: 600}))])
        await reserve("joins", GPU_SHARE, 400)
        await reserve("whole", GPU, 1)
        await reserve("too late", GPU_SHARE, 1)
        runs.runs_changed({"old": RunStatus(Phase.ENDED, EndReason.COMPLETED)})
        await reserve("not on a shared one", GPU, 1)
        await reserve("follows", GPU_SHARE, 600)
        totals = cluster.summary().cluster
        return dict(totals.capacity), {*totals.used, *totals.allocatable, *totals.largest_room}

    capacity, names = asyncio.run(scenario())
    assert slots == {"joins": 11, "whole": NO_SLOT, "follows": 11}
    assert capacity == {"cpu": 1, "memory": 0, "pods": 110, GPU: 2}
    assert names == {*capacity, GPU_SHARE}
