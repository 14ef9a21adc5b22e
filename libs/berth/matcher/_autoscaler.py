"""Evaluates the rules after each round, on a thread that no round waits for."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence, Set
from typing import NamedTuple

from berth.matcher._scaling import ScaleDown, ScaleRule, ScaleUp
from berth_core.autoscaling.estimator import Waiting
from berth_core.autoscaling.evaluate import evaluate
from berth_core.autoscaling.rules import History, Host
from berth_core.model import PODS, Rules, Shape
from berth_core.offers import matching
from berth_core.offers.offer_book import HostOffers
from berth_core.placement.pipeline import Pipeline
from berth_core.plugins.host_constraints import HostConstraints

_POOL = "matcher"  # Constraints count only tasks that have a pool.

log = logging.getLogger("berth.matcher")


class Snapshot(NamedTuple):
    """How a round left things. Nothing in it is changed afterwards."""

    now: float
    rules: Mapping[str, ScaleRule]
    attributes: Mapping[str, Mapping[str, str]]  # Of every known host.
    offered: Mapping[str, HostOffers]
    busy: Set[str]
    failures: Sequence[matching.Failure]


class Autoscaler:
    def __init__(
        self,
        on_scale: Callable[[ScaleUp | ScaleDown], object],
        retire: Callable[[Sequence[str], float], tuple[str, ...]],
    ) -> None:
        """`retire` disables for a cooldown those of some hosts that are still idle, and returns them."""
        self._on_scale = on_scale
        self._retire = retire
        self._filters = Pipeline(filters=[HostConstraints({})])
        self._histories: dict[str, History] = {}
        self._changed = threading.Condition()
        self._next: Snapshot | None = None
        self._retired: set[str] = set()  # Hosts that `_next` may still show as idle.
        self._working = False

    def start(self, snapshot: Snapshot) -> None:
        """While an evaluation or its callback runs, only the latest snapshot is kept."""
        with self._changed:
            self._next = snapshot
            if not self._working:
                threading.Thread(target=self._work, name="berth-autoscaler", daemon=True).start()
                self._working = True

    def wait(self, timeout: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._working, timeout)

    def _work(self) -> None:
        while True:
            with self._changed:
                snapshot, self._next = self._next, None
                if snapshot is None:
                    self._retired.clear()
                    self._working = False
                    self._changed.notify_all()
                    return
            try:
                self._evaluate(snapshot)
            except Exception:
                log.exception("the autoscaler failed, and tries again after the next round")

    def _evaluate(self, snapshot: Snapshot) -> None:
        retired, self._retired = self._retired, set()
        hosts = [_host(name, snapshot, name in retired) for name in snapshot.attributes]
        waiting = [_waiting(failure.task) for failure in snapshot.failures if not failure.over_cap]
        rules = [rule._core for rule in snapshot.rules.values()]
        advice, self._histories = evaluate(rules, hosts, waiting, self._histories, snapshot.now, self._filters, _POOL)
        for each in advice:
            name = each.group
            if each.add:
                if not self._tell(ScaleUp(name, each.add, each.reason)):
                    self._histories[name] = self._histories[name].with_failure("the callback failed", snapshot.now)
            elif each.remove and (gone := self._retire(each.remove, snapshot.rules[name].cooldown)):
                self._retired.update(gone)
                self._tell(ScaleDown(name, gone, each.reason))

    def _tell(self, action: ScaleUp | ScaleDown) -> bool:
        try:
            self._on_scale(action)
        except Exception:
            log.exception("on_scale failed for %r", action)
            return False
        return True


def _host(name: str, snapshot: Snapshot, retired: bool) -> Host:
    held, busy = None if retired else snapshot.offered.get(name), name in snapshot.busy
    # A host with neither offers nor tasks may be gone or between offers. Taken as disabled, it counts against
    # max_size and does not count towards min_size, so both bounds hold either way.
    return Host(
        name,
        snapshot.attributes[name],
        idle=held is not None and not busy,
        offered=held.amounts if held else {},
        disabled=held is None and not busy,
    )


def _waiting(task: matching.Task) -> Waiting:
    requests = tuple(sorted({PODS: 1, **dict(task.requests)}.items()))
    return Waiting(task.id, (Shape(requests, Rules(pool=_POOL, host_constraints=task.constraints)),))
