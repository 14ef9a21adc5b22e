import asyncio
import errno
from types import SimpleNamespace
from unittest.mock import AsyncMock

import grpc
import pytest

from berth_runtime.rpc.identity import Caller, one_token
from berth_runtime.server.interceptor import Interceptor


@pytest.mark.parametrize(
    ("number", "text"),
    [(errno.ENOSPC, "disk is full"), (errno.EDQUOT, "disk is full"), (errno.EIO, "a fault of its own")],
)
def test_a_caller_is_told_of_a_full_disk_with_the_code_of_any_fault(number, text):
    async def reserve(request, context):
        raise OSError(number, "private")

    async def call():
        interceptor = Interceptor(one_token("secret", Caller("service")), asyncio.Event())
        find = AsyncMock(return_value=grpc.unary_unary_rpc_method_handler(reserve))
        handler = await interceptor.intercept_service(find, SimpleNamespace(method="/Agent/Reserve"))
        await handler.unary_unary(None, context)

    metadata = [("authorization", "Bearer secret")]
    context = SimpleNamespace(invocation_metadata=lambda: metadata, done=lambda: False, abort=AsyncMock())
    asyncio.run(call())
    code, message, _ = context.abort.call_args.args
    assert code is grpc.StatusCode.INTERNAL
    assert text in message
    assert "private" not in message
