import asyncio

from berth_api.v1.decision_pb2_grpc import add_DecisionServiceServicer_to_server as register
from berth_decision.servicer import DecisionServicer
from berth_runtime.server.grpc_server import ServiceRegistration, serving
from berth_runtime.service import Service


async def serve(service: Service) -> None:
    registration = ServiceRegistration("DecisionService", register, DecisionServicer(service))
    async with serving(service, [registration], service.peers):
        await asyncio.Event().wait()
