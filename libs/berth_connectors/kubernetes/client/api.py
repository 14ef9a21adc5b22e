"""Raw JSON to and from the API server, over pooled connections."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

import aiohttp
import msgspec
from yarl import URL

from berth_connectors.kubernetes.client.credentials import Credentials
from berth_connectors.kubernetes.client.request_limiter import RequestLimiter
from berth_core.errors import InputError, UnavailableError

log = logging.getLogger(__name__)

JSON = "application/json"
MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
_REQUESTS_IN_FLIGHT = 48
_READ_SECONDS = 8.0
# A write may wait for an admission webhook, which by default has 10 s before it is ignored.
WRITE_SECONDS = 13.0
# While replies are this prompt, a request may go so long after its `send_by`. Turned back, it would only come again.
_PROMPT_SECONDS, _GRACE_SECONDS = 1.0, 7.0
_CONNECT_SECONDS = 5.0
_CLOSE_SECONDS = 1.0
_RELOAD_GAP_SECONDS = 1.0
_RELOAD_RETRY_SECONDS = 10.0
_LONGEST_PAUSE_SECONDS = 30.0
_TRANSPORT_ERRORS = (aiohttp.ClientError, OSError)  # TimeoutError is an OSError.


class DeniedError(UnavailableError):
    """The agent and the server do not trust each other enough. An operator must mend that."""


class NotSentError(UnavailableError):
    """The request's turn came too late, so the server never saw it."""


class NoAnswerError(UnavailableError):
    """The request's time ran out."""


class _Status(msgspec.Struct):
    message: str = ""


class Reply(NamedTuple):
    status: int
    body: bytes

    @property
    def ok(self) -> bool:
        return self.status < 300

    @property
    def message(self) -> str:
        try:
            words = msgspec.json.decode(self.body, type=_Status).message
        except msgspec.DecodeError:
            words = self.body.decode(errors="replace").strip()
        return words[:2000]

    def error(self) -> UnavailableError:
        if self.status == 401:
            return DeniedError("its API server does not accept the agent's credential; renew the kubeconfig")
        if self.status == 403:
            return DeniedError(f"its API server denies the agent ({self.message}); grant it the berth-agent roles")
        return UnavailableError(f"its API server answered {self.status} ({self.message[:200]})")


