import asyncio
import contextlib

import pytest

from berth_runtime.config.loader import load_config
from berth_runtime.rpc import discovery
from berth_runtime.rpc.agents import AgentChannels
from berth_runtime.rpc.channels import Channels


@pytest.fixture
def configure(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "_CHECK_SECONDS", 0.01)

    def write(**ports):
        path, draft = tmp_path / "berth.yaml", tmp_path / "draft"
        entries = (f"  {name}: {{address: '127.0.0.1:{port}'}}\n" for name, port in ports.items())
        draft.write_text("remoteClusters:\n" + "".join(entries))
        return draft.replace(path)

    return write


def test_work_on_a_cluster_starts_afresh_when_its_agent_moves_and_ends_when_it_is_removed(configure):
    async def scenario():
        path, channels, steps = configure(east=1, west=2), Channels("token"), asyncio.Queue()
        found = discovery.Discovery(load_config(path), path)
        agents = AgentChannels(channels, found)

        async def work(cluster, channel):
            steps.put_nowait(("start", cluster, channel))
            try:
                await asyncio.Event().wait()
            finally:
                steps.put_nowait(("end", cluster, channel))

        async def next_steps(count):
            return {await steps.get() for _ in range(count)}

        running = asyncio.gather(found.run(), agents.for_each(work))
        east, west = agents.channel("east"), agents.channel("west")
        assert await next_steps(2) == {("start", "east", east), ("start", "west", west)}

        configure(east=3)
        moved = channels.to("127.0.0.1:3")
        assert await next_steps(3) == {("end", "east", east), ("end", "west", west), ("start", "east", moved)}
        assert (set(agents.clusters), agents.channel("east"), agents.channel("west")) == ({"east"}, moved, None)

        running.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await running
        await channels.close()

    asyncio.run(scenario())
