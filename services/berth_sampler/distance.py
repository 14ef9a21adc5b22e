"""Measures how far away each cluster is, and says which are far."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping

from berth_core.model import Rules
from berth_core.syntax.edge_labels import TARGET_LOCATION

_KEPT_TRIPS, _FEWEST_TRIPS = 8, 5
_MARGIN_SECONDS = 0.025  # About what placing a job takes anyway.
_FIRST_PAUSE, _DOUBTFUL_PAUSE, _LONGEST_PAUSE = 0.05, 1.0, 30.0


class Distance:
    """The least of the latest round trips. A busy CPU lengthens some of them, but only distance lengthens all."""

    def __init__(self) -> None:
        self.seconds: float | None = None  # Until there are enough.
        self._trips: deque[float] = deque(maxlen=_KEPT_TRIPS)

    def note(self, seconds: float) -> None:
        self._trips.append(seconds)
        if len(self._trips) >= _FEWEST_TRIPS:
            self.seconds = min(self._trips)

    async def measure(self, round_trip: Callable[[], Awaitable[float | None]]) -> None:
        """Measure ever less often. A cluster that might count as far keeps its chances to show that it is not."""
        pause = _FIRST_PAUSE
        while True:
            if (seconds := await round_trip()) is not None:
                self.note(seconds)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _DOUBTFUL_PAUSE if (self.seconds or 0) > _MARGIN_SECONDS else _LONGEST_PAUSE)


def far_among(distances: Mapping[str, Distance], of_pool: Iterable[str]) -> set[str]:
    """Return the clusters that are much further than a pool's nearest. One that is not measured counts as near."""
    known = {name: each.seconds for name, each in distances.items() if each.seconds is not None}
    horizon = 2 * min((known[name] for name in of_pool if name in known), default=math.inf) + _MARGIN_SECONDS
    return {name for name, seconds in known.items() if seconds > horizon}


def has_preferences(rules: Rules) -> bool:
    """Say whether a job states where it would rather run, which counts for more than a quick start."""
    return bool(
        rules.preferred_nodes
        or rules.preferred_pods
        or any(not each.required for each in rules.spread)
        or any(each.soft for each in rules.host_constraints)
        or any(key == TARGET_LOCATION for key, _ in rules.labels)
    )
