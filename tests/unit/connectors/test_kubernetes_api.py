"""When a request whose time to be sent has passed still goes to the API server."""

import ssl
import time
from contextlib import suppress

import pytest
import uvloop
from aiohttp import test_utils, web

from berth_connectors.kubernetes.client import api as api_module
from berth_connectors.kubernetes.client.api import Api, NotSentError
from berth_connectors.kubernetes.client.credentials import Credentials

HOUR = 3600


@pytest.mark.parametrize(
    ("status", "prompt_seconds", "late_by", "is_sent"),
    [
        pytest.param(201, HOUR, 1, True, id="a prompt server"),
        pytest.param(201, HOUR, 2 * HOUR, False, id="past the grace"),
        pytest.param(201, 0, 1, False, id="a slow server"),
        pytest.param(500, HOUR, 1, False, id="a failing server"),
    ],
)
def test_a_late_request_goes_only_to_a_server_that_keeps_up(monkeypatch, status, prompt_seconds, late_by, is_sent):
    monkeypatch.setattr(api_module, "_PROMPT_SECONDS", prompt_seconds)
    monkeypatch.setattr(api_module, "_GRACE_SECONDS", HOUR)
    monkeypatch.setattr(api_module, "_REQUESTS_IN_FLIGHT", 1)  # So that a turn which is not given back shows.
    seen = []

    async def answer(request):
        seen.append(request.path)
        return web.Response(status=status)

    async def scenario():
        async with test_utils.RawTestServer(answer, host="127.0.0.1") as server:
            address = f"http://127.0.0.1:{server.port}"
            api = Api(Credentials(address, "", ssl.create_default_context(), b"", None, None, "", 0), None)
            try:
                await api.call("POST", "/first", send_by=time.monotonic() + HOUR)
                with suppress(NotSentError):
                    await api.call("POST", "/late", send_by=time.monotonic() - late_by)
                await api.call("POST", "/last", send_by=time.monotonic() + HOUR)
            finally:
                await api.close()

    uvloop.run(scenario())
    assert seen == (["/first", "/late", "/last"] if is_sent else ["/first", "/last"])


def test_the_clusters_time_is_that_of_the_servers_latest_reply():
    async def answer(_):
        return web.Response(headers={"Date": "Thu, 01 Jan 1970 01:00:00 GMT"})

    async def scenario():
        async with test_utils.RawTestServer(answer, host="127.0.0.1") as server:
            address = f"http://127.0.0.1:{server.port}"
            api = Api(Credentials(address, "", ssl.create_default_context(), b"", None, None, "", 0), None)
            await api.call("GET", "/version")
            await api.close()
            return api.cluster_time()

    assert HOUR <= uvloop.run(scenario()) < 2 * HOUR
