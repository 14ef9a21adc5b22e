"""Tells one Kubernetes cluster from another, also while its API server is down."""

import asyncio
import time
from pathlib import Path

from berth_connectors.durable import write_atomically
from berth_connectors.kubernetes.cache.namespaces import decode_namespace
from berth_connectors.kubernetes.client.api import Api, DeniedError
from berth_connectors.kubernetes.client.informer import list_all
from berth_core.errors import UnavailableError

_ASK_SECONDS = 5.0
_FIRST_CONTACT_SECONDS = 10.0
_RETRY_SECONDS = 0.5


class Identity:
    """A cluster is known by the UID of kube-system, which cannot be deleted."""

    def __init__(self, api: Api, folder: Path) -> None:
        self._api = api
        self._path = folder / "cluster-id"

    def remembered(self) -> str:
        return self._path.read_text().strip() if self._path.exists() else ""

    async def ask(self) -> str:
        try:
            async with asyncio.timeout(_ASK_SECONDS):
                found, _ = await list_all(self._api, "/api/v1/namespaces", fieldSelector="metadata.name=kube-system")
        except TimeoutError:
            raise UnavailableError("its API server does not answer in time") from None
        if not found:
            raise UnavailableError("its API server has no kube-system namespace yet")
        uid = decode_namespace(found[0]).metadata.uid
        if uid != self.remembered():
            await asyncio.to_thread(write_atomically, self._path, f"{uid}\n".encode())
        return uid

    async def ask_patiently(self) -> str:
        deadline = time.monotonic() + _FIRST_CONTACT_SECONDS
        while True:
            try:
                return await self.ask()
            except UnavailableError as error:
                if isinstance(error, DeniedError) or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)
