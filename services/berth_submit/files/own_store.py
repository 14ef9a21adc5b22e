"""Keeps Submit from using any store but the one that holds its ledger's files."""

import asyncio
import logging
import secrets
import time
from collections.abc import Iterable

from berth_core.errors import NotFoundError, RefusedError, UnavailableError
from berth_ledger.db.database import Ledger
from berth_ledger.files import marks
from berth_runtime.blobs.checks import check_place
from berth_runtime.blobs.interface import Blobs, StoreFullError
from berth_runtime.blobs.marks import LEDGER_KEY, key_of
from berth_runtime.config.store import StoreSettings
from berth_runtime.doctor.report import Check, bounded, fault, fine

log = logging.getLogger(__name__)

_TRUST_SECONDS = 2.0


class WrongStoreError(RefusedError, UnavailableError):
    """A user is refused at once. A node keeps its files and tries again, perhaps at another copy of Submit."""

    def __init__(self, message: str) -> None:
        super().__init__("WRONG_STORE", message)


class OwnStore:
    """Blobs that are refused unless the store and the ledger bear each other's marks. The first write makes those."""

    def __init__(self, blobs: Blobs, ledger: Ledger, settings: StoreSettings) -> None:
        self.place = blobs.place
        self._blobs = blobs
        self._ledger = ledger
        self._settings = settings
        self._trusted_until = 0.0
        self._looking = asyncio.Lock()

    async def put(self, key: str, data: bytes) -> None:
        await self.require()
        await self._blobs.put(key, data)

    async def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        await self.require()
        try:
            return await self._blobs.get(key, offset, length)
        except NotFoundError:
            await self._look()  # A store that has just gone must not be taken for one lost blob.
            raise

    async def delete(self, keys: Iterable[str]) -> None:
        if keys := list(keys):
            await self._look()  # The caller goes on to forget them.
            await self._blobs.delete(keys)

    async def require(self) -> None:
        """Call this also before acting on the ledger's word that the store has something."""
        if time.monotonic() < self._trusted_until:
            return
        async with self._looking:
            if time.monotonic() >= self._trusted_until:
                await self._look(marking=True)

    async def check(self) -> list[Check]:
        async def find() -> list[Check]:
            try:
                store_id = await self._look()
            except StoreFullError as error:
                return [fault("store", str(error))]
            whose = f"is this ledger's, {store_id}" if store_id else "has not been used yet"
            return [fine("store", f"{self.place} {whose}"), *await check_place(self._blobs, self._settings)]

        return await bounded("store", find(), "Check its disk, or its server and the network.")

    async def _look(self, *, marking: bool = False) -> str:
        began = time.monotonic()
        try:
            store_id = await self._verified(marking)
        except WrongStoreError:
            self._trusted_until = 0.0
            raise
        if store_id:
            self._trusted_until = began + _TRUST_SECONDS
        return store_id

    async def _verified(self, marking: bool) -> str:
        mark = await self._ledger.read_at_once(marks.read)  # In no user's turn, since all wait for this.
        if await self._read(LEDGER_KEY) not in (None, mark.ledger_id):
            raise WrongStoreError(
                f"the store {self.place} holds the files of another ledger, and is left alone. An administrator must "
                "give this ledger a store of its own, or empty that one if the other ledger is gone for good"
            )
        if mark.store_id == self._settings.replaces or (marking and not mark.store_id):
            old_id, new_id = mark.store_id, f"store-{secrets.token_hex(8)}"
            await self._blobs.put(LEDGER_KEY, f"{mark.ledger_id}\n".encode())
            await self._blobs.put(key_of(new_id), b"Berth knows this store by this file's name.\n")
            mark = await self._ledger.write(marks.replace, old_id, new_id, self.place)
            if old_id and mark.store_id == new_id:
                log.warning("%s takes the place of the store %s, as store.replaces says", self.place, old_id)
        if mark.store_id and await self._read(key_of(mark.store_id)) is None:
            cause = "it was emptied, or is not shared by every Submit"
            raise WrongStoreError(
                f"the store {self.place} is not the one that holds this ledger's files: "
                f"{cause if mark.place == self.place else f'those were stored in {mark.place}'}. An administrator must "
                f'give every Submit that store or a copy, or give its files up with "replaces: {mark.store_id}" '
                'under "store" in the configuration'
            )
        return mark.store_id

    async def _read(self, key: str) -> str | None:
        try:
            return (await self._blobs.get(key, 0, 1000)).decode(errors="replace").strip()
        except NotFoundError:
            return None
