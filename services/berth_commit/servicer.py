"""The Commit service's call."""

from collections.abc import AsyncIterator

from berth_api.v1.commit_pb2 import MultiBindRequest, MultiBindResponse
from berth_commit.agents import Agents
from berth_commit.multi_bind import MultiBind, Tools
from berth_ledger.db.database import Ledger
from berth_ledger.jobs.templates import TemplateCache
from berth_runtime.rpc.batch_streams import Outbox
from berth_runtime.server.grpc_server import Context
from berth_runtime.service import Service
from berth_runtime.tasks import Background, until_first_ends


class CommitServicer:
    def __init__(self, service: Service, ledger: Ledger, background: Background) -> None:
        self._tools = Tools(service, ledger, TemplateCache(), Agents(service), background)

    async def MultiBind(self, requests: AsyncIterator[MultiBindRequest], context: Context) -> None:
        await context.send_initial_metadata(())
        outbox = Outbox(MultiBindResponse)

        async def bind_each() -> None:
            async for request in requests:
                # A broken stream must not stop a batch between its phases.
                self._tools.background.start(MultiBind(self._tools, request, outbox).run())

        await until_first_ends(bind_each(), outbox.drain(context.write))