class Api:
    """Paths come with their query, already escaped. A request that gets no reply raises UnavailableError."""

    def __init__(self, credentials: Credentials, reload: Callable[[], Awaitable[Credentials]]) -> None:
        self._credentials = credentials
        self._reload = reload
        self._reloading: asyncio.Task[None] | None = None
        self._reloaded_at = time.monotonic()
        self._limiter = RequestLimiter(_REQUESTS_IN_FLIGHT)
        self._throttled_until = 0.0
        self._is_prompt = False  # By the latest request that had a `send_by`.
        self._date, self._dated_at = "", 0.0  # Of the latest reply.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=60),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=2**18,
            # Compression would cost the server more than it saves.
            headers={"Accept": f"{JSON}, */*", "Accept-Encoding": "identity", "User-Agent": "berth-agent"},
        )

    async def close(self) -> None:
        if self._reloading:
            self._reloading.cancel()
        await self._session.close()

    def cluster_time(self) -> float:
        """Return the time by the server's clock, which this machine's may differ from. It errs on the early side."""
        try:
            return parsedate_to_datetime(self._date).timestamp() + time.monotonic() - self._dated_at
        except ValueError:
            return time.time()

    async def keep_credentials_fresh(self) -> None:
        while True:
            if time.time() >= self._credentials.renew_at:
                await self._renew()
            await asyncio.sleep(_RELOAD_GAP_SECONDS)

    async def call(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        *,
        content_type: str = JSON,
        seconds: float | None = None,
        send_by: float | None = None,
    ) -> Reply:
        """With `send_by`, a monotonic time, it yields to all requests without one and may raise NotSentError."""
        await self._limiter.take(urgent=send_by is None)
        sent_at, grace = time.monotonic(), _GRACE_SECONDS if self._is_prompt else 0
        if send_by is not None and max(sent_at - grace, self._throttled_until) > send_by:
            self._limiter.give_back()
            raise NotSentError("its API server is busy")
        succeeded = False
        try:
            async with asyncio.timeout(seconds or (_READ_SECONDS if method == "GET" else WRITE_SECONDS)):
                response = await self._send(method, path, body, content_type)
                try:
                    reply = Reply(response.status, await response.read())
                    succeeded = reply.ok
                    return reply
                finally:
                    response.release()
        except _TRANSPORT_ERRORS as error:
            raise self._explain(error) from None
        finally:
            if send_by is not None:
                self._is_prompt = succeeded and time.monotonic() - sent_at < _PROMPT_SECONDS
            self._limiter.give_back()

    @contextlib.asynccontextmanager
    async def stream(self, path: str, silence_seconds: float | None) -> AsyncIterator[aiohttp.ClientResponse]:
        """GET a long reply, which takes no turn."""
        timeout = aiohttp.ClientTimeout(connect=_CONNECT_SECONDS, sock_read=silence_seconds)
        try:
            async with await self._send("GET", path, None, JSON, timeout=timeout) as response:
                yield response
        except _TRANSPORT_ERRORS as error:
            raise self._explain(error) from None

    @contextlib.asynccontextmanager
    async def websocket(self, path: str, protocols: Sequence[str]) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        """It takes no turn. Errors of the body are the caller's own."""
        try:
            async with asyncio.timeout(WRITE_SECONDS):
                socket = await self._upgrade(path, protocols)
        except aiohttp.WSServerHandshakeError as error:
            reply = await self.call("GET", path)  # For the server's words, which the handshake does not keep.
            raise Reply(error.status, reply.body if reply.status == error.status else b"no WebSocket").error() from None
        except _TRANSPORT_ERRORS as error:
            raise self._explain(error) from None
        try:
            yield socket
        finally:
            with contextlib.suppress(*_TRANSPORT_ERRORS):
                await asyncio.wait_for(socket.close(), _CLOSE_SECONDS)

    async def _upgrade(self, path: str, protocols: Sequence[str]) -> Any:
        may_renew = True
        while True:
            credentials = self._credentials
            try:
                url = URL(credentials.server + path, encoded=True)
                return await self._session.ws_connect(url, protocols=protocols, **_route(credentials))
            except aiohttp.WSServerHandshakeError as error:
                if error.status != 401 or not may_renew:
                    raise
            may_renew = False
            await self._renew()

    async def _send(
        self, method: str, path: str, body: bytes | None, content_type: str, **options: Any
    ) -> aiohttp.ClientResponse:
        may_renew = True
        while True:
            if (pause := self._throttled_until - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            credentials = self._credentials
            response = await self._session.request(
                method,
                URL(credentials.server + path, encoded=True),
                data=body,
                allow_redirects=False,
                **_route(credentials, ("Content-Type", content_type)),
                **options,
            )
            self._date, self._dated_at = response.headers.get("Date", ""), time.monotonic()
            # A budget refuses an eviction with the same status, which must not hold up other requests.
            if response.status == 429 and b'"DisruptionBudget"' not in await response.read():
                asked = response.headers.get("Retry-After", "")
                pause = min(int(asked), _LONGEST_PAUSE_SECONDS) if asked.isdecimal() else 1.0
                self._throttled_until = max(self._throttled_until, time.monotonic() + pause)
            if response.status != 401 or not may_renew:
                return response
            response.release()
            may_renew = False
            if credentials is self._credentials:
                await self._renew()

    async def _renew(self) -> None:
        if self._reloading is None or self._reloading.done():
            self._reloading = asyncio.create_task(self._load_again())
        await asyncio.shield(self._reloading)

    async def _load_again(self) -> None:
        await asyncio.sleep(self._reloaded_at + _RELOAD_GAP_SECONDS - time.monotonic())
        old = self._credentials
        try:
            new = await self._reload()
            if new.server != old.server:  # In another cluster, every run would seem gone.
                raise InputError("the kubeconfig now leads to another server; set context, or restart the agent")
            self._credentials = new._replace(tls=old.tls) if new.tls_digest == old.tls_digest else new
        except InputError as error:
            log.warning("keeping the old credential: %s", error)
            self._credentials = old._replace(renew_at=time.time() + _RELOAD_RETRY_SECONDS)
        self._reloaded_at = time.monotonic()

    def _explain(self, error: Exception) -> UnavailableError:
        server = f"its API server at {URL(self._credentials.server).with_user(None)}"
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            return DeniedError(f"the certificate of {server} is not trusted; check the kubeconfig's authority")
        if isinstance(error, TimeoutError):
            return NoAnswerError(f"{server} does not answer in time")
        if isinstance(error, aiohttp.ClientHttpProxyError):
            return UnavailableError(f"the proxy to {server} answered {error.status}")
        if isinstance(error, aiohttp.ClientProxyConnectionError):
            return UnavailableError(f"the proxy {error.host}:{error.port} to {server} cannot be reached")
        if isinstance(error, aiohttp.ClientConnectorError):
            return UnavailableError(f"{server} cannot be reached")
        # Not the error's own text, which can hold the request's headers.
        return UnavailableError(f"the connection to {server} broke ({type(error).__name__})")


def _route(credentials: Credentials, *headers: tuple[str, str]) -> dict[str, Any]:
    authorization = [("Authorization", credentials.authorization)] if credentials.authorization else []
    return {
        "headers": [*headers, *credentials.impersonation, *authorization],
        "ssl": credentials.tls,
        "server_hostname": credentials.server_name,
        "proxy": credentials.proxy,
    }
