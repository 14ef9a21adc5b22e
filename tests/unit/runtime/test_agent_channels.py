import asyncio
import contextlib

import grpc
import pytest

from berth_api.v1.status_pb2 import GetStatusRequest
from berth_api.v1.status_pb2_grpc import StatusServiceStub
from berth_api.v1.tunnel_pb2 import Route
from berth_runtime.config.loader import load_config
from berth_runtime.rpc import discovery
from berth_runtime.rpc.agents import AgentChannels
from berth_runtime.rpc.channels import Channels
from berth_submit.tunnels.gateway import Gateway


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


def test_a_joined_cluster_keeps_its_channel_wherever_its_lane_ends_and_a_configured_name_wins(configure):
    async def scenario():
        path, channels = configure(east=1), Channels("token")
        agents = AgentChannels(channels, discovery.Discovery(load_config(path), path))
        agents.set_routes([Route(cluster="east"), Route(cluster="edge")])
        edge = agents.channel("edge")
        assert (set(agents.clusters), agents.channel("east")) == ({"east", "edge"}, channels.to("127.0.0.1:1"))

        gateway = Gateway("127.0.0.1:0", discovery.Members())
        for address in ("", await gateway.open()):  # No lane, and then one that the gateway has lost.
            agents.set_routes([Route(cluster="edge", gateway=address, issuers=b"unused")])
            assert agents.channel("edge") is edge
            with pytest.raises(grpc.aio.AioRpcError) as caught:
                await StatusServiceStub(edge).GetStatus(GetStatusRequest(), timeout=60)
            assert caught.value.details() == "its agent is not connected"

        agents.set_routes([])
        assert agents.channel("edge") is None
        gateway.close()
        await channels.close()

    asyncio.run(scenario())
