import asyncio
from types import SimpleNamespace

import pytest

from berth_agent.cluster import Cluster
from berth_agent.runs import Runs
from berth_connectors.interface import FoundRun
from berth_core.errors import UnavailableError
from berth_core.model import EndReason, Phase, RunStatus, Shape
from berth_runtime.config.schema import LocalCluster


def test_each_recorded_run_is_forgotten_once_though_calls_are_joined_or_fail():
    forgotten, errors = [], [UnavailableError("the disk is full")]

    async def forget(uids):
        if errors:
            raise errors.pop()
        forgotten.extend(uids)

    async def scenario():
        cluster = Cluster(LocalCluster(name="here", connector="local"), "default", 1)
        runs = Runs(cluster, SimpleNamespace(forget=forget), 60)
        ended = RunStatus(Phase.ENDED, EndReason.COMPLETED)
        runs.runs_found([FoundRun(uid, 1, "node", Shape(()), ended) for uid in "abcd"])
        with pytest.raises(UnavailableError):
            await runs.forget(["a"])
        await asyncio.gather(runs.forget(["b"]), runs.forget(["c", "b"]), runs.forget(["d", "unknown"]))
        assert (sorted(forgotten), runs.holds_any()) == (list("abcd"), False)

    asyncio.run(scenario())
