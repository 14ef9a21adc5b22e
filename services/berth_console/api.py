"""Berth's public API, as one caller."""

from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import grpc
from google.protobuf.message import Message

from berth._dialling import stub_type
from berth._retry import details_of
from berth_api.v1.fleet_pb2 import Cluster
from berth_api.v1.submit_pb2 import ListClustersRequest

_CALL_SECONDS = 30.0
_STATUS = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.OUT_OF_RANGE: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.PERMISSION_DENIED: 403,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.ALREADY_EXISTS: 409,
    grpc.StatusCode.FAILED_PRECONDITION: 409,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.CANCELLED: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 503,
}


class RefusalError(Exception):
    """What a page says in place of its content. `status` is HTTP's."""

    def __init__(self, status: int, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason


@dataclass(frozen=True)
class Api:
    """A request's type names its call, so `ListJobsRequest` goes to `ListJobs`. Failures raise RefusalError."""

    channel: grpc.aio.Channel
    token: str = field(repr=False)
    team: str = ""

    async def call(self, request: Message) -> Any:
        try:
            return await self._start(request, _CALL_SECONDS)
        except grpc.aio.AioRpcError as error:
            raise _refusal(error) from None

    async def pages(self, request: Any) -> AsyncIterator[Any]:
        while True:
            yield (page := await self.call(request))
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def clusters(self) -> list[Cluster]:
        return [cluster async for page in self.pages(ListClustersRequest()) for cluster in page.clusters]

    async def stream(self, request: Message) -> AsyncGenerator[Any, None]:
        call = self._start(request, None)
        try:
            async for response in call:
                yield response
        except grpc.aio.AioRpcError as error:
            raise _refusal(error) from None
        finally:
            call.cancel()

    def _start(self, request: Message, timeout: float | None) -> Any:
        method = getattr(stub_type(request)(self.channel), request.DESCRIPTOR.name.removesuffix("Request"))
        team = [("berth-team", self.team)] if self.team else []
        return method(request, metadata=[("authorization", f"Bearer {self.token}"), *team], timeout=timeout)


def _refusal(error: grpc.aio.AioRpcError) -> RefusalError:
    status, (reason, _) = _STATUS.get(error.code(), 502), details_of(error)
    message = "Berth does not answer" if status == 503 and not reason else error.details() or error.code().name
    return RefusalError(status, message, reason)
