from berth_api.v1.sampler_pb2_grpc import add_SamplerServiceServicer_to_server as register
from berth_runtime.server.grpc_server import ServiceRegistration, serving
from berth_runtime.service import Service
from berth_sampler.agents import Agents
from berth_sampler.servicer import SamplerServicer


async def serve(service: Service) -> None:
    agents = Agents(service)
    registration = ServiceRegistration("SamplerService", register, SamplerServicer(service, agents))
    async with serving(service, [registration], service.peers):
        await agents.watch()
