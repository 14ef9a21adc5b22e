"""Asks the cluster's admission about shapes that have no room, at a pace that an API server does not feel."""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Iterable

from berth_connectors.kubernetes.pods.admission import Admission, Evidence
from berth_connectors.kubernetes.pods.creation import Creator
from berth_connectors.kubernetes.pods.stand_in import stand_in, with_own_rules
from berth_core.model import Ability, Shape
from berth_runtime.tasks import Background

_AT_ONCE = 4
_PAUSE_SECONDS = 0.1
_SHAPES_QUEUED = 8192


class Previewer:
    def __init__(
        self, admission: Admission, creator: Creator, abilities: frozenset[Ability], background: Background
    ) -> None:
        self._admission = admission
        self._creator = creator
        self._abilities = abilities
        self._background = background
        self._queue: OrderedDict[Shape, None] = OrderedDict()
        self._answered: dict[Shape, asyncio.Event] = {}  # Of those that are queued or being asked about.
        self._behind_taints: set[Shape] = set()
        self._workers = 0

    def is_in_doubt(self, shape: Shape) -> bool:
        mapped = self._mapped(shape)
        return mapped is not None and self._admission.evidence(mapped) in (None, Evidence.STAND_IN)

    def look_into(self, shape: Shape, *, behind_taints: bool) -> None:
        if (mapped := self._mapped(shape)) is None:
            return
        evidence = self._admission.evidence(mapped)
        if evidence is Evidence.STAND_IN and behind_taints:
            self._admission.open_trial(mapped)
        elif evidence is None and self._enqueue(mapped) and behind_taints:
            self._behind_taints.add(mapped)

    async def preview(self, shapes: Iterable[Shape], seconds: float) -> set[Shape]:
        unknown = {
            shape: mapped
            for shape in shapes
            if (mapped := self._mapped(shape)) and not self._admission.evidence(mapped)
        }
        answers = [answered for mapped in unknown.values() if (answered := self._enqueue(mapped))]
        for mapped in reversed(unknown.values()):
            if mapped in self._queue:  # Somebody waits for these.
                self._queue.move_to_end(mapped, last=False)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                for answered in answers:
                    await answered.wait()
        return {shape for shape, mapped in unknown.items() if not self._admission.evidence(mapped)}

    def _mapped(self, shape: Shape) -> Shape | None:
        """None for a shape that no admission could bring here."""
        mapped = self._admission.mapped(shape)
        return mapped if isinstance(mapped, Shape) and self._abilities.issuperset(shape.rules.needs) else None

    def _enqueue(self, mapped: Shape) -> asyncio.Event | None:
        """A shape that the queue has no room for comes again, when what is known of the others lapses."""
        if mapped not in self._answered and len(self._queue) < _SHAPES_QUEUED:
            self._answered[mapped], self._queue[mapped] = asyncio.Event(), None
            if self._workers < _AT_ONCE:
                self._workers += 1
                self._background.start(self._work())
        return self._answered.get(mapped)

    async def _work(self) -> None:
        try:
            while self._queue:
                await self._ask(self._queue.popitem(last=False)[0])
                await asyncio.sleep(_PAUSE_SECONDS)
        finally:
            self._workers -= 1

    async def _ask(self, mapped: Shape) -> None:
        previewed = None
        try:
            previewed = await self._creator.dry_run(stand_in(mapped))
        finally:
            # That a stand-in is denied says nothing about a job's own pod.
            self._admission.note_preview(mapped, with_own_rules(previewed, mapped) if previewed else mapped)
            self._answered.pop(mapped).set()
            if mapped in self._behind_taints:
                self._behind_taints.remove(mapped)
                self._admission.tell()
