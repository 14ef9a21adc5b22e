"""How a service says no: a status code, a stable reason for programs and a sentence for people."""

import grpc

_MAX_MESSAGE_BYTES = 1500  # Trailers past 8 KB are refused at random, and the message travels twice, escaped.


class CallError(Exception):
    def __init__(self, code: grpc.StatusCode, reason: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.reason = reason
        self.retry_seconds: float | None = None

    def status(self) -> grpc.Status:
        from google.rpc import error_details_pb2, status_pb2
        from grpc_status import rpc_status

        encoded = str(self).encode(errors="replace")
        if len(encoded) > _MAX_MESSAGE_BYTES:  # The remedy is at the end, so cut the middle.
            encoded = encoded[: _MAX_MESSAGE_BYTES // 2] + b" ... " + encoded[-_MAX_MESSAGE_BYTES // 2 :]
        status = status_pb2.Status(code=self.code.value[0], message=encoded.decode(errors="ignore"))
        status.details.add().Pack(error_details_pb2.ErrorInfo(reason=self.reason, domain="berth"))
        if self.retry_seconds is not None:
            hint = error_details_pb2.RetryInfo()
            hint.retry_delay.FromNanoseconds(int(self.retry_seconds * 1e9))
            status.details.add().Pack(hint)
        converted: grpc.Status = rpc_status.to_status(status)
        return converted


class OverloadError(CallError):
    """Nothing was done, and the same call may succeed after a while."""

    def __init__(self, reason: str, message: str, retry_seconds: float) -> None:
        super().__init__(grpc.StatusCode.RESOURCE_EXHAUSTED, reason, message)
        self.retry_seconds = retry_seconds


def describe(error: BaseException) -> str:
    """Return one line on an error, for a log or for a user."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, grpc.aio.AioRpcError):
        details = error.details() or ""
        if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            return "no answer in time"
        return "no connection" if details.startswith("failed to connect") else details or error.code().name
    return str(error) or type(error).__name__
