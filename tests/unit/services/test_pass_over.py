import asyncio

import pytest

from berth_agent.cluster import Cluster
from berth_runtime.config.schema import KubernetesCluster
from tests.support.core import make_shape


class SteppedLoop(asyncio.SelectorEventLoop):
    now = 0.0

    def time(self):
        return self.now


@pytest.mark.parametrize(("still_trying", "remembered"), [({7}, ["abc", "abc", "abc"]), ({8}, ["c", "", ""])])
def test_failed_nodes_are_remembered_for_as_long_as_the_job_tries_others(still_trying, remembered):
    cluster, shape = Cluster(KubernetesCluster(name="lab", connector="kubernetes"), "main", 1), make_shape(cpu=1)

    async def scenario():
        for node in "abc":
            cluster.cache.add([node], [node], [shape])
            cluster.pass_over_for_run(node, node, 7, lambda: still_trying)
        seen = []
        for _ in remembered:
            asyncio.get_running_loop().now += 120
            await asyncio.sleep(0)
            await asyncio.sleep(0)
            seen.append("".join(sorted(cluster.cache.unbound.get(shape.rules, ()))))
        return seen

    with asyncio.Runner(loop_factory=SteppedLoop) as runner:
        assert runner.run(scenario()) == remembered
