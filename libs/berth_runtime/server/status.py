"""The Status service, which every process has."""

import time
from importlib.metadata import version

from berth_api.v1.status_pb2 import ExamineRequest, ExamineResponse, GetStatusRequest, GetStatusResponse, ServiceStatus
from berth_runtime.doctor.report import together
from berth_runtime.rpc.identity import require_admin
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

    async def Examine(self, request: ExamineRequest, context: object) -> ExamineResponse:
        if self._service.name == "submit":  # The others admit no user.
            require_admin("examine the mesh")
        checks = await together(examine() for examine in self._service.examiners)
        response = ExamineResponse(status=status_of(self._service), checks=checks)
        response.time.FromNanoseconds(int(time.time() * 1e9))
        return response
