"""Follows one kind of object by list and watch."""

import asyncio
import logging
import random
from collections.abc import Callable, Sequence
from typing import Protocol
from urllib.parse import urlencode

import msgspec

from berth_connectors.kubernetes.client.api import Api, DeniedError, Reply
from berth_core.errors import UnavailableError
from berth_runtime.tasks import until_first_ends

log = logging.getLogger(__name__)

_PAGE_SIZE = 1000
_PAGE_SECONDS = 60.0
# The server ends each watch this soon, so a longer silence gives a dead connection away.
_WATCH_SECONDS, _SILENCE_SECONDS = 20, 30.0
# A server says that a version is too old only after it has accepted the watch.
_CATCH_UP_SECONDS = 0.5
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 3.0
_DENIED_SECONDS = 30.0


class _TooOldError(UnavailableError):
    """No watch can go on from this version."""


class Mirror(Protocol):
    async def replace(self, objects: Sequence[msgspec.Raw]) -> None:
        """These were all the objects a moment ago."""

    def apply(self, changes: Sequence[tuple[msgspec.Raw, bool]]) -> None:
        """Each of these objects has changed, or with True has been deleted."""


class _Metadata(msgspec.Struct, rename={"version": "resourceVersion", "next_page": "continue"}):
    version: str = ""
    next_page: str = ""


class _Page(msgspec.Struct):
    metadata: _Metadata
    items: list[msgspec.Raw] | None = None


class _Versioned(msgspec.Struct):
    metadata: _Metadata


class _Event(msgspec.Struct, gc=False):
    type: str
    object: msgspec.Raw


_decode_event = msgspec.json.Decoder(_Event).decode


async def list_all(api: Api, path: str, **query: str) -> tuple[list[msgspec.Raw], str]:
    """Return the objects and their version, as a consistent read sees them."""
    objects: list[msgspec.Raw] = []
    query["limit"] = str(_PAGE_SIZE)
    while True:
        reply = await api.call("GET", f"{path}?{urlencode(query)}", seconds=_PAGE_SECONDS)
        if not reply.ok:
            raise reply.error()
        try:
            page = msgspec.json.decode(reply.body, type=_Page)
        except msgspec.DecodeError:
            raise UnavailableError("its server does not answer as Kubernetes does") from None
        objects += page.items or ()
        if not page.metadata.next_page:
            return objects, page.metadata.version
        query["continue"] = page.metadata.next_page


class Informer:
    """An `optional` kind that the agent may not read counts as having no objects.

    A list takes all the objects. Each of the field `selectors` then gets a watch, so no object may ever meet two.
    """

    def __init__(
        self,
        api: Api,
        kind: str,
        mirror: Mirror,
        on_problem_changed: Callable[[], None],
        *,
        optional: bool = False,
        selectors: Sequence[str] = ("",),
    ) -> None:
        self._selectors = selectors
        self._optional = optional
        self.problem = f"its {kind} have not been listed yet"
        self._api = api
        self._kind = kind
        self._mirror = mirror
        self._on_problem_changed = on_problem_changed
        self._versions: dict[str, str] = {}  # By selector. Empty while a list is needed.
        self._behind: set[str] = set()  # The selectors whose watches have not caught up.

    async def list(self) -> None:
        try:
            objects, version = await list_all(self._api, f"/api/v1/{self._kind}")
        except DeniedError:
            if not self._optional:
                raise
            objects, version = [], ""
        await self._mirror.replace(objects)
        self._versions = dict.fromkeys(self._selectors, version) if version else {}

    async def follow(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            try:
                if not self._versions:
                    await self.list()
                await (self._watch_all() if self._versions else self._do_without())
            except UnavailableError as error:
                if self._optional and isinstance(error, DeniedError):
                    await self._do_without()
                    continue
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS) if self.problem else _FIRST_PAUSE_SECONDS
                self._set_problem(str(error))
                await asyncio.sleep(random.uniform(pause / 2, pause))
            except Exception:
                log.exception("following the cluster's %s failed; listing them again", self._kind)
                self._versions = {}
                self._set_problem(f"its {self._kind} cannot be read; see the agent's log")
                await asyncio.sleep(_LONGEST_PAUSE_SECONDS)

    async def _do_without(self) -> None:
        self._versions = {}
        self._set_problem("")
        await asyncio.sleep(_DENIED_SECONDS)

    async def _watch_all(self) -> None:
        async def keep_watching(selector: str) -> None:
            while True:
                await self._watch(selector)

        self._behind = set(self._selectors)
        try:
            await until_first_ends(*map(keep_watching, self._selectors))
        except _TooOldError:
            self._versions = {}
            raise

    async def _watch(self, selector: str) -> None:
        version = self._versions[selector]
        query = {"resourceVersion": version, "timeoutSeconds": _WATCH_SECONDS, "fieldSelector": selector}
        path = f"/api/v1/{self._kind}?watch=true&allowWatchBookmarks=true&{urlencode(query)}"
        async with self._api.stream(path, _SILENCE_SECONDS) as response:
            if response.status != 200:
                raise self._failure(Reply(response.status, await response.read()))
            caught_up = asyncio.get_running_loop().call_later(_CATCH_UP_SECONDS, self._catch_up, selector)
            try:
                unfinished = b""
                async for data in response.content.iter_any():
                    *lines, unfinished = (unfinished + data).split(b"\n")
                    self._take(selector, [_decode_event(line) for line in lines if line])
            finally:
                caught_up.cancel()
        await asyncio.sleep(_FIRST_PAUSE_SECONDS / 2)  # A server that is shutting down ends every watch at once.

    def _catch_up(self, selector: str) -> None:
        self._behind.discard(selector)
        if not self._behind:
            self._set_problem("")

    def _take(self, selector: str, events: Sequence[_Event]) -> None:
        if not events:
            return
        self._mirror.apply(
            [(event.object, event.type == "DELETED") for event in events if event.type not in ("BOOKMARK", "ERROR")]
        )
        if newest := next((event for event in reversed(events) if event.type != "ERROR"), None):
            self._versions[selector] = msgspec.json.decode(newest.object, type=_Versioned).metadata.version
        if failed := next((event for event in events if event.type == "ERROR"), None):
            raise self._failure(Reply(msgspec.json.decode(failed.object).get("code", 500), bytes(failed.object)))

    def _failure(self, reply: Reply) -> UnavailableError:
        # A version from the future means that the cluster's store was restored from a backup.
        if reply.status == 410 or "Too large resource version" in reply.message:
            return _TooOldError(f"its agent fell behind, and is listing the {self._kind} again")
        return reply.error()

    def _set_problem(self, problem: str) -> None:
        if problem != self.problem:
            self.problem = problem
            self._on_problem_changed()
