"""The Status service, which every process has."""

from importlib.metadata import version

from berth_api.v1.status_pb2 import GetStatusRequest, GetStatusResponse, ServiceStatus
from berth_runtime.service import Service


def status_of(service: Service) -> ServiceStatus:
    return ServiceStatus(
        service=service.name,
        cluster=service.cluster,
        address=service.listen,
        version=version("berth-scheduler"),
        counters=service.counters,
    )


class StatusServicer:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def GetStatus(self, request: GetStatusRequest, context: object) -> GetStatusResponse:
        return GetStatusResponse(status=status_of(self._service))
