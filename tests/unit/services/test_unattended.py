"""An agent stops an interactive run that no client attends."""

import asyncio

from berth_agent import execs
from berth_agent.cluster import Cluster
from berth_agent.runs import Runs
from berth_connectors.exec.interactive import with_stand_in
from berth_connectors.interface import Launch, RunTemplate
from berth_connectors.local.connector import LocalConnector
from berth_core.model import Ability, EndReason, Phase, Rules, Shape
from berth_runtime.config.schema import LocalCluster
from berth_runtime.tasks import Background
from tests.support.connector_contract import until


def test_a_run_whose_client_never_comes_is_stopped_with_a_cause_also_by_a_later_agent(tmp_path, monkeypatch):
    monkeypatch.setattr(execs, "PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(execs, "_ROUND_SECONDS", 0.05)
    settings = LocalCluster(name="here", connector="local")
    pod = with_stand_in(b'{"spec": {"containers": [{"command": ["touch", "%s/begun"]}]}}' % bytes(tmp_path))
    shape = Shape((("pods", 1),), Rules(needs=(Ability.INTERACTIVE, Ability.PROCESSES)))

    async def agent():
        connector = LocalConnector(settings, tmp_path)
        await connector.open(runs := Runs(Cluster(settings, "default", 1), connector, 60))
        return connector, runs

    async def main():
        connector, runs = await agent()
        node = connector._node.name
        await connector.start(await connector.create([Launch("one", 1, "sh", node, RunTemplate(shape, pod, "ann"))]))
        await connector.close()
        connector, runs = await agent()
        background = Background()
        background.start(execs.ExecServicer(settings, runs, connector, background).stop_unattended())
        await until(lambda: runs.phase_of("one") is Phase.ENDED)
        await background.finish(0)
        await connector.close()
        return runs.started()[0].status

    status = asyncio.run(main())
    assert status.reason is EndReason.CANCELLED
    assert status.message == "the interactive job was stopped, as it had no client for 0.1 s"
    assert not (tmp_path / "begun").exists()
