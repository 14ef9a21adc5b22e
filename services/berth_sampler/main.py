from berth_api.v1.sampler_pb2_grpc import add_SamplerServiceServicer_to_server as register
from berth_api.v1.tunnel_pb2_grpc import add_RouteServiceServicer_to_server as register_routes
from berth_runtime.server.grpc_server import ServiceRegistration, serving
from berth_runtime.service import Service
from berth_sampler.agents import Agents
from berth_sampler.routes import RouteServicer
from berth_sampler.servicer import SamplerServicer


async def serve(service: Service) -> None:
    agents = Agents(service)
    registration = ServiceRegistration("SamplerService", register, SamplerServicer(service, agents))
    routes = ServiceRegistration("RouteService", register_routes, RouteServicer(service.agents))
    async with serving(service, [registration, routes], service.peers):
        await agents.watch()
