"""The Sampler has no ledger, so every Submit tells it the routes to joined clusters."""

import math
import time

from berth_api.v1.tunnel_pb2 import SetRoutesRequest, SetRoutesResponse
from berth_runtime.rpc.agents import AgentChannels

_TRUSTED_SECONDS = 5.0  # After this, an earlier time means that the ledger's clock was set back.


class RouteServicer:
    def __init__(self, agents: AgentChannels) -> None:
        self._agents = agents
        self._read_at = self._taken_at = -math.inf

    async def SetRoutes(self, request: SetRoutesRequest, context: object) -> SetRoutesResponse:
        if request.read_at >= self._read_at or time.monotonic() - self._taken_at > _TRUSTED_SECONDS:
            self._read_at, self._taken_at = request.read_at, time.monotonic()
            self._agents.set_routes(request.routes)
        return SetRoutesResponse()
