"""The Commit service's call."""

from collections.abc import AsyncIterator

from berth_api.v1.cluster_agent_pb2_grpc import ClusterAgentServiceStub
from berth_api.v1.commit_pb2 import MultiBindRequest, MultiBindResponse
from berth_commit.multi_bind import MultiBind, Tools
from berth_ledger.database import Ledger
from berth_ledger.templates import TemplateCache
from berth_runtime.server import Context
from berth_runtime.service import Service
from berth_runtime.streams import Outbox
from berth_runtime.tasks import Background, until_first_ends


class CommitServicer:
    def __init__(self, service: Service, ledger: Ledger, background: Background) -> None:
        addresses = service.config.agent_addresses
        agents = {name: ClusterAgentServiceStub(service.channels.to(address)) for name, address in addresses.items()}
        timeout = service.config.agent_timeout_seconds
        self._tools = Tools(ledger, TemplateCache(), agents, timeout, service.tracer, background)

    async def MultiBind(self, requests: AsyncIterator[MultiBindRequest], context: Context) -> None:
        await context.send_initial_metadata(())
        news = Outbox(MultiBindResponse)

        async def bind_each() -> None:
            async for request in requests:
                # A broken stream must not stop a batch between its phases.
                self._tools.background.start(MultiBind(self._tools, request, news).run())

        await until_first_ends(bind_each(), news.drain(context.write))
